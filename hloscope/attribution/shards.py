"""Finds how each argument is split over the devices, and which values are gathered or still to be reduced.

The split comes from comparing an argument's whole shape with one device's, which holds for every spelling of a
sharding, and for one that the compiler chose. The attributes only add the names of the mesh's axes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from hloscope.attribution.origins import Attribution
from hloscope.memory.flow import Buffer
from hloscope.model.hlo import Instruction, Module
from hloscope.model.shapes import Shape
from hloscope.model.sharding import Axes


@dataclass(frozen=True)
class Split:
    whole: Shape
    ways: tuple[int, ...]
    """Each dimension is cut into this many parts."""
    axes: Axes | None

    @property
    def parts(self) -> int:
        return math.prod(self.ways)


def argument_splits(attribution: Attribution) -> dict[Buffer, Split]:
    """Gives each argument's split. There are none for one device, or without the unoptimised module."""
    module, unoptimised = attribution.timeline.schedule.module, attribution.locator.unoptimised
    if module is None or unoptimised is None or module.partitions == 1:
        return {}
    wholes, shards = unoptimised.parameters, module.parameters
    splits = {n: _split(wholes[n], shards[n].shape) for n in wholes} if wholes.keys() == shards.keys() else {}
    arguments = ((b, b.allocation.parameter) for b in attribution.timeline.residents)
    return {buffer: split for buffer, number in arguments if number is not None and (split := splits.get(number))}


def mesh_of(unoptimised: Module | None) -> dict[str, int]:
    if unoptimised is None:
        return {}
    stated = (each.attributes.mesh for each in unoptimised.parameters.values())
    return next(filter(None, stated), unoptimised.attributes.mesh)


def is_gathered(attribution: Attribution, buffer: Buffer) -> bool:
    ops = attribution.timeline.schedule.fused(attribution.producer(buffer).instruction)
    return any(op.opcode.startswith("all-gather") for op in ops)


def is_unreduced(attribution: Attribution, buffer: Buffer) -> bool:
    """Tells whether a sum across devices is yet to read the buffer at the peak."""
    timeline = attribution.timeline
    steps = timeline.schedule.steps
    readers = (steps[step] for step in timeline.flow.readers(buffer) if step >= timeline.peak_step)
    ops = (op for reader in readers for op in _opened(attribution, reader))
    return any(op.opcode.startswith(("all-reduce", "reduce-scatter")) and not op.opcode.endswith("-done") for op in ops)


def _opened(attribution: Attribution, instruction: Instruction | None) -> list[Instruction]:
    """On a GPU, a collective may be wrapped in an asynchronous call."""
    schedule = attribution.timeline.schedule
    if instruction and schedule.module and instruction.opcode == "async-start":
        roots = (schedule.module.computations[name].root for name in instruction.callees())
        return [op for root in roots for op in schedule.fused(root)]
    return schedule.fused(instruction)


def _split(parameter: Instruction, shard: Shape) -> Split | None:
    whole = parameter.shape
    if whole.is_tuple or len(whole.dimensions) != len(shard.dimensions) or 0 in whole.dimensions + shard.dimensions:
        return None
    ways = tuple(math.ceil(size / part) for size, part in zip(whole.dimensions, shard.dimensions, strict=True))
    return Split(whole, ways, _axes(parameter, ways))


def _axes(parameter: Instruction, ways: tuple[int, ...]) -> Axes | None:
    is_cut, axes = [count > 1 for count in ways], parameter.attributes.sharding_axes
    if not any(is_cut):
        return ((),) * len(ways)
    # The compiler may have split an argument further than its attribute says.
    agrees = axes and len(axes) == len(ways) and all(names for names, cut in zip(axes, is_cut, strict=True) if cut)
    return axes if agrees else None
