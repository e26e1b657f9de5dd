"""Says why each large buffer of the best program remains, and what batch would fit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax.ir.program import Block, Loop, Op, Value
from hloscope.fixes.jax.parts.regions import PRODUCTS, ChunkRegion
from hloscope.fixes.jax.parts.without_rule import REASONS
from hloscope.fixes.jax.rewrites.chunks import MOST_PASSES, WIDE
from hloscope.model.hlo import Source
from hloscope.model.units import format_bytes

_LEAST_SHARE = 0.05
"""Like buffers that together hold less of the allocated bytes get no sentence."""
_MOST_AXES = 2


def why_buffers_remain(original: Block, edited: Block, explanation: Explanation, devices: int) -> Iterator[str]:
    timeline, sizes = explanation.timeline, Counter[tuple[str, int, Source | None]]()
    for buffer, size_bytes in timeline.at_peak.items():
        if buffer.is_temporary:
            shape = buffer.value.shape
            sizes[shape.text, math.prod(shape.dimensions), explanation.attribution.source(buffer)] += size_bytes
    for (text, count, source), size_bytes in sizes.most_common():
        if size_bytes >= _LEAST_SHARE * timeline.allocated_bytes:
            where = f" from {source.short}" if source else ""
            reason = _reason(original, edited, count, source, devices)
            yield f"{format_bytes(size_bytes)} of {text}{where} remain: {reason}."


def _reason(original: Block, program: Block, count: int, source: Source | None, devices: int) -> str:
    made = [
        (block, op, value)
        for block in program.everywhere()
        for op in block.ops
        for value in op.outputs
        if value.size % max(count, 1) == 0
        and devices % max(value.size // max(count, 1), 1) == 0
        and value.size >= count
    ]
    if not made:
        return "XLA adds that itself, as a copy or as a library's workspace"
    block, op, value = min(made, key=lambda each: (source not in each[1].site.sources[:1], each[1].is_only_a_pattern))
    if isinstance(op, Loop):
        is_sum = op.joins[op.outputs.index(value)] == "add"
        return (
            "it holds a sum over the chunks" if is_sum else f"the chunks are joined there for {_readers(block, value)}"
        )
    # What stops an edit is looked for in the user's own program, so that no loop of ours gets the blame.
    own = ((each, same) for each in original.everywhere() for same in each.ops if same.site.label == op.site.label)
    own_block, own_op = next(own, (block, op))
    if len(own_op.outputs) == len(op.outputs):
        block, op, value = own_block, own_op, own_op.outputs[op.outputs.index(value)]
    axes = sorted(
        (at for at, length in enumerate(value.shape) if length > 1), key=lambda at: (at > 0, -value.shape[at])
    )
    stops = [_stop(op, value, WIDE.region(block, value, at, devices)) for at in axes]
    if None in stops or not stops:
        return "smaller parts of it would not lower the peak by enough, since other values are then the largest"
    said = [f"along its axis of {value.shape[at]:,}, {stop}" for at, stop in zip(axes, stops, strict=True)]
    return "; ".join(dict.fromkeys(said[:_MOST_AXES]))


def _stop(maker: Op, value: Value, region: ChunkRegion | None) -> str | None:
    """Gives None if nothing stops a loop along this axis."""
    if region is None or not isinstance(region.made[value], int):
        return f"{_named(maker)} {_why_whole(maker)}"
    ops, late = region.block.ops, (op for op in region.block.ops if op in region.axes and region.passes[op] > 0)
    if region.pass_count > MOST_PASSES and (first := next(late, None)):
        outside = (op for op in ops[: ops.index(first)] if op not in region.axes and region.passes[op] > 0)
        waiting = next(outside, first)
        if sums := [read for read in waiting.inputs if region.made.get(read) in ("add", "max", "min")]:
            if region.block.makers[sums[0]].name in PRODUCTS:
                return f"{_named(waiting)} needs a product over the whole axis first"
            return f"{_named(waiting)} needs a statistic of the whole axis, as batch normalization does"
        return f"{_named(waiting)} {_why_whole(waiting)}"
    needed = [each for each in region.whole if each.size >= value.size and isinstance(region.made[each], int)]
    for whole in sorted(needed, key=lambda each: ops.index(region.block.makers[each]))[:1]:
        for op in region.block.readers.get(whole, ()):
            if not region.is_at_hand(op, op.inputs.index(whole)) or op.inputs.count(whole) > 1:
                return f"{_named(op)} {_why_whole(op)}"
        return "it is a result of the step, or of a loop's trip"
    return None


def _why_whole(op: Op) -> str:
    if op.has_effects:
        return "has an effect, which must happen once"
    if op.blocks:
        return "mixes the entries in its body"
    return REASONS.get(op.name, "needs all entries at once")


def _readers(block: Block, value: Value) -> str:
    readers = block.readers.get(value)
    return _named(readers[-1]) if readers else "the result"


def _named(op: Op) -> str:
    name = "a later loop over chunks" if isinstance(op, Loop) else op.name
    return f"{name} at {op.site.sources[0].short}" if op.site.sources else name
