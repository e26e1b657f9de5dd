"""Calls cuDNN's kernel for attention, which never stores the scores. It is quicker than the ops that it replaces."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

from hloscope.analysis.added_work import timing_device
from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax.attention.constants import Scope
from hloscope.fixes.jax.attention.finding import IS_WIDE, Attention, Refused, attention_in
from hloscope.fixes.jax.attention.fusing import with_kernels
from hloscope.fixes.jax.ir.labels import label_in, site_of
from hloscope.fixes.jax.ir.program import Block, Op
from hloscope.fixes.jax.rewrite import Applied, Option, Rewrite, Situation, Stage, lines_of
from hloscope.fixes.plan import Edits, PlannedEdit
from hloscope.fixes.search import Change
from hloscope.model.units import counted, format_bytes

KIND = "fused_attention"
_OLDEST_CAPABILITY = (8, 0)
_LEAST_SHARE = 0.05
"""Attention that was left alone gets a note if its scores take this share of the allocated bytes."""
_found: weakref.WeakKeyDictionary[Block, list[Attention | Refused]] = weakref.WeakKeyDictionary()


def _in(scope: Scope) -> list[Attention | Refused]:
    if scope.block not in _found:
        _found[scope.block] = list(attention_in(scope))
    return _found[scope.block]


def every_attention(scope: Scope) -> Iterator[Attention | Refused]:
    yield from _in(scope)
    for op in scope.block.ops:
        for block in op.blocks:
            yield from every_attention(scope.inside(op, block))


def edits_for(program: Block) -> Edits:
    fusable = (each.scores for each in every_attention(Scope(program)) if isinstance(each, Attention))
    return tuple(dict.fromkeys(PlannedEdit(KIND, site_of(scores)) for scores in fusable))


def _has_kernel(explanation: Explanation) -> bool:
    chip = timing_device(explanation.dump).chip
    return explanation.dump.backend == "gpu" and chip is not None and chip.capability >= _OLDEST_CAPABILITY


def _propose(situation: Situation) -> Iterator[Option]:
    """A loop hands its scores to the backward pass until its body is recomputed, so the sites are looked for late."""
    if _has_kernel(situation.explanation):
        yield Option(Stage.KERNELS, None, 1, 1, lambda block, level: edits_for(block))


def notes_on(program: Block, explanation: Explanation) -> list[str]:
    """Says why attention in the program was not fused, where the card has the kernel and the scores are large."""
    refused: dict[str, list[Op]] = {}
    for each in every_attention(Scope(program)) if _has_kernel(explanation) else ():
        if isinstance(each, Refused):
            refused.setdefault(each.reason, []).append(each.scores)
    notes = []
    for reason, ops in refused.items():
        size_bytes = sum(op.outputs[0].size_bytes for op in ops)
        if size_bytes >= _LEAST_SHARE * explanation.timeline.allocated_bytes:
            where = "".join(f" at {source.short}" for source in lines_of(ops)[:1])
            gain = (
                f" In bfloat16, the kernel would never store its {format_bytes(size_bytes)} of scores, and be quicker."
            )
            notes.append(f"The attention{where} is not fused, since {reason}.{gain if reason == IS_WIDE else ''}")
    return notes


def _apply(program: Block, edits: Edits) -> Applied:
    wanted, done = {label_in(program, edit): edit for edit in edits}, list[Op]()

    def fused(scope: Scope) -> Block:
        block = scope.block
        if block.labels.isdisjoint(wanted):
            return block
        own = [each for each in _in(scope) if isinstance(each, Attention) and each.scores.site.label in wanted]
        done.extend(each.scores for each in own)
        block = block.with_ops(op.rewritten(lambda inner, op=op: fused(scope.inside(op, inner))) for op in block.ops)  # type: ignore[misc]
        return with_kernels(block, own) if own else block

    block = fused(Scope(program))
    for label in wanted.keys() - {op.site.label for op in done}:
        raise wanted[label].without_site()
    return Applied(block, done)


def _describe(edits: Edits, ops: Sequence[Op]) -> Change:
    summary = f"Compute attention with cuDNN's fused kernel, in {counted(len(edits), 'place')}."
    return Change(KIND, summary, lines_of(ops))


REWRITE = Rewrite((KIND,), _propose, _apply, _describe)
