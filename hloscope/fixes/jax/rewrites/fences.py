"""Makes XLA keep the program's own order, with a barrier over everything that is live where little is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hloscope.causes.edits import kinds_against
from hloscope.fixes.jax.ir.labels import label_in, site_of
from hloscope.fixes.jax.ir.program import Block, Op, Value, barrier
from hloscope.fixes.jax.rewrite import Applied, Option, Rewrite, Situation, Stage, lines_of
from hloscope.fixes.plan import Edits, PlannedEdit
from hloscope.fixes.search import Change
from hloscope.frameworks.base import JAX
from hloscope.memory.spans import series
from hloscope.model.units import counted

_LEAST_DROP = 0.01
"""A fence also stops useful fusion, so it stands only where this share of the allocated bytes has just been freed."""
_MOST_FENCES = 128
"""Each fence lists every live value, which slows compiling."""


def _lifetimes(block: Block) -> dict[Value, tuple[int, int]]:
    """Gives the first and the last op after which each value is still needed."""
    first = dict.fromkeys(block.inputs, 0)
    first |= {value: at for at, op in enumerate(block.ops) if not op.is_only_a_pattern for value in op.outputs}
    last = {value: at - 1 for at, op in enumerate(block.ops) for value in op.inputs}
    last |= dict.fromkeys(block.outputs, len(block.ops) - 1)
    return {value: (at, last[value]) for value, at in first.items() if value in last}


def _valleys(block: Block, least_drop_bytes: float) -> list[int]:
    """Finds the ops after which the live bytes have fallen, and are about to rise again."""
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
            ops += barrier((v for v, (first, last) in lifetimes.items() if first <= at <= last), op.site, stand_ins)
    return Block(block.inputs, tuple(ops), tuple(stand_ins.get(value, value) for value in block.outputs))


def _propose(situation: Situation) -> Iterator[Option]:
    explanation = situation.explanation
    least_drop_bytes = _LEAST_DROP * explanation.timeline.allocated_bytes

    def edits(program: Block, level: int) -> Edits:
        ops = (block.ops[at] for block in program.everywhere() for at in _valleys(block, least_drop_bytes))
        return tuple(dict.fromkeys(PlannedEdit("fence", site_of(op)) for op in ops))

    if causes := tuple(
        finding.cause for finding in explanation.findings if "fence" in kinds_against(finding.cause, JAX)
    ):
        yield Option(Stage.FENCES, None, 1, 1, edits, causes)


def _apply(program: Block, edits: Edits) -> Applied:
    """An edit's site is the op after which the barrier stands."""
    wanted, done = {label_in(program, edit) for edit in edits}, list[Op]()

    def fence(block: Block) -> Block:
        places = [at for at, op in enumerate(block.ops) if op.site.label in wanted]
        done.extend(block.ops[at] for at in places)
        return _fenced(block, places) if places else block

    return Applied(program.rewritten(fence), done)


def _describe(edits: Edits, ops: Sequence[Op]) -> Change:
    return Change("fence", f"Keep the program's order with {counted(len(ops), 'barrier')}.", lines_of(ops))


REWRITE = Rewrite(("fence",), _propose, _apply, _describe, needs_barriers=True)
