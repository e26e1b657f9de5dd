"""Puts an edit on a layer, and takes it off.

A hook is a function in the layer's own `__dict__`. Keras saves a layer's class, configuration and weights, so a saved
model has no trace of one.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from operator import index
from typing import Any

import keras

from hloscope.fixes.keras import internals
from hloscope.fixes.keras.regions import backend, reading_once, recomputing
from hloscope.model.errors import HloscopeError
from hloscope.runtime.keras_step import replaced as replaced

Run = tuple[int, int]
"""A run is a start and a stop, as in a slice, among the calls that a functional model makes."""
Method = tuple[Any, str, Callable[..., Any]]
"""A replacement is an object, the name of its method, and the function that takes the method's place."""

_PLAIN = "hloscope_plain"


@dataclass(frozen=True)
class Hook:
    layer: Any
    runs: tuple[Run, ...] | None = None
    """None recomputes the whole layer. An empty tuple recomputes nothing, and only reads the weights once."""
    steps_by_cell: bool = False
    """If true, the hook only makes a recurrent layer call its cell, as `use_cudnn=False` does."""


class NotRecomputed(UserWarning):
    """Says why a layer or a run was traced as it is. `hook` stands for just that layer or run."""

    def __init__(self, sentence: str, hook: Hook) -> None:
        super().__init__(sentence)
        self.hook = hook


Refuse = Callable[[NotRecomputed], None]


def do_cross(first: Run, second: Run) -> bool:
    """Tells whether two runs overlap while neither holds the other."""
    return first[0] < second[0] < first[1] < second[1] or second[0] < first[0] < second[1] < first[1]


def replacement(hook: Hook, refuse: Refuse) -> Method:
    if hook.steps_by_cell:
        return hook.layer, "inner_loop", functools.partial(keras.layers.RNN.inner_loop, hook.layer)
    if not hook.runs:
        return hook.layer, "call", _layer_call(hook, refuse)
    graph = internals.graph_of(hook.layer)
    if graph is None:
        raise HloscopeError(f'runs are for a built functional or Sequential model, which "{hook.layer.name}" is not.')
    return graph, internals.RUN_GRAPH, _Runs(hook, graph, refuse)


@contextlib.contextmanager
def all_replaced(methods: Iterable[Method]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for method in methods:
            stack.enter_context(replaced(*method))
        yield


def hooked(hooks: Sequence[Hook], refuse: Refuse) -> AbstractContextManager[None]:
    return all_replaced([replacement(hook, refuse) for hook in hooks])


def hook_for_good(layer: Any, runs: Iterable[Run] | None) -> None:
    backend()  # An unsupported back end is refused now, and not in the first step.
    try:
        hook = Hook(layer, None if runs is None else tuple((index(start), index(stop)) for start, stop in runs))
    except (TypeError, ValueError) as error:
        raise HloscopeError(f"runs are pairs of integers, as in runs=[(0, 4), (4, 8)], found {runs!r}.") from error
    owner, name, method = replacement(hook, warnings.warn)
    owner.__dict__[name] = method


def _layer_call(hook: Hook, refuse: Refuse) -> Callable[..., Any]:
    layer = hook.layer
    plain = getattr(layer.call, _PLAIN, layer.call)  # A second hook replaces the first.
    has_run = internals.was_called(layer)

    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        layers, function = internals.layers_in(layer), functools.partial(plain, *args, **kwargs)
        # Variables cannot be made inside a region. A part that the first call leaves unbuilt is not in use.
        is_building, has_run = not has_run and not all(each.built for each in layers), True
        if is_building or not _is_worth_it((args, kwargs)):
            return function()
        if hook.runs is not None:
            return reading_once(function)
        return recomputing(
            function, lambda why: refuse(NotRecomputed(f'"{layer.name}" is not recomputed: {why}.', hook))
        )

    setattr(call, _PLAIN, plain)
    return call


def _is_worth_it(arguments: Any) -> bool:
    """A hook does nothing while Keras only infers shapes, or runs op by op, where each call would trace anew."""
    return not internals.in_symbolic_scope() and bool(backend().is_tracing(keras.tree.flatten(arguments)))


class _Runs:
    """Calls a functional model's layers as Keras does, and recomputes the runs, which may lie inside one another."""

    def __init__(self, hook: Hook, graph: Any, refuse: Refuse) -> None:
        self._layer, self._graph, self._nodes, self._refuse = hook.layer, graph, internals.nodes_of(graph), refuse
        self._runs = sorted(set(hook.runs or ()), key=lambda run: (run[0], -run[1]))
        for at, (start, stop) in enumerate(self._runs):
            if not 0 <= start < stop <= len(self._nodes):
                raise HloscopeError(f'"{hook.layer.name}" makes {len(self._nodes)} calls, so has no run {start, stop}.')
            if crossed := [other for other in self._runs[:at] if do_cross(other, (start, stop))]:
                raise HloscopeError(f"the runs {crossed[0]} and {start, stop} overlap, and neither holds the other.")

    def __call__(self, inputs: Any, operation_fn: Callable[[Any], Any] = lambda op: op, **options: Any) -> Any:
        graph = self._graph
        if any(options.values()) or not _is_worth_it(inputs):
            return getattr(type(graph), internals.RUN_GRAPH)(graph, inputs, operation_fn, **options)
        values = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=False))
        self._call((0, len(self._nodes)), self._runs, values, operation_fn)
        return internals.packed_outputs(graph, [values[id(output)] for output in graph.outputs])

    def _call(self, span: Run, runs: list[Run], values: dict[int, Any], operation_fn: Callable[[Any], Any]) -> None:
        at = span[0]
        while at < span[1]:
            if run := next((run for run in runs if run[0] == at), None):
                values.update(self._recomputed(run, runs[runs.index(run) + 1 :], values, operation_fn))
                at = run[1]
                continue
            node = self._nodes[at]
            args, kwargs = node.arguments.fill_in(values)
            outputs = keras.tree.flatten(operation_fn(node.operation)(*args, **kwargs))
            values.update(zip(map(id, node.outputs), outputs, strict=False))
            at += 1

    def _recomputed(
        self, run: Run, later: list[Run], values: dict[int, Any], operation_fn: Callable[[Any], Any]
    ) -> dict[int, Any]:
        inside = self._nodes[slice(*run)]
        needed = {id(x) for node in self._nodes[run[1] :] for x in node.input_tensors}
        needed |= set(map(id, self._graph.outputs))
        keys = [id(x) for node in inside for x in node.outputs if id(x) in needed]

        def function() -> list[Any]:
            own = dict(values)
            self._call(run, later, own, operation_fn)
            return [own[key] for key in keys]

        def refuse(why: str) -> None:
            first, last = inside[0].operation.name, inside[-1].operation.name
            sentence = f'The layers from "{first}" to "{last}" are not recomputed: {why}.'
            self._refuse(NotRecomputed(sentence, Hook(self._layer, (run,))))

        return dict(zip(keys, recomputing(function, refuse), strict=True))
