"""Edits conditionals and loops as TensorFlow traces them. `tf.cond`, AutoGraph and libraries all end in these hooks.

The hooks exist only while some thread traces a rewritten function, and do nothing for any other thread.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow import internals
from hloscope.fixes.tensorflow.effects import side_effects
from hloscope.fixes.tensorflow.grouping import in_groups
from hloscope.fixes.tensorflow.reads import OutsideReads
from hloscope.fixes.tensorflow.repeating import Repeater
from hloscope.fixes.tensorflow.sites import ControlFlow, Kind, Level, Levels, Site
from hloscope.model.errors import HloscopeError
from hloscope.model.hlo import Source
from hloscope.runtime.agent.patching import is_users, patched
from hloscope.runtime.threads import shared

Traceable = Callable[..., Any]
_this_thread = threading.local()


def rewritten(function: Any, levels: Levels, flows: list[ControlFlow] | None = None) -> Traceable:
    """Gives an edited Python function for `tf.function`. Tracing it adds its conditionals and loops to `flows`."""
    return _within(function, lambda: _editing(_Editor(levels, [] if flows is None else flows)))


def _within(function: Any, block: Callable[[], AbstractContextManager[None]]) -> Traceable:
    """AutoGraph converts the user's function as their own `tf.function` would, and leaves this wrapper alone."""
    python_function = getattr(function, "python_function", function)

    @functools.wraps(python_function, updated=())
    def traced_within(*args: Any, **kwargs: Any) -> Any:
        converted = python_function
        if getattr(function, "_autograph", True):
            features = getattr(function, "_experimental_autograph_options", None)
            converted = internals.py_func_from_autograph(python_function, features)
        with block():
            return converted(*args, **kwargs)

    internals.autograph_artifact(traced_within)
    return traced_within


