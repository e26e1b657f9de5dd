"""Repeats a scan's body inside the backward scan, so that only the carry is stacked. Then again, one level up."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from hloscope.fixes.jax.ir.labels import label_in, site_of
from hloscope.fixes.jax.ir.program import Block, Function, Label, Op, Scan, Site, Value
from hloscope.fixes.jax.rewrite import Applied, Option, Rewrite, Situation, Stage, lines_of, share_of
from hloscope.fixes.jax.rewrites.branches import with_branches_repeated
from hloscope.fixes.jax.rewrites.recompute import chained, own_copy, read_inputs, remaking
from hloscope.fixes.plan import Edits, PlannedEdit
from hloscope.fixes.search import Change
from hloscope.model.units import counted

_MOST_KEPT = 0.8
"""If the carries alone take more than this share of the stacks' bytes, repeating the body is not worth its work."""

Edit = Callable[[Block, Scan, Scan], Block | None]


def _everywhere(block: Block, edit: Edit, done: list[Scan], wanted: Container[Label | None] | None = None) -> Block:
    """Works from the outside in, since repeating a body brings the loops inside it together with their own.

    `wanted` holds the labels of the forward scans to edit, and None stands for all.
    """
    count = len(done)
    for outputs in [op.outputs for op in block.ops if isinstance(op, Scan) and op.site.is_backward and op.outputs]:
        backward = block.makers.get(outputs[0])
        if isinstance(backward, Scan) and (forward := _forward_of(block, backward)):
            edited = edit(block, forward, backward) if wanted is None or forward.site.label in wanted else None
            block = edited or block
            done += [forward] if edited else []
    if edit is _in_two_levels and len(done) > count:  # its new inner loops must not be split again
        return block
    return block.with_ops(op.rewritten(lambda inner: _everywhere(inner, edit, done, wanted)) for op in block.ops)


def _stacked_inputs(scan: Scan) -> tuple[Value, ...]:
    return scan.inputs[scan.constant_count + scan.carry_count :]


def _stacked_outputs(scan: Scan) -> tuple[Value, ...]:
    return scan.outputs[scan.carry_count :]


def _forward_of(block: Block, backward: Scan) -> Scan | None:
    """Finds the scan that stacks most of what this one reads."""
    sizes: dict[Scan, int] = {}
    for stack in _stacked_inputs(backward):
        maker = block.makers.get(stack)
        if isinstance(maker, Scan) and maker.is_reversed != backward.is_reversed and stack in _stacked_outputs(maker):
            sizes[maker] = sizes.get(maker, 0) + stack.size_bytes
    return max(sizes, key=sizes.__getitem__, default=None)


def _residuals(block: Block, forward: Scan, backward: Scan) -> list[Value]:
    """Finds the stacks that only the backward scan needs."""
    stacks = (v for v in _stacked_outputs(forward) if block.readers.get(v) == [backward] and v not in block.outputs)
    return [stack for stack in stacks if stack not in backward.inputs[: backward.constant_count + backward.carry_count]]


def _with_body_repeated(block: Block, forward: Scan, backward: Scan) -> Block | None:
    residuals = _residuals(block, forward, backward)
    again = remaking(own_copy(forward.body), [forward.outputs.index(stack) for stack in residuals])
    if again is None:
        return None
    carried = range(forward.constant_count, forward.constant_count + forward.carry_count)
    carries = {at: _stack_of(forward.body.inputs[at], forward.length) for at in read_inputs(again) if at in carried}
    if _total_bytes(list(carries.values())) >= _MOST_KEPT * _total_bytes(residuals):
        return None
    new = {
        forward: _stacking(forward, residuals, carries),
        backward: _repeating(backward, forward, again, residuals, carries),
    }
    return block.with_ops(new.get(op, op) if isinstance(op, Scan) else op for op in block.ops)


def _total_bytes(values: Sequence[Value]) -> int:
    return sum(value.size_bytes for value in values)


def _stack_of(value: Value, length: int) -> Value:
    return _reshaped(value, (length, *value.shape))


def _reshaped(value: Value, shape: tuple[int, ...]) -> Value:
    """Only its size and type matter here, since JAX works out the real one when the block is run."""
    return Value(type(value.aval)(shape, value.aval.dtype))


def _stacking(forward: Scan, residuals: list[Value], carries: dict[int, Value]) -> Scan:
    """Gives the forward scan with stacks of its carry in place of the residuals."""
    body, kept = forward.body, [at for at, value in enumerate(forward.outputs) if value not in residuals]
    outputs = (*(body.outputs[at] for at in kept), *(body.inputs[at] for at in carries))
    return replace(
        forward,
        outputs=(*(forward.outputs[at] for at in kept), *carries.values()),
        body=Block(body.inputs, body.ops, outputs).pruned(),
    )


