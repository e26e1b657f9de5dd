"""Finds the ops around a large value that can all work along one axis, and how many passes over that axis they need.

Take `softmax(q @ k.T) @ v`, with the scores as the seed. The rows lead from the first product through the softmax to
the second, so all of these ops form a region, and one pass over the rows makes the small result. Along the columns the
softmax needs each row's maximum and then its sum before it can go on, which makes three passes. A later pass makes the
large values again, so that they are never stored whole. The same happens when a gradient reads the scores: its ops
join the region, and run in a second pass once the cotangent exists.

How far a region reaches is a matter of what counts as large. If nearly everything does, the region of a batch axis
takes in the whole forward and backward pass, and its parts are microbatches.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from hloscope.fixes.jax.ir.program import Block, Op, Slot, Value
from hloscope.fixes.jax.parts.axes import Axis
from hloscope.fixes.jax.parts.nested_axes import axis_through, most_parts, slots
from hloscope.fixes.jax.parts.sums import axis_for_sum
from hloscope.memory.spans import series

PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclass(frozen=True)
class ChunkRegion:
    block: Block
    axes: dict[Op, Axis]
    large: frozenset[Value]
    groups: int
    units: int
    """The axis has `groups` times `units` equal pieces, as in `Split`. So there can be as many parts as units."""

    @cached_property
    def made(self) -> dict[Value, Slot]:
        """The form in which the region makes each of its values."""
        return {v: slot for op, axis in self.axes.items() for v, slot in zip(op.outputs, axis.outputs, strict=True)}

    def is_at_hand(self, op: Op, number: int) -> bool:
        """Says whether an op of the region can take this input in the same trip of the loop as makes it."""
        value = op.inputs[number]
        if op not in self.axes or value not in self.made:
            return False
        wanted = self.axes[op].inputs[number]
        return wanted != "carry" and self.made[value] in (None, wanted)

    @cached_property
    def passes(self) -> dict[Op, int]:
        """For an op of the region this is its pass. For another op, it is the first pass that it can run before."""
        found: dict[Op, int] = {}
        latest_effect, makers = 0, self.block.makers
        for op in self.block.ops:
            own = latest_effect if op.has_effects else 0
            for number, value in enumerate(op.inputs):
                if maker := makers.get(value):
                    must_wait = maker in self.axes and not self.is_at_hand(op, number)
                    own = max(own, found[maker] + 1 if must_wait else found[maker])
            found[op] = own
            latest_effect = own if op.has_effects else latest_effect
        return found

    @cached_property
    def whole(self) -> set[Value]:
        """These values are made by the region, and something needs them in full."""
        needed = self.made.keys() & set(self.block.outputs)
        for value in self.made:
            for op in self.block.readers.get(value, ()):
                if not all(self.is_at_hand(op, number) for number, read in enumerate(op.inputs) if read is value):
                    needed.add(value)
        return needed

    @cached_property
    def is_wide(self) -> bool:
        """A wide region makes most of what its block makes."""
        return 2 * sum(value.size_bytes for value in self.made) > sum(value.size_bytes for value in self.block.makers)

    @cached_property
    def pass_count(self) -> int:
        return len({self.passes[self.block.makers[value]] for value in self.whole})


def region_around(block: Block, seed: Value, position: int, reach: int, devices: int = 1) -> ChunkRegion | None:
    """A value counts as large if it has more than `1 / reach` of the seed's elements. Gives None for no such axis."""
    large = frozenset(value for value in block.makers if value.size * reach > seed.size)
    core = _connected(block, seed, large)
    # A loop runs under one mesh, so a region ends where `auto_axes` leads to another.
    own_mesh = block.makers[seed].site.mesh
    allowed = {op for op in core | _between(block, core) if op.site.mesh == own_mesh}
    mesh = seed.aval.sharding.mesh
    devices = max(devices // math.prod(mesh.shape[name] for name in mesh.manual_axes), 1)
    # The search is breadth first, so that where two ways to an op disagree, the one nearer to the seed decides.
    axes: dict[Op, Axis] = {}
    queue, seen, pieces = [(seed, position)], {seed}, seed.shape[position]
    for value, at in queue:
        for op in block.touching(value):
            axis = axis_through(op, value, at) if op in allowed and op not in axes else None
            if axis is None or (devices > 1 and axis.needs_neighbours):
                continue
            fewer = math.gcd(pieces, most_parts(op, axis))
            if fewer > math.gcd(fewer, devices):
                axes[op], pieces = axis, fewer
                found = [
                    (v, p) for v, p in slots(op, axis) if isinstance(p, int) and v not in seen and v in block.makers
                ]
                seen.update(v for v, _ in found)
                queue += found
    if block.makers[seed] not in axes:
        return None
    groups = math.gcd(pieces, devices)
    return ChunkRegion(block, axes | _on_shares(block, axes, own_mesh), large, groups, pieces // groups)


def only_pass_of(region: ChunkRegion, seed: Value) -> ChunkRegion | None:
    """Keeps the pass that uses the seed up, with the ops that serve it alone. Such a region repeats no work."""
    block = region.block
    alike = _connected(block, seed, frozenset(value for value in region.made if value.size >= seed.size))
    last = max(region.passes[op] for op in alike if op in region.axes)
    kept: dict[Op, Axis] = {}
    for op in (op for op in reversed(block.ops) if op in region.axes and region.passes[op] <= last):
        readers = (reader for value in op.outputs for reader in block.readers.get(value, ()))
        if region.passes[op] == last or (region.whole.isdisjoint(op.outputs) and all(each in kept for each in readers)):
            kept[op] = region.axes[op]
    if block.makers[seed] not in kept:
        return None
    # The region ends at the last place where the least leaves it, since whatever leaves it is stored whole.
    ops = list(reversed(kept))
    places, outputs = {op: at for at, op in enumerate(ops)}, set(block.outputs)
    spans = [
        (at, max((places.get(reader, len(ops)) - 1 for reader in block.readers.get(value, ())), default=at), value)
        for at, op in enumerate(ops)
        for value in op.outputs
    ]
    leaving = series(((at, len(ops) if v in outputs else end, v.size_bytes) for at, end, v in spans), len(ops))
    first = max(places[op] for op in alike if op in places)
    end = min(range(first, len(ops)), key=lambda at: (leaving[at], -at))
    return replace(region, axes={op: kept[op] for op in ops[: end + 1]})


def _connected(block: Block, seed: Value, large: frozenset[Value]) -> set[Op]:
    found: set[Op] = set()
    pending, seen = [seed], {seed}
    while pending:
        for op in block.touching(pending.pop()):
            if op not in found:
                found.add(op)
                fresh = large.intersection((*op.inputs, *op.outputs)) - seen
                seen |= fresh
                pending += fresh
    return found


def _between(block: Block, core: set[Op]) -> set[Op]:
    """Left outside, a row's maximum or sum would force another pass. A product of small values ends the region."""

    def reached(ops: Iterable[Op], is_forward: bool) -> set[Op]:
        values: set[Value] = set()
        found = set()
        for op in ops:
            near, far = (op.inputs, op.outputs) if is_forward else (op.outputs, op.inputs)
            if op in core or (not values.isdisjoint(near) and op.name not in PRODUCTS):
                found.add(op)
                values.update(far)
        return found

    return reached(block.ops, True) & reached(reversed(block.ops), False)


def _on_shares(block: Block, axes: dict[Op, Axis], mesh: object) -> dict[Op, Axis]:
    """Finds the ops that only rearrange or add the region's sums. Inside the loop, many sums then need one total."""
    summed = {v for op, axis in axes.items() for v, slot in zip(op.outputs, axis.outputs, strict=True) if slot == "add"}
    found = {}
    for op in block.ops if summed else ():
        if op in axes or not op.inputs or not summed.issuperset(op.inputs) or op.site.mesh != mesh:
            continue
        is_only_reader = all(block.readers[value] == [op] and value not in block.outputs for value in op.inputs)
        axis = axis_for_sum(op, op.inputs[0]) if is_only_reader else None
        if axis and None not in axis.inputs and op.outputs[0].size <= op.inputs[0].size:
            found[op] = axis
            summed.update(op.outputs)
    return found
