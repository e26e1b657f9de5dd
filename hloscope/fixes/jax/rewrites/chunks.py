"""Computes a large value a part at a time, together with the ops that make it and those that use it up.

An edit's site is the op that makes the value. If its region takes in a forward and a backward pass, and sums the
gradients, the parts are microbatches.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hloscope.fixes.jax.ir.labels import label_in, site_of
from hloscope.fixes.jax.ir.program import Block, Label, Loop, Op, Scan, Value
from hloscope.fixes.jax.parts.loops import in_chunks
from hloscope.fixes.jax.parts.regions import ChunkRegion, only_pass_of, region_around
from hloscope.fixes.jax.rewrite import Applied, Option, Rewrite, Situation, Stage, lines_of
from hloscope.fixes.plan import Edits, PlannedEdit
from hloscope.fixes.search import Change
from hloscope.model.units import counted

_recent_region = functools.lru_cache(maxsize=16)(region_around)


class Extent(NamedTuple):
    reach: int
    """The region spreads through the values that have more than this fraction of its seed's elements."""
    is_one_pass: bool = False

    def region(self, block: Block, seed: Value, position: int, devices: int) -> ChunkRegion | None:
        region = _recent_region(block, seed, position, self.reach, devices)
        return only_pass_of(region, seed) if region and self.is_one_pass else region


NARROW, WIDE = Extent(12), Extent(4096)
_EXTENTS = (NARROW, WIDE, WIDE._replace(is_one_pass=True))
MOST_PASSES = 3
"""A softmax over the axis itself needs three. With more, recomputing would cost more than the original."""
_MOST_CHUNKS = 4096
_MOST_SEEDS = 3
_SITES_A_WALK = 5
_LEAST_SHARE = 0.04
"""Like values that together hold less of the predicted peak seed no region."""


def _propose(situation: Situation) -> Iterator[Option]:
    """A seed that lies in the region of an earlier one would only find that region again."""
    covered: set[tuple[Label | None, Extent]] = set()
    known: set[frozenset[tuple[Label | None, object]]] = set()
    for (label, result), extent in itertools.product(_seeds(situation), _EXTENTS):
        program = situation.block_for(Stage.CHUNKS if extent is NARROW else Stage.WIDE_CHUNKS)
        found = [(block, op) for block in program.everywhere() for op in block.ops if op.site.label == label]
        found = [(block, op) for block, op in found if result < len(op.outputs)]
        if not found or (label, extent) in covered:
            continue
        block, op = max(found, key=lambda pair: pair[1].outputs[result].size)
        for position, region in _best_regions(block, op, result, extent, situation):
            covered.update((each.site.label, extent) for each in region.axes)
            signature = frozenset((each.site.label, axis.outputs) for each, axis in region.axes.items())
            if signature not in known:
                known.add(signature)
                yield _option(program, op, result, position, region, extent, situation)


def _seeds(situation: Situation) -> list[tuple[Label, int]]:
    """Gives one op and result for each of the largest groups of like values at the peak, and the loops around them."""
    sizes: Counter[object] = Counter()
    examples: dict[object, list[tuple[Op, int]]] = {}
    for held in situation.forecast.at_peak:
        label = held.op.site.label
        if label and "/" not in label.primitive:  # no plan can name an op that another edit has added
            key = (label.function, label.line_digest, held.value.shape)
            sizes[key] += held.size_bytes
            loops = [op for op in held.enclosing if not isinstance(op, Loop) and op.outputs]
            own = _largest_result(held.op) if _stacks_residuals(held.op) else held.op.outputs.index(held.value)
            examples.setdefault(key, [(held.op, own), *((op, _largest_result(op)) for op in loops[:1])])
    large = [
        key for key, size in sizes.most_common(_MOST_SEEDS) if size >= _LEAST_SHARE * situation.forecast.peak_bytes
    ]
    keys = large or [key for key, _ in sizes.most_common(1)]
    return list(dict.fromkeys((op.site.label, at) for key in keys for op, at in examples[key] if op.site.label))


def _stacks_residuals(op: Op) -> bool:
    return isinstance(op, Scan) and op.carry_count > 0 and "jvp(" in op.site.name_stack


def _largest_result(op: Op) -> int:
    """A scan's residuals are passed over for its carry, which is still there once its body is recomputed."""
    count = op.carry_count if isinstance(op, Scan) and _stacks_residuals(op) else len(op.outputs)
    return max(range(count), key=lambda at: op.outputs[at].size)


def _best_regions(
    block: Block, op: Op, result: int, extent: Extent, situation: Situation
) -> list[tuple[int, ChunkRegion]]:
    """Ranks the axes by what they save, and then by the work that they add. The second may allow more parts."""

    def cost(region: ChunkRegion) -> tuple[float, int]:
        parted = (v for v, slot in region.made.items() if isinstance(slot, int) and v not in region.whole)
        saved_bytes = sum(value.size_bytes for value in parted) * (1 - 1 / min(region.units, 4 * situation.ratio))
        pairs = (pair for op, axis in region.axes.items() for pair in zip(op.inputs, axis.inputs, strict=True))
        each_trip = {value for value, slot in pairs if slot is None} | {
            v for v in region.whole if region.made[v] == "add"
        }
        trip_bytes = sum(value.size_bytes for value in each_trip)
        return -saved_bytes / region.pass_count**0.5 + min(region.units, situation.ratio) * trip_bytes, -region.units

    seed = op.outputs[result]
    regions = (
        (position, extent.region(block, seed, position, situation.devices)) for position in range(len(seed.shape))
    )
    usable = [(at, region) for at, region in regions if region and 0 < region.pass_count <= MOST_PASSES]
    ranked = sorted(usable, key=lambda pair: cost(pair[1]))
    return [*ranked[:1], *[pair for pair in ranked[1:] if pair[1].units > ranked[0][1].units][:1]]


