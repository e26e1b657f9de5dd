"""Keeps a comparison together with the maximum that it looks for.

The gradient of `max` finds its place with `x == max(x)`. XLA may round a repeated `x` differently in the last bit, and
against the first maximum no entry would match: the gradient would be zero or NaN. So the comparison takes a maximum
of its own, in one op that no rewrite can part. Where nothing was repeated, XLA merges the two again.
"""

from __future__ import annotations

import jax.numpy as jnp

from hloscope.fixes.jax.ir.program import Block, Joined, Op, Value

_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt")
_ORDERING = ("max", "min", "reduce_max", "reduce_min", "cummax", "cummin", "reduce_window_max", "sort", "top_k")
_MOVING = ("broadcast_in_dim", "reshape", "rev", "slice", "dynamic_slice", "squeeze", "transpose")
_COPYING = ("convert_element_type", "stop_gradient")
_MOST_STEPS = 6
"""At most this many ops lie between a value and its comparison. Under `vmap`, JAX's own rules take four."""


def with_ties_joined(block: Block) -> Block:
    return block.with_ops(_joined(block, op) if _compares_floats(op) else op for op in block.ops).pruned()


def _compares_floats(op: Op) -> bool:
    return op.name in _COMPARISONS and jnp.issubdtype(op.inputs[0].aval.dtype, jnp.floating)


def _joined(block: Block, comparison: Op) -> Op:
    left, right = (_taken_from(block, value) for value in comparison.inputs)
    ops = _picking(block, left & right, left ^ right) if left & right else []
    return _as_one([*ops, comparison]) if any(op.name in _ORDERING for op in ops) else comparison


def _picking(block: Block, shared: set[Value], others: set[Value]) -> list[Op]:
    """Gives, in order, the ops that lead from what both sides share to each side."""
    reached, ops = set(shared), []
    for op in block.ops:
        if not others.isdisjoint(op.outputs) and _only_picks(op) and not reached.isdisjoint(op.inputs):
            ops.append(op)
            reached.update(op.outputs)
    return ops


def _only_picks(op: Op) -> bool:
    return op.name in (*_ORDERING, *_MOVING, *_COPYING)


def _taken_from(block: Block, value: Value) -> set[Value]:
    """Gives the value, and those of which its entries are exact copies."""
    found, latest = {value}, {value}
    for _ in range(_MOST_STEPS):
        makers = (block.makers[each] for each in latest if each in block.makers)
        latest = {each for op in makers if _only_picks(op) for each in op.inputs}
        found |= latest
    return {each for each in found if not each.is_constant}


def _as_one(ops: list[Op]) -> Joined:
    made = {value for op in ops for value in op.outputs}
    stand_ins = {v: v.twin() for op in ops for v in op.inputs if v not in made and not v.is_constant}
    outer, inner = tuple(stand_ins), tuple(stand_ins.values())
    copies = tuple(op.again(stand_ins) for op in ops)
    return Joined(outer, ops[-1].outputs, ops[-1].site, Block(inner, copies, copies[-1].outputs))
