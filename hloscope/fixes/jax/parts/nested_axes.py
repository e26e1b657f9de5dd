"""The axes of any op. Those of a loop or a conditional are found by following an axis through its bodies.

Take a scan whose body is `h = tanh(h @ w)`. The rows of `h` lead through the product and the `tanh` back to the rows of
`h`, so the scan can run on some rows at a time. The columns lead into a sum that `tanh` needs whole, and are no axis.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hloscope.fixes.jax.ir.program import Barrier, Block, Cond, Loop, Mapped, Op, Primitive, Scan, Slot, Value, While
from hloscope.fixes.jax.parts.axes import Axis, axes_of_primitive
from hloscope.fixes.jax.parts.sums import axis_for_sum

_OF_OP: weakref.WeakKeyDictionary[Op, list[Axis]] = weakref.WeakKeyDictionary()
_OF_BODIES: weakref.WeakKeyDictionary[Block, dict[tuple[Block, ...], list[Axis]]] = weakref.WeakKeyDictionary()
"""The axes by an op's first body and its others. Copies of a loop share their bodies, and each axis takes a walk."""


def axes_of(op: Op) -> list[Axis]:
    if op not in _OF_OP:
        _OF_OP[op] = _axes_of(op)
    return _OF_OP[op]


def _axes_of(op: Op) -> list[Axis]:
    if isinstance(op, Primitive):
        return axes_of_primitive(op)
    if isinstance(op, Barrier):
        return [Axis((at,), (at,)) for at in range(len(op.inputs[0].shape))]
    if op.has_effects or isinstance(op, Loop) or not op.bodies:
        return []
    known = _OF_BODIES.setdefault(op.bodies[0], {})
    if op.bodies[1:] not in known:
        known[op.bodies[1:]] = list(_nested_axes(op))
    return [*known[op.bodies[1:]], *(_trips(op) if isinstance(op, Scan) else ())]


def _trips(scan: Scan) -> Iterator[Axis]:
    """A scan can also run some of its trips at a time, which folds whatever reduces its stacks into the loop."""
    if not scan.is_reversed or not scan.carry_count:
        carry: tuple[Slot, ...] = ("carry",) * scan.carry_count
        stacks = len(scan.inputs) - scan.constant_count - scan.carry_count
        inputs = (*(None,) * scan.constant_count, *carry, *(0,) * stacks)
        yield Axis(inputs, (*carry, *(0,) * (len(scan.outputs) - scan.carry_count)))


def axis_through(op: Op, value: Value, position: int) -> Axis | None:
    return next((axis for axis in axes_of(op) if (value, position) in slots(op, axis)), None)


def slots(op: Op, axis: Axis) -> Iterator[tuple[Value, Slot]]:
    return zip((*op.inputs, *op.outputs), (*axis.inputs, *axis.outputs), strict=True)


def most_parts(op: Op, axis: Axis) -> int:
    return math.gcd(axis.pieces, *(value.shape[at] for value, at in slots(op, axis) if isinstance(at, int)))


class Port(NamedTuple):
    """An input or an output of an op with bodies."""

    inner: tuple[Value, ...]
    """The values that stand for it inside, which must all have the same slot."""
    leading: int = 0
    """The number of axes that the outer value has before the inner one's. It is 1 for what a scan stacks."""


def ports(op: Op) -> tuple[list[Port], list[Port]]:
    """Gives the ports of the inputs, and those of the outputs."""
    if isinstance(op, Scan):
        first_stacked, inputs, outputs = op.constant_count + op.carry_count, op.body.inputs, op.body.outputs
        constants = [Port((value,)) for value in inputs[: op.constant_count]]
        carry = [Port(pair) for pair in zip(inputs[op.constant_count : first_stacked], outputs, strict=False)]
        xs = [Port((value,), leading=1) for value in inputs[first_stacked:]]
        ys = [Port((value,), leading=1) for value in outputs[op.carry_count :]]
        return [*constants, *carry, *xs], [*carry, *ys]
    if isinstance(op, While):
        count, test, body = len(op.outputs), op.test, op.body
        constants = [Port((value,)) for value in (*test.inputs[:-count], *body.inputs[:-count])]
        state = [Port(same) for same in zip(test.inputs[-count:], body.inputs[-count:], body.outputs, strict=True)]
        return [*constants, *state], state
    index = [Port(())] if isinstance(op, Cond) else []  # it picks the branch, and is not seen inside
    operands = [Port(same) for same in zip(*(block.inputs for block in op.bodies), strict=True)]
    return [*index, *operands], [Port(same) for same in zip(*(block.outputs for block in op.bodies), strict=True)]


