"""Makes XLA keep the program's own order, with a barrier over everything that is live where little is."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.fixes.jax.program import Block, Op, Value, barrier
from hloscope.fixes.jax.rewrite import Context, Rewrite, Rewritten, lines_of
from hloscope.fixes.search import Change
from hloscope.memory.spans import series
from hloscope.model.units import counted

_LEAST_DROP = 0.01
"""Of the allocated bytes. A fence also stops useful fusion, so it stands only where that much has just been freed."""
_MOST_FENCES = 128
"""Each lists every live value, which slows compiling."""
_CODE = "result, shared_input = lax.optimization_barrier((result, shared_input))  # after each repetition of {place}"


def _lifetimes(block: Block) -> dict[Value, tuple[int, int]]:
    """The first and the last op after which each value is still needed."""
    first = dict.fromkeys(block.inputs, 0)
    first |= {value: at for at, op in enumerate(block.ops) if not op.is_only_a_pattern for value in op.outputs}
    last = {value: at - 1 for at, op in enumerate(block.ops) for value in op.inputs}
    last |= dict.fromkeys(block.outputs, len(block.ops) - 1)
    return {value: (at, last[value]) for value, at in first.items() if value in last}


def _valleys(block: Block, least_drop_bytes: float) -> list[int]:
    """The ops after which the live bytes have fallen, and are about to rise again."""
    spans = (
        (first, last, value.size_bytes) for value, (first, last) in _lifetimes(block).items() if value in block.makers
    )
    live = series(spans, len(block.ops))
    drops, highest = {}, 0
    for at, size_bytes in enumerate(live[:-1]):
        highest = max(highest, size_bytes)
        if live[at + 1] - size_bytes >= least_drop_bytes and highest - size_bytes >= least_drop_bytes:
            drops[at], highest = highest - size_bytes, size_bytes
    return sorted(sorted(drops, key=drops.__getitem__, reverse=True)[:_MOST_FENCES])


def _fenced(block: Block, places: list[int]) -> Block:
    lifetimes, stand_ins, ops = _lifetimes(block), dict[Value, Value](), list[Op]()
    for at, op in enumerate(block.ops):
        ops.append(op.reading(stand_ins))
        if at in places:
            ops.append(
                barrier((v for v, (first, last) in lifetimes.items() if first <= at <= last), op.site, stand_ins)
            )
    return Block(block.inputs, tuple(ops), tuple(stand_ins.get(value, value) for value in block.outputs))


def _ladder(block: Block, context: Context) -> Iterator[Rewritten]:
    least_drop_bytes = _LEAST_DROP * context.explanation.timeline.allocated_bytes
    fenced_ops: list[Op] = []

    def fence(each: Block) -> Block:
        places = _valleys(each, least_drop_bytes)
        fenced_ops.extend(each.ops[at] for at in places)
        return _fenced(each, places)

    rewritten = block.rewritten(fence)
    if fenced_ops:
        sources = (context.finding.sources[:1] if context.finding else ()) or lines_of(fenced_ops)
        summary = f"Keep the program's order with {counted(len(fenced_ops), 'barrier')}."
        code = _CODE.format(place=sources[0].short if sources else "this step")
        yield Rewritten(rewritten, Change("fence", summary, sources, code), needs_barriers=True)


REWRITE = Rewrite(("fusion_fan_in", "fusion_fan_out", "early_schedule", "merged_recompute"), _ladder)