def _repeating(backward: Scan, forward: Scan, again: Block, residuals: list[Value], carries: dict[int, Value]) -> Scan:
    """Each pair below is an input of the scan, and the body's input for it."""
    added = [(carries.get(at, forward.inputs[at]), again.inputs[at]) for at in read_inputs(again)]
    constant_count = sum(1 for at in read_inputs(again) if at < forward.constant_count)
    own = list(zip(backward.inputs, backward.body.inputs, strict=True))
    pairs = [*added[:constant_count], *(pair for pair in own if pair[0] not in residuals), *added[constant_count:]]
    replaced = [pair for pair in own if pair[0] in residuals]
    remade = Block(again.inputs, again.ops, tuple(again.outputs[residuals.index(stack)] for stack, _ in replaced))
    body = chained(remade, [inner for _, inner in replaced], backward.body, [inner for _, inner in pairs])
    return replace(
        backward,
        inputs=tuple(outer for outer, _ in pairs),
        body=with_branches_repeated(body, []),
        constant_count=backward.constant_count + constant_count,
    )


def _inner_length(length: int) -> int:
    """Gives the divisor nearest below the square root, which is 1 for a prime."""
    return max(size for size in range(1, math.isqrt(max(length, 1)) + 1) if length % size == 0)


def _in_two_levels(block: Block, forward: Scan, backward: Scan) -> Block | None:
    inner_length = _inner_length(forward.length)
    if inner_length == 1:
        return None
    split: dict[Value, Value] = {}
    nested = {scan: _nested(scan, inner_length, split) for scan in (forward, backward)}
    ops = [new for op in block.ops for new in (nested[op] if isinstance(op, Scan) and op in nested else [op])]
    first, second = (next(op for op in nested[scan] if isinstance(op, Scan)) for scan in (forward, backward))
    return _with_body_repeated(block.with_ops(ops).pruned(), first, second)


def _nested(scan: Scan, inner_length: int, split: dict[Value, Value]) -> list[Op]:
    """Gives the same scan as a loop of loops. `split` gains each stack's form with two leading axes."""
    outer_length, first_stacked = scan.length // inner_length, scan.constant_count + scan.carry_count
    unsplit = [stack for stack in dict.fromkeys(_stacked_inputs(scan)) if stack not in split]
    for stack in (*unsplit, *_stacked_outputs(scan)):
        split[stack] = _reshaped(stack, (outer_length, inner_length, *stack.shape[1:]))

    def inside(values: Sequence[Value], first: int) -> tuple[Value, ...]:
        return (*(v.twin() for v in values[:first]), *(_reshaped(v, split[v].shape[1:]) for v in values[first:]))

    inner = replace(
        scan,
        inputs=inside(scan.inputs, first_stacked),
        outputs=inside(scan.outputs, scan.carry_count),
        length=inner_length,
    )
    outer = replace(
        scan,
        inputs=(*scan.inputs[:first_stacked], *(split[stack] for stack in _stacked_inputs(scan))),
        outputs=(*scan.outputs[: scan.carry_count], *(split[stack] for stack in _stacked_outputs(scan))),
        body=Block(inner.inputs, (inner,), inner.outputs),
        length=outer_length,
        unroll=1,
    )
    before = [_reshape(stack, split[stack], scan.site) for stack in unsplit]
    return [*before, outer, *(_reshape(split[stack], stack, scan.site) for stack in _stacked_outputs(scan))]


def _reshape(old: Value, new: Value, site: Site) -> Function:
    return Function((old,), (new,), site.for_helper("reshape"), "reshape", lambda array: array.reshape(new.shape))


_EDITS: dict[int, Edit] = {1: _with_body_repeated, 2: _in_two_levels}


def _propose(situation: Situation) -> Iterator[Option]:
    """A level takes that many scans from the first on. Two levels are offered once no body is left to repeat."""
    for levels, edit in _EDITS.items():
        found: list[Scan] = []
        _everywhere(situation.block_for(Stage.SCANS), edit, found)
        if count := len({scan.site.label for scan in found}):
            yield Option(Stage.SCANS, levels, count, count, functools.partial(_edits, levels, count))
            return


def _edits(levels: int, count: int, block: Block, level: int) -> Edits:
    found: list[Scan] = []
    _everywhere(block, _EDITS[levels], found)
    sites = list({scan.site.label: site_of(scan) for scan in found}.values())
    return tuple(
        PlannedEdit("recompute_scan", site, {"levels": levels}) for site in sites[: share_of(len(sites), level, count)]
    )


def _apply(block: Block, edits: Edits) -> Applied:
    """With other shapes a scan may have nothing to gain, as with a single trip. It then stays as it is."""
    levels, done = edits[0].parameter("levels", int), list[Scan]()
    if levels not in _EDITS:
        raise edits[0].damaged("must have 1 or 2 levels")
    return Applied(_everywhere(block, _EDITS[levels], done, {label_in(block, edit) for edit in edits}), done)


def _describe(edits: Edits, ops: Sequence[Op]) -> Change:
    scans = counted(len(edits), "scan")
    if edits[0].parameter("levels", int) == 1:
        summary = f"Recompute the body of {scans} in the backward pass, and stack only the carry."
    else:
        inner_length = next((_inner_length(op.length) for op in ops if isinstance(op, Scan)), 1)
        summary = f"Recompute {scans} in two levels, and keep one carry in {inner_length:,}."
    return Change("recompute_scan", summary, lines_of(ops))


REWRITE = Rewrite(("recompute_scan",), _propose, _apply, _describe)
