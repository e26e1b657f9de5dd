"""Repeats a branch inside the backward conditional, so that no residual is returned or filled with zeros."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from hloscope.fixes.jax.ir.labels import label_in, site_of
from hloscope.fixes.jax.ir.program import Block, Cond, Label, Op, Value
from hloscope.fixes.jax.rewrite import Applied, Option, Rewrite, Situation, Stage, lines_of
from hloscope.fixes.jax.rewrites.recompute import chained, own_copy, remaking
from hloscope.fixes.plan import Edits, PlannedEdit
from hloscope.fixes.search import Change
from hloscope.model.units import counted


def with_branches_repeated(block: Block, done: list[Cond], wanted: Container[Label | None] | None = None) -> Block:
    """Works from the outside in, since repeating a branch brings the conditionals inside it together with their own.

    `wanted` holds the labels of the forward conditionals to repeat, and None stands for all.
    """
    count = len(done)
    for backward in [op for op in block.ops if isinstance(op, Cond) and op.site.is_backward]:
        forward = _forward_of(block, backward)
        if forward and (wanted is None or forward.site.label in wanted) and (merged := _merged(forward, backward)):
            block = block.with_ops(merged if op is backward else op for op in block.ops)
            done.append(forward)
    block = _without_unread_results(block) if len(done) > count else block
    return block.with_ops(op.rewritten(lambda inner: with_branches_repeated(inner, done, wanted)) for op in block.ops)


def _forward_of(block: Block, backward: Cond) -> Cond | None:
    makers = (block.makers.get(value) for value in backward.inputs[1:])
    twins = (op for op in makers if isinstance(op, Cond) and _are_equal(block, op.inputs[0], backward.inputs[0]))
    # Stacked conditionals may share their predicate. A cotangent's maker is then as backward as its reader.
    return next((op for op in twins if op.site.name_stack != backward.site.name_stack or not op.site.is_backward), None)


def _are_equal(block: Block, one: Value, other: Value) -> bool:
    """An imported program turns its predicate into an index anew for each conditional."""
    makers = [block.makers.get(value) for value in (one, other)]
    converted = [op.inputs[0] for op in makers if op and op.name == "convert_element_type"]
    return one is other or (len(converted) == 2 and converted[0] is converted[1] and one.aval == other.aval)


def _merged(forward: Cond, backward: Cond) -> Cond | None:
    operands = backward.inputs[1:]
    taken = [at for at, value in enumerate(operands) if value in forward.outputs]
    others = [at for at in range(len(operands)) if at not in taken]
    branches = []
    for first, second in zip(forward.branches, backward.branches, strict=False):
        again = remaking(own_copy(first), [forward.outputs.index(operands[at]) for at in taken])
        if again is None or len(forward.branches) != len(backward.branches):
            return None
        inputs = (*again.inputs, *(second.inputs[at] for at in others))
        branches.append(chained(again, [second.inputs[at] for at in taken], second, inputs))
    return replace(backward, inputs=(*forward.inputs, *(operands[at] for at in others)), branches=tuple(branches))


def _without_unread_results(block: Block) -> Block:
    def narrowed(op: Op) -> Op:
        if not isinstance(op, Cond):
            return op
        kept = [at for at, value in enumerate(op.outputs) if value in block.readers or value in block.outputs]
        branches = (Block(b.inputs, b.ops, tuple(b.outputs[at] for at in kept)).pruned() for b in op.branches)
        return replace(op, outputs=tuple(op.outputs[at] for at in kept), branches=tuple(branches))

    return block.with_ops(map(narrowed, block.ops)).pruned()


def _sites(block: Block) -> list[Cond]:
    found: list[Cond] = []
    with_branches_repeated(block, found)
    return list({cond.site.label: cond for cond in found}.values())


def _propose(situation: Situation) -> Iterator[Option]:
    """A level takes that many conditionals from the first on, since those hold their residuals longest."""
    sites = [site_of(cond) for cond in _sites(situation.block_for(Stage.BRANCHES))]

    def edits(block: Block, level: int) -> Edits:
        return tuple(PlannedEdit("recompute_branches", site) for site in sites[:level])

    if sites:
        yield Option(Stage.BRANCHES, None, len(sites), len(sites), edits)


def _apply(block: Block, edits: Edits) -> Applied:
    wanted, done = {label_in(block, edit): edit for edit in edits}, list[Cond]()
    block = with_branches_repeated(block, done, wanted)
    for label in wanted.keys() - {cond.site.label for cond in done}:
        raise wanted[label].without_site()
    return Applied(block, done)


def _describe(edits: Edits, conds: Sequence[Op]) -> Change:
    summary = f"Recompute the branch of {counted(len(edits), 'conditional')} in the backward pass."
    return Change("recompute_branches", summary, lines_of(conds))


REWRITE = Rewrite(("recompute_branches",), _propose, _apply, _describe)
