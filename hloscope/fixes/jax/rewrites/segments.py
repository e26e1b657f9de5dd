"""Cuts the forward pass into segments, and repeats each just before the backward pass needs its values."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from hloscope.fixes.jax.ir.labels import label_in, site_of
from hloscope.fixes.jax.ir.program import Block, Op, Value, barrier
from hloscope.fixes.jax.planning.forecast import products_of
from hloscope.fixes.jax.rewrite import Applied, Option, Rewrite, Situation, Stage, lines_of, share_of
from hloscope.fixes.jax.rewrites.forward_pass import ForwardPass
from hloscope.fixes.jax.rewrites.recompute import as_recomputed, ops_making
from hloscope.fixes.jax.rewrites.saved_values import repeated_ops
from hloscope.fixes.plan import Edits, PlannedEdit
from hloscope.fixes.search import Change
from hloscope.model.units import counted

_LEAST_SAVED = 0.05
"""A forward pass that saves less of the predicted peak has nothing to give."""
_PRICES = (64, 1024, 4096, None)
"""The first lets no large product be repeated. One of two 16-bit arrays costs as much for each byte as it is deep."""


_forward_pass_of = functools.lru_cache(maxsize=16)(ForwardPass)


class _Segment(NamedTuple):
    ops: list[Op]
    """These ops are repeated."""
    dropped: set[Value]
    """These saved values are made again, and are no longer held."""


@functools.lru_cache(maxsize=1024)
def _segment(forward: ForwardPass, first: int, last: int, price: int | None = None) -> _Segment:
    """Without a price, the segment keeps nothing but its inputs."""
    made = (value for op in forward.ops[first:last] if not op.has_effects for value in op.outputs)
    inner = {value for value in made if forward.last_read_at[value] < last}
    dropped = inner.intersection(forward.saved)
    ops = ops_making([op for op in forward.ops[first:last] if not inner.isdisjoint(op.outputs)], dropped)
    if price is not None:
        ops = repeated_ops(ops, inner, dropped, price)
        dropped &= {value for op in ops for value in op.outputs}
    return _Segment(ops, dropped)


def _with_segments_repeated(forward: ForwardPass, segments: list[_Segment]) -> Block:
    block, waiting = forward.block, {value: segment for segment in segments for value in segment.dropped}
    last_read_at = {value: at for at, op in enumerate(block.ops) for value in op.inputs}
    last_read_at |= dict.fromkeys(block.outputs, len(block.ops))
    places = {op: at for at, op in enumerate(block.ops)}
    stand_ins: dict[Value, Value] = {}
    ops: list[Op] = []
    cotangents: list[Value] = []
    for at, op in enumerate(block.ops):
        if op not in forward.late:
            ops.append(op)
            continue
        for value in op.inputs:
            if value in waiting and value not in stand_ins and op.site.is_backward:
                cotangents = [cotangent for cotangent in cotangents if last_read_at.get(cotangent, -1) >= at]
                due, later = _split_at(waiting[value], places, at)
                waiting |= dict.fromkeys(later.dropped, later)
                ops += _repeated(due, cotangents, op, stand_ins)
        ops.append(op.reading(stand_ins))
        if not op.is_only_a_pattern:
            cotangents += op.outputs
    return Block(block.inputs, tuple(ops), tuple(stand_ins.get(value, value) for value in block.outputs)).pruned()


def _split_at(segment: _Segment, places: Mapping[Op, int], at: int) -> tuple[_Segment, _Segment]:
    """With several gradients in a step, one backward pass may start before the last of a segment's ops has run."""
    made = {value for op in segment.ops if places[op] < at for value in op.outputs}
    due, later = (
        _Segment(ops_making(segment.ops, own), own) for own in (segment.dropped & made, segment.dropped - made)
    )
    return due, later