def _nested_axes(op: Op) -> Iterator[Axis]:
    inputs, outputs = ports(op)
    tied: dict[Value, list[Value]] = {}
    for port in (*inputs, *outputs):
        for value in port.inner:
            tied.setdefault(value, []).extend(port.inner)
    tried: set[tuple[Value, Slot]] = set()
    for seed in (port.inner[0] for port in (*outputs, *inputs) if port.inner):
        for position, length in enumerate(seed.shape):
            if length == 1 or (seed, position) in tried:
                continue
            walk = _Walk(op.bodies, tied)
            if walk.spreads_from(seed, position):
                pieces = math.gcd(*(most_parts(inner, axis) for inner, axis in walk.axes.items()))
                axis = Axis(walk.outside(inputs), walk.outside(outputs), pieces, walk.axes)
                if not isinstance(op, Mapped) or _is_whole_on_each_device(op, axis):
                    yield axis
            tried.update(walk.found.items())


def _is_whole_on_each_device(op: Mapped, axis: Axis) -> bool:
    pairs = zip(slots(op, axis), (*op.body.inputs, *op.body.outputs), strict=True)
    return all(outer.shape[at] == inner.shape[at] for (outer, at), inner in pairs if isinstance(at, int))


@dataclass
class _Walk:
    """Follows one axis to every value that has it. Unlike a region, it can leave out no op that reads such a value."""

    blocks: Sequence[Block]
    tied: dict[Value, list[Value]]
    found: dict[Value, Slot] = field(default_factory=dict)
    axes: dict[Op, Axis] = field(default_factory=dict)

    def spreads_from(self, seed: Value, position: int) -> bool:
        pending: list[tuple[Value, Slot]] = [(seed, position)]
        summed: list[tuple[Value, Slot]] = []
        while pending or summed:  # sums come last, so that an op that also has the axis is known by then
            value, slot = (pending or summed).pop()
            maker = next((block.makers[value] for block in self.blocks if value in block.makers), None)
            if value in self.found:
                if self.found[value] != slot:
                    return False
                continue
            if maker and maker not in self.axes and isinstance(slot, int):
                axis = axis_through(maker, value, slot)
                if axis and "carry" not in axis.outputs:
                    self._enter(maker, axis, pending, summed)
            if value.is_constant or (maker and (maker not in self.axes or (value, slot) not in self._made(maker))):
                continue  # it stays whole, and its reader takes a part of it
            self.found[value] = slot
            (pending if isinstance(slot, int) else summed).extend((same, slot) for same in self.tied.get(value, ()))
            for op in (op for block in self.blocks for op in block.readers.get(value, ()) if op not in self.axes):
                axis = axis_through(op, value, slot) if isinstance(slot, int) else axis_for_sum(op, value)
                if axis is None or not {"max", "min", "carry"}.isdisjoint(axis.outputs):
                    return False
                self._enter(op, axis, pending, summed)
        return bool(self.found) and self._is_consistent()

    def _enter(self, op: Op, axis: Axis, pending: list[tuple[Value, Slot]], summed: list[tuple[Value, Slot]]) -> None:
        self.axes[op] = axis
        pending += [(value, slot) for value, slot in slots(op, axis) if isinstance(slot, int)]
        summed += [(value, slot) for value, slot in self._made(op) if slot == "add"]

    def _made(self, op: Op) -> list[tuple[Value, Slot]]:
        return list(zip(op.outputs, self.axes[op].outputs, strict=True))

    def outside(self, own: Sequence[Port]) -> tuple[Slot, ...]:
        inner = (next((self.found[value] for value in port.inner if value in self.found), None) for port in own)
        return tuple(s + port.leading if isinstance(s, int) else s for s, port in zip(inner, own, strict=True))

    def _is_consistent(self) -> bool:
        """No op may need a value whole that exists only in parts, as `x @ x.T` does."""
        wanted = (pair for op, axis in self.axes.items() for pair in slots(op, axis))
        return all(self.found.get(value, slot) == slot for value, slot in wanted)