class _Editor:
    """Makes the edits during one trace. A method that takes `original` stands in for that function of TensorFlow."""

    def __init__(self, levels: Levels, flows: list[ControlFlow]) -> None:
        self._levels, self._flows = levels, flows
        self._open: list[Level] = []
        """The levels of the conditionals and loops that are being traced, with the innermost last."""
        self._flow_of: dict[Any, ControlFlow] = {}
        self._repeaters: dict[Any, Repeater] = {}
        self._twins: dict[Any, Any] = {}

    def cond(self, original: Traceable, pred: Any, true_fn: Traceable, false_fn: Traceable, name: str = "cond") -> Any:
        with self._inside(ControlFlow(*_users_line(Kind.CONDITIONAL))) as part:
            return original(pred, part(true_fn), part(false_fn), name)

    def case(self, original: Traceable, index: Any, branch_fns: list[Traceable], **options: Any) -> Any:
        with self._inside(ControlFlow(*_users_line(Kind.CONDITIONAL))) as part:
            return original(index, [part(branch) for branch in branch_fns], **options)

    def loop(self, original: Traceable, cond: Traceable, body: Traceable, loop_vars: Any, **options: Any) -> Any:
        (site, function), is_bounded = _users_line(Kind.LOOP), options.get("maximum_iterations") is not None

        def one_loop(cond: Traceable, body: Traceable, loop_vars: Any, **options: Any) -> Any:
            with self._inside(ControlFlow(site, function, is_bounded)) as part:
                return original(part(cond), part(body), loop_vars, **options)

        if is_bounded and self._level(site) is Level.IN_GROUPS:
            return in_groups(one_loop, _without_writes(cond, site), body, loop_vars, **options)
        return one_loop(cond, body, loop_vars, **options)

    def call(self, original: Traceable, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A nested `tf.function` keeps its traces. It must neither hand out an unedited one nor keep an edited one."""
        if type(function) is not internals.Function:  # one from a SavedModel has no Python to trace again
            return original(function, *args, **kwargs)
        if self._moves_reads:  # such a trace captures this caller's values, and serves no other
            twin = function._clone(_within(function, lambda: self._part(OutsideReads(is_loop=False))))
        else:
            twin = self._twins.setdefault(function, function._clone(function.python_function))
        return original(twin, *args, **kwargs)

    def capture(self, original: Traceable, backward: Any, tensor: Any, name: str) -> Any:
        """Answers a backward branch or body that asks for a forward value, with a recomputed one where it may."""
        forward = backward._forward_graph
        if flow := self._flow_of.get(forward):
            flow.is_differentiated = True
        if flow and self._level(flow.site) >= Level.RECOMPUTED and not flow.side_effects:
            if backward not in self._repeaters:
                self._repeaters[backward] = Repeater(forward, backward, is_loop=flow.site.kind is Kind.LOOP)
            if self._repeaters[backward].takes(tensor):
                return self._repeaters[backward].repeated(tensor)
        return original(backward, tensor, name)

    def _level(self, site: Site) -> Level:
        return self._levels.get(site, Level.AS_IT_IS)

    @property
    def _moves_reads(self) -> bool:
        return any(level >= Level.READ_OUTSIDE for level in self._open)

    @contextlib.contextmanager
    def _inside(self, flow: ControlFlow) -> Iterator[Callable[[Traceable], Traceable]]:
        """Gives a wrapper for each function that TensorFlow traces into a graph of the conditional or loop."""
        reads = OutsideReads(is_loop=flow.site.kind is Kind.LOOP)

        def part(function: Traceable) -> Traceable:
            def traced(*args: Any) -> Any:
                with self._part(reads):
                    results = function(*args)
                # This cannot wait. Under a persistent tape, or two, TensorFlow differentiates once it has the op.
                graph = tf.compat.v1.get_default_graph()
                self._flow_of[graph] = flow
                flow.side_effects = sorted({*flow.side_effects, *side_effects(graph)})
                flow.reads_variables = reads.has_movable(graph)
                return results

            return traced

        self._flows.append(flow)
        self._open.append(self._level(flow.site))
        try:
            yield part
        finally:
            self._open.pop()

    @contextlib.contextmanager
    def _part(self, reads: OutsideReads) -> Iterator[None]:
        graph = tf.compat.v1.get_default_graph()
        yield
        reads.note(graph)
        if self._moves_reads:
            reads.move(graph)


def _users_line(kind: Kind) -> tuple[Site, str]:
    """Gives the site that is being traced, and its function's name. TensorFlow's stack undoes AutoGraph's changes."""
    frames = list(internals.tf_stack.extract_stack())
    # Whatever called the rewritten function is no part of it, and differs from call to call.
    start = next((at for at, frame in enumerate(frames) if frame.name == "traced_within"), 0)
    own = [frame for frame in frames[start:] if is_users(frame.filename)]
    return (Site(kind, Source(own[-1].filename, own[-1].lineno)), own[-1].name) if own else (Site(kind, None), "")


def _without_writes(cond: Traceable, site: Site) -> Traceable:
    """Refuses a condition with side effects. No plan groups such a loop, but other arguments can lead to one."""

    def checked(*args: Any) -> Any:
        result = cond(*args)
        if effects := side_effects(tf.compat.v1.get_default_graph()):
            raise HloscopeError(
                f"with these arguments, the condition of the {site} has a side effect ({', '.join(effects)}), so the "
                "loop cannot run in groups. Call shrink() with these arguments."
            )
        return result

    return checked


@contextlib.contextmanager
def _editing(editor: _Editor) -> Iterator[None]:
    earlier = getattr(_this_thread, "editor", None)
    _this_thread.editor = editor
    try:
        with _hooks():
            yield
    finally:
        _this_thread.editor = earlier


@shared
@contextlib.contextmanager
def _hooks() -> Iterator[None]:
    with (
        patched(internals.cond_v2, "cond_v2", _through(_Editor.cond)),
        patched(internals.cond_v2, "indexed_case", _through(_Editor.case)),
        patched(internals.while_v2, "while_loop", _through(_Editor.loop)),
        patched(internals.Function, "_call", _through(_Editor.call)),
        patched(internals.BranchGradientGraph, "_capture_helper", _through(_Editor.capture)),
        patched(internals.BodyGradientGraph, "_capture_helper", _through(_Editor.capture)),
    ):
        yield


def _through(method: Traceable) -> Callable[[Traceable], Traceable]:
    def wrap(original: Traceable) -> Traceable:
        def hook(*args: Any, **kwargs: Any) -> Any:
            editor = getattr(_this_thread, "editor", None)
            if editor is None or tf.executing_eagerly():
                return original(*args, **kwargs)
            return method(editor, original, *args, **kwargs)

        internals.autograph_artifact(hook)
        return hook

    return wrap