def _repeated(segment: _Segment, cotangents: list[Value], reader: Op, stand_ins: dict[Value, Value]) -> list[Op]:
    """One barrier takes the inputs with the cotangents, so XLA can neither merge the work nor start it early."""
    made = {value for op in segment.ops for value in op.outputs}
    inputs = [value for op in segment.ops for value in op.inputs if value not in made]
    own = dict(stand_ins)
    ops = barrier([*inputs, *cotangents], reader.site, own)
    ops += [as_recomputed(op).again(own) for op in segment.ops]
    stand_ins.update((value, own[value]) for value in (*cotangents, *segment.dropped) if value in own)
    return ops


def _sites(program: Block, least_bytes: float) -> list[list[dict[str, object]]]:
    """Gives the segments of each block. The last one's values are needed at once, so it is not repeated."""
    found: list[list[dict[str, object]]] = []
    for forward in map(_forward_pass_of, program.everywhere()):
        if forward.saved_bytes >= max(least_bytes, 1):
            ends = [(a, b) for a, b in pairwise(forward.best_cuts()[:-1]) if _segment(forward, a, b).dropped]
            found.append([{"first": site_of(forward.ops[a]), "until": site_of(forward.ops[b])} for a, b in ends])
    return found


def _propose(situation: Situation) -> Iterator[Option]:
    """Each level raises the price for one more segment, from the first on, since those hold their values longest."""
    sites = functools.lru_cache(maxsize=8)(
        functools.partial(_sites, least_bytes=_LEAST_SAVED * situation.forecast.peak_bytes)
    )
    count = max(map(len, sites(situation.block_for(Stage.CHUNKS))), default=0)

    def edits(block: Block, level: int) -> Edits:
        rung, raised = divmod(level - 1, count)
        shares = [(own, share_of(len(own), raised + 1, count)) for own in sites(block)]
        higher = [_edit(site, _PRICES[rung]) for own, share in shares for site in own[:share]]
        lower = [_edit(site, _PRICES[rung - 1]) for own, share in shares for site in own[share:] if rung]
        return tuple(dict.fromkeys([*higher, *lower]))

    if count:
        yield Option(Stage.BLOCKS, None, len(_PRICES) * count, count, edits, rung=count)


def _edit(site: Mapping[str, object], price: int | None) -> PlannedEdit:
    return (
        PlannedEdit("recompute_blocks", site)
        if price is None
        else PlannedEdit("recompute_values", site, {"price": price})
    )


def _apply(program: Block, edits: Edits) -> Applied:
    """An edit's site has the first op of a segment, and the first op after it."""
    ends = [[label_in(program, edit, edit.site.get(end, "")) for end in ("first", "until")] for edit in edits]
    price = edits[0].parameter("price", int) if edits[0].kind == "recompute_values" else None
    if price is not None and price < 1:
        raise edits[0].damaged("has a price that is not positive")
    done: list[Op] = []

    def repeat(block: Block) -> Block:
        own = {op.site.label for op in block.ops}
        if not any(own.issuperset(pair) for pair in ends):
            return block
        forward, segments, free = _forward_pass_of(block), [], 0
        places = {op.site.label: at for at, op in reversed(list(enumerate(forward.ops)))}
        for first, last in sorted((places[a], places[b]) for a, b in ends if a in places and b in places):
            if free <= first < last:
                segments.append(_segment(forward, first, last, price))
                free = last
        done.extend(op for segment in segments for op in segment.ops)
        return _with_segments_repeated(forward, segments)

    return Applied(program.rewritten(repeat), done)


def _describe(edits: Edits, ops: Sequence[Op]) -> Change:
    blocks = counted(len(edits), "block")
    if edits[0].kind == "recompute_values":
        kept = "the dearer products" if any(map(products_of, ops)) else "the products"
        summary = f"Keep only {kept} of {blocks} of the forward pass, and recompute the rest in the backward pass."
    else:
        summary = f"Recompute {blocks} of the forward pass during the backward pass."
    return Change(edits[0].kind, summary, lines_of(ops))


REWRITE = Rewrite(("recompute_blocks", "recompute_values"), _propose, _apply, _describe, needs_barriers=True)
