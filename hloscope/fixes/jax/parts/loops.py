"""Turns each pass of a region into a loop over the parts of its axis."""

from __future__ import annotations

from dataclasses import replace

from jax.extend import source_info_util

from hloscope.fixes.jax.ir.program import Block, Loop, Op, Split, Value
from hloscope.fixes.jax.parts.narrowing import Narrower
from hloscope.fixes.jax.parts.regions import ChunkRegion

_FREE_INSIDE = ("transpose", "broadcast_in_dim", "iota")
"""XLA folds these into their readers only if both are in the loop. Outside it, their results would be stored."""


def in_chunks(region: ChunkRegion, chunks: int) -> Block:
    """Ops keep their order, except that they wait for the passes that they need."""
    block, passes = region.block, region.passes
    split = Split(region.groups, region.units, -(-region.units // chunks))
    kept = region.whole | _handed_to_later_passes(region)
    own = [op for op in block.ops if op in region.axes]
    ops: list[Op] = []
    pending = [op for op in block.ops if op not in region.axes]
    for number in sorted({passes[op] for op in own}):
        if results := [value for op in own if passes[op] == number for value in op.outputs if value in kept]:
            loop = _loop(region, _ops_for(region, own, results, kept), results, split)
            ready = _ready_before(pending, loop, region, number)
            ops += [*(op for op in pending if op in ready), loop]
            pending = [op for op in pending if op not in ready]
    return block.with_ops([*ops, *pending]).pruned()


def _ready_before(pending: list[Op], loop: Op, region: ChunkRegion, number: int) -> set[Op]:
    """Gives what the loop reads, and what came before that anyway. The rest waits, so its results are not held."""
    needed, ready = set(loop.inputs), set[Op]()
    for op in reversed(pending):
        if region.passes[op] <= number and (ready or not needed.isdisjoint(op.outputs)):
            ready.add(op)
    return ready


def _handed_to_later_passes(region: ChunkRegion) -> set[Value]:
    """Small values and sums are stored between passes. Large values are made again."""
    makers, passes, handed = region.block.makers, region.passes, set()
    for op in region.axes:
        for value in region.made.keys() & set(op.inputs):
            is_later = passes[op] > passes[makers[value]]
            if region.made[value] == "add":
                is_stored = is_later
            else:  # an op that makes a large value may be repeated in a later pass
                may_be_repeated = region.pass_count > 1 and not region.large.isdisjoint(op.outputs)
                is_stored = value not in region.large and (is_later or may_be_repeated)
            if is_stored:
                handed.add(value)
    return handed


def _ops_for(region: ChunkRegion, own: list[Op], results: list[Value], kept: set[Value]) -> list[Op]:
    makers = region.block.makers
    own_pass = region.passes[makers[results[0]]]
    needed, ops = set(results), []
    for op in reversed(own):
        if not needed.isdisjoint(op.outputs):
            ops.append(op)
            at_hand = (value for number, value in enumerate(op.inputs) if region.is_at_hand(op, number))
            needed.update(v for v in at_hand if v not in kept or region.passes[makers[v]] == own_pass)
    return ops[::-1]


def _loop(region: ChunkRegion, ops: list[Op], results: list[Value], split: Split) -> Loop:
    def carried(values: tuple[Value, ...], own_slots: tuple[object, ...]) -> list[Value]:
        return [value for value, slot in zip(values, own_slots, strict=True) if slot == "carry"]

    initial = [value for op in ops for value in carried(op.inputs, region.axes[op].inputs)]
    final = [value for op in ops for value in carried(op.outputs, region.axes[op].outputs)]
    outputs = [*final, *(value for value in results if value not in final)]
    sizes = filter(None, (split.size, split.units % split.size))
    bodies = [_body(region, ops, outputs, split._replace(size=size)) for size in sizes]
    made = {value for body in bodies for value in (*body.inputs, *body.makers)}
    read = (value for body in bodies for op in body.ops for value in op.inputs)
    wholes = tuple(dict.fromkeys(value for value in read if value not in made and not value.is_constant))
    last = ops[-1].site.for_helper("loop")
    return Loop(
        (*initial, *wholes),
        tuple(value if value in results else value.twin() for value in outputs),
        replace(last, info=last.info.replace(name_stack=source_info_util.new_name_stack())),  # its ops bring their own
        tuple(Block((*body.inputs, *wholes), body.ops, body.outputs) for body in bodies),
        tuple(region.made[value] for value in outputs),
        split,
    )


def _body(region: ChunkRegion, ops: list[Op], outputs: list[Value], split: Split) -> Block:
    """The block lacks the inputs for the whole values that it reads."""
    narrower, state = Narrower(split), []

    def bring_in(value: Value) -> None:
        maker = region.block.makers.get(value)
        if maker and maker.name in _FREE_INSIDE and maker not in region.axes and (value, None) not in narrower.known:
            copy = maker.again({})
            narrower.ops.append(copy)
            narrower.known[value, None] = copy.outputs[0]

    for op in ops:
        axis = region.axes[op]
        inputs = tuple(v.twin() if slot == "carry" else v for v, slot in zip(op.inputs, axis.inputs, strict=True))
        for value, slot in zip(inputs, axis.inputs, strict=True):
            if slot == "carry":
                state.append(value)
                narrower.known[value, slot] = value
            else:
                bring_in(value)
        narrower.add(op if inputs == op.inputs else replace(op, inputs=inputs), axis)
    own_outputs = tuple(narrower.known[value, region.made[value]] for value in outputs)
    return Block((narrower.start, *state), tuple(narrower.ops), own_outputs)