def _option(
    program: Block, op: Op, result: int, position: int, region: ChunkRegion, extent: Extent, situation: Situation
) -> Option:
    """One option takes all the like sites that the region leaves out, such as the attention of every layer."""

    def likeness(each: Op) -> object:
        label = each.site.label
        return label and (
            label.function,
            label.line_digest,
            label.primitive,
            each.site.is_backward,
            [v.shape for v in each.outputs],
        )

    covered = {each.site.label for each in region.axes} - {op.site.label}
    like = [each for block in program.everywhere() for each in block.ops if likeness(each) == likeness(op)]
    sites = {each.site.label: site_of(each) for each in like if each.site.label not in covered}
    stage = Stage.WIDE_CHUNKS if extent is not NARROW or (region.is_wide and region.block is program) else Stage.CHUNKS
    gradients = {region.made[value] for value in region.whole if region.block.makers[value].site.is_backward}
    has_forward_pass = not all(each.site.is_backward for each in region.axes)
    is_microbatch = region.is_wide and has_forward_pass and gradients == {"add"}
    counts = _counts(region.units)

    def edits(block: Block, level: int) -> Edits:
        parameters = {"result": result, "axis": position, "chunks": counts[level - 1], "devices": situation.devices}
        parameters |= extent._asdict()
        kind = "microbatch" if is_microbatch else "chunk"
        return tuple(PlannedEdit(kind, site, parameters) for label, site in sites.items() if label in block.labels)

    wanted = 1.2 * situation.ratio if stage is Stage.WIDE_CHUNKS else max(2 * situation.ratio, 8)
    first_level = next((level for level, count in enumerate(counts, 1) if count >= wanted), len(counts))
    key = frozenset(sites), result, position, extent
    return Option(stage, key, len(counts), first_level, edits, walks=1 + len(sites) // _SITES_A_WALK)


@functools.cache
def _counts(units: int) -> list[int]:
    """Each count is about half as many again as the one before. A divisor spares the code for a smaller last part."""
    counts, most = [1], min(units, _MOST_CHUNKS)
    while counts[-1] < most:
        low = max(counts[-1] + 1, int(1.3 * counts[-1]))
        near = range(min(low, most), min(2 * counts[-1], most) + 1)
        counts.append(next((count for count in near if units % count == 0), near[len(near) // 2]))
    return counts[1:]


def _apply(program: Block, edits: Edits) -> Applied:
    result, position, chunks, reach, devices = (
        edits[0].parameter(name, int) for name in ("result", "axis", "chunks", "reach", "devices")
    )
    if min(result, position, chunks - 2, reach - 1, devices - 1) < 0:
        raise edits[0].damaged("has a parameter that is too small")
    extent = Extent(reach, edits[0].parameter("is_one_pass", bool))
    wanted: dict[Label | None, PlannedEdit] = {label_in(program, edit): edit for edit in edits}
    done: list[Op] = []

    def is_seed(op: Op) -> bool:
        return op.site.label in wanted and result < len(op.outputs) and position < len(op.outputs[result].shape)

    for label in wanted.keys() - {op.site.label for block in program.everywhere() for op in filter(is_seed, block.ops)}:
        raise wanted[label].without_site()

    def chunked(block: Block) -> Block:
        """Works from the outside in, since a loop or a conditional may be taken into chunks as a whole."""
        if block.labels.isdisjoint(wanted):
            return block
        before, taken = set(block.ops), set[Op]()
        for op in filter(is_seed, block.ops):
            if op in taken or op.outputs[result] not in block.makers:
                continue
            # With other shapes the axis may be too short to split, and the value is then small.
            if region := extent.region(block, op.outputs[result], position, devices):
                done.extend([op, *region.axes])
                taken.update(region.axes)
                block = in_chunks(region, chunks)
        return block.with_ops(op.rewritten(chunked) if op in before else op for op in block.ops)

    return Applied(chunked(program), done)


def _describe(edits: Edits, ops: Sequence[Op]) -> Change:
    edit, sources = edits[0], lines_of(ops)
    if not ops:
        return Change(edit.kind, "Leave a value whole, since its axis is too short for chunks.", ())
    seed = ops[0].outputs[edit.parameter("result", int)]
    length, count = seed.shape[edit.parameter("axis", int)], edit.parameter("chunks", int)
    count, has_gradient = min(count, length), any(op.site.is_backward for op in ops)
    shape = seed.aval.str_short(short_dtypes=True)
    if edit.kind == "microbatch":
        summary = f"Run the step in {count} microbatches along its axis of {length:,}, and sum the gradients"
    else:
        summary = f"Compute {shape} in {count} chunks along its axis of {length:,}"
        summary += ", with its gradient" if has_gradient else ""
    if len(edits) > 1:
        summary += f", and likewise in {counted(len(edits) - 1, 'more place')}"
    return Change(edit.kind, f"{summary}.", sources)


REWRITE = Rewrite(("chunk", "microbatch"), _propose, _apply, _describe)
