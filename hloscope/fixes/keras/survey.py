"""Finds which layers a training step calls, inside which others, and how much memory each call holds at the peak."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.keras import internals
from hloscope.fixes.keras.hooks import replaced
from hloscope.fixes.keras.regions import whole_step
from hloscope.memory.flow import Buffer
from hloscope.model.roles import LayerPath, Role
from hloscope.model.targets import Target
from hloscope.runtime.keras_step import KerasSubject
from hloscope.runtime.subject import cannot_trace


@dataclass(eq=False)
class Call:
    """One call of a layer during a training step, with the calls that it makes in turn."""

    layer: Any
    """In a functional model it may be an operation, such as the `+` of two tensors. The root has None."""
    scope: str = ""
    """The names of the call's ops start with this."""
    parts: list[Call] = field(default_factory=list)
    output_bytes: list[int] = field(default_factory=list)
    objection: str | None = None
    """This gives the reason if the call must not be recomputed."""

    def walk(self) -> Iterator[Call]:
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def nodes(self) -> list[Any] | None:
        """Gives Keras's node for each part if a functional model makes the calls, and otherwise None."""
        graph = internals.graph_of(self.layer)
        nodes = internals.nodes_of(graph) if graph else []
        is_as_drawn = [id(node.operation) for node in nodes] == [id(part.layer) for part in self.parts]
        return nodes if nodes and is_as_drawn else None


def survey(subject: KerasSubject, target: Target | None, explanation: Explanation) -> Call:
    """Traces the step, and gives the root of its tree of calls. Nothing is compiled."""
    stack = [root := Call(None)]
    layers = internals.layers_in(subject.model)
    graphs = filter(None, map(internals.graph_of, layers))
    callees = {id(each): each for each in (*layers, *(n.operation for g in graphs for n in internals.nodes_of(g)))}
    with subject.step() as step, contextlib.ExitStack() as spies:
        for callee in callees.values():
            spies.enter_context(replaced(callee, "call", _spy(callee, stack)))
        try:
            effects = whole_step().trace(step, target, root.parts.clear)
        except Exception as error:
            raise cannot_trace(subject.model, error) from error
    by_path = _by_path(root, explanation)
    for op_name, objection in effects:
        for call in _innermost(by_path, explanation.framework.layers(op_name)):
            call.objection = objection
    return root


def _spy(callee: Any, stack: list[Call]) -> Callable[..., Any]:
    plain = callee.call

    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        if internals.in_symbolic_scope():
            return plain(*args, **kwargs)
        stack[-1].parts.append(own := Call(callee, whole_step().name_scope(stack[-1].scope, callee.name)))
        stack.append(own)
        earlier = dict(vars(callee))
        try:
            outputs = plain(*args, **kwargs)
        finally:
            stack.pop()
        own.output_bytes = [_bytes(leaf) for leaf in keras.tree.flatten(outputs)]
        if kept := [name for name, value in vars(callee).items() if _is_new_tensor(value, earlier.get(name))]:
            own.objection = f"it keeps a tensor in self.{kept[0]}, where later code may look for it"
        return outputs

    return call


def _is_new_tensor(value: Any, earlier: Any) -> bool:
    return value is not earlier and keras.ops.is_tensor(value) and not isinstance(value, keras.Variable)


def _bytes(leaf: Any) -> int:
    """Gives a tensor's bytes. An axis whose length only running would tell counts as 1."""
    if not keras.ops.is_tensor(leaf) or leaf.shape == None:  # noqa: E711  (how TensorFlow says that the rank is unknown)
        return 0
    item_bytes = getattr(leaf.dtype, "size", None) or numpy.dtype(leaf.dtype).itemsize
    return int(math.prod(size or 1 for size in leaf.shape) * item_bytes)


def held_bytes(root: Call, explanation: Explanation) -> dict[Call, int]:
    """Estimates what each call holds without its parts: its temporaries at the peak, and no less than its outputs.

    The outputs stand in for a call whose values XLA has fused away, or has freed before the peak.
    """
    temporaries = [b for b in explanation.timeline.at_peak if _role(explanation, b) in (Role.ACTIVATIONS, Role.SCRATCH)]
    held = dict.fromkeys(root.walk(), 0)
    by_path = _by_path(root, explanation)
    for buffer in temporaries:
        calls = _innermost(by_path, explanation.framework.layers(explanation.attribution.op_name(buffer)))
        for call in calls:
            held[call] += explanation.timeline.at_peak[buffer] // len(calls)
    return {call: size if call.parts else max(size, sum(call.output_bytes)) for call, size in held.items()}


def calls_with_loops(root: Call, explanation: Explanation) -> list[Call]:
    """Lists the calls in whose own code, or in whose cell, a loop runs."""
    module, by_path = explanation.dump.optimised, _by_path(root, explanation)
    loops = [op for op in module.instructions() if op.opcode == "while"] if module else []
    # XLA also turns a scatter into a loop, which keeps the scatter's name.
    named = [op.op_name for op in loops if op.op_name.rpartition("/")[2].startswith("while")]
    found = {call for name in named for call in _innermost(by_path, explanation.framework.layers(name))}
    return [call for call in root.walk() if call in found]


def _role(explanation: Explanation, buffer: Buffer) -> Role | None:
    return explanation.roles.of(buffer) if explanation.roles else None


def _by_path(root: Call, explanation: Explanation) -> dict[LayerPath, list[Call]]:
    calls = defaultdict(list)
    for call in root.walk():
        if isinstance(call.layer, keras.Layer):
            calls[explanation.framework.layers(f"{call.scope}/op")].append(call)
    return calls


def _innermost(by_path: dict[LayerPath, list[Call]], path: LayerPath) -> list[Call]:
    return next((by_path[path[:depth]] for depth in range(len(path), 0, -1) if path[:depth] in by_path), [])
