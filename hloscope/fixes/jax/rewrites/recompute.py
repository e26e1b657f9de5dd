"""What the rewrites that repeat forward work have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jax.extend import source_info_util

from hloscope.fixes.jax.ir.program import Block, Op, Value


def ops_making(ops: Sequence[Op], values: Iterable[Value]) -> list[Op]:
    """Gives the ops that the values need, in order. Unlike `Block.pruned`, it leaves out effects that none needs."""
    needed, kept = set(values), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def remaking(block: Block, positions: Sequence[int]) -> Block | None:
    """Gives a block with the same inputs that makes those outputs again, or None if that would repeat an effect."""
    outputs = tuple(block.outputs[at] for at in positions)
    ops = ops_making(block.ops, outputs)
    return None if any(op.has_effects for op in ops) else Block(block.inputs, tuple(map(as_recomputed, ops)), outputs)


def as_recomputed(op: Op) -> Op:
    """Names the op as `jax.checkpoint` would, so that the rewritten program's dump is explained rightly."""
    marks = source_info_util.new_name_stack().transform("transpose").extend("checkpoint").extend("rematted_computation")
    return replace(
        op,
        site=replace(op.site, info=op.site.info.replace(name_stack=marks + op.site.info.name_stack), is_backward=True),
    )


def read_inputs(block: Block) -> list[int]:
    """Gives the positions of the inputs that an op reads or the block returns."""
    return [at for at, value in enumerate(block.inputs) if value in block.readers or value in block.outputs]


def chained(first: Block, given: Sequence[Value], second: Block, inputs: Sequence[Value]) -> Block:
    """Joins two blocks: `first` runs, and then `second` with the outputs of `first` in place of its inputs `given`."""
    stand_ins = dict(zip(given, first.outputs, strict=True))
    ops = (*first.ops, *(op.reading(stand_ins) for op in second.ops))
    return Block(tuple(inputs), ops, tuple(stand_ins.get(value, value) for value in second.outputs)).pruned()


def own_copy(block: Block) -> Block:
    """Copies a block with values of its own, so that it can stand in one block beside the original."""
    stand_ins = {value: value.twin() for value in block.inputs}
    inputs = tuple(stand_ins.values())
    ops = tuple(op.again(stand_ins) for op in block.ops)
    return Block(inputs, ops, tuple(stand_ins.get(value, value) for value in block.outputs))
