"""Moves the reads of variables out of a branch, a loop body or a nested function, into the graph around it.

TensorFlow stacks each value of a loop's body that the gradient needs. A weight that is read inside the body is such a
value, so 1000 trips keep 1000 copies. A tensor that the body captures is the same on every trip, and is kept once. So
the weight is read before the loop, and the body's ops are rewired to that value. This is exact only if nothing inside
can write the variable, so a variable stays if any written handle may belong to it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow.effects import READ, calls_python, can_be_repeated, side_effects
from hloscope.fixes.tensorflow.internals import get_eager_safe_handle_data, get_read_write_resource_inputs


@dataclass(frozen=True)
class _Variable:
    """What a handle tells of its variable. Two handles may be of the same one."""

    name: str | None = None
    """The name is None if only running would tell it, as for an argument, a loop's state or the result of an op."""
    spec: Any = None
    """The variable's shape and type, or None if they are unknown."""

    def may_be(self, other: _Variable) -> bool:
        if self.name and other.name:
            return self.name == other.name
        return self.spec is None or other.spec is None or bool(self.spec.is_compatible_with(other.spec))


class OutsideReads:
    """Moves the reads of one conditional, loop or call. A variable is moved out of all its graphs, or out of none."""

    def __init__(self, *, is_loop: bool) -> None:
        self._is_loop = is_loop
        self._staying: list[_Variable] = []
        self._values: dict[int, Any] = {}
        self._moved: list[tuple[_Variable, Any, int, Any]] = []
        """An entry undoes a move. It has the variable, the op that used it, and the operand's position and value."""

    def note(self, graph: Any) -> None:
        """Finds the variables that have to be read inside, and gives earlier graphs their reads of these back.

        A loop's condition is traced before its body, so its reads have moved by the time that a write is seen.
        """
        if any(map(calls_python, side_effects(graph))):
            self._staying.append(_Variable())  # Python may write any of them
        for op in graph.get_operations():
            read, written = get_read_write_resource_inputs(op)
            self._staying += map(_variable_of, written)
            # A gather cannot move. Whether a conditional's gradient is sparse depends on all the uses in its branches
            # together, so the other reads stay with it. A loop's gradient is dense in any case.
            if read and not self._is_loop and op.type != READ and not can_be_repeated(op):
                self._staying += map(_variable_of, read)
        for variable, reader, position, value in self._moved:
            if self._stays(variable):
                reader._update_input(position, value)

    def has_movable(self, graph: Any) -> bool:
        return bool(self._movable(graph))

    def move(self, graph: Any) -> None:
        """Rewires a graph that is still being traced. Ops cannot be deleted, so the old reads remain, unused."""
        handles = self._movable(graph)
        for read in [op for op in graph.get_operations() if op.type == READ and id(op.inputs[0]) in handles]:
            handle, old = handles[id(read.inputs[0])], read.outputs[0]
            if id(handle) not in self._values:
                with graph.outer_graph.as_default():
                    self._values[id(handle)] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=old.dtype)
            new = graph.capture(self._values[id(handle)])
            for reader in old.consumers():
                for position in [at for at, operand in enumerate(reader.inputs) if operand is old]:
                    reader._update_input(position, new)
                    self._moved.append((_variable_of(handle), reader, position, old))

    def _movable(self, graph: Any) -> dict[int, Any]:
        """Maps the `id` of each movable handle inside the graph to the same handle in the graph around it."""
        handles = [(outside, inside) for outside, inside in graph.captures if inside.dtype == tf.resource]
        return {id(inside): outside for outside, inside in handles if not self._stays(_variable_of(inside))}

    def _stays(self, variable: _Variable) -> bool:
        return any(map(variable.may_be, self._staying))


def _variable_of(handle: Any) -> _Variable:
    """Follows the captures outwards. The text of a handle that exists already has the resource's unique name."""
    while tf.is_symbolic_tensor(handle):
        outside = next((outside for outside, inside in handle.graph.captures if inside is handle), None)
        if outside is None:
            break
        handle = outside
    held = getattr(get_eager_safe_handle_data(handle), "shape_and_type", None)
    spec = tf.TensorSpec(held[0].shape, held[0].dtype) if held else None
    return _Variable(None if tf.is_symbolic_tensor(handle) else str(handle), spec)
