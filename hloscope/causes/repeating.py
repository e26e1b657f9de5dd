"""Finds what `tf.recompute_grad` would get wrong in the code of a finding, so that its remedy deals with that first.

It runs the code's Python again in the backward pass. So Dropout would draw other masks, which silently corrupts the
gradients, and BatchNormalization would update its moving statistics twice.
"""

from __future__ import annotations

from collections.abc import Sequence

from hloscope.causes.evidence import Evidence
from hloscope.frameworks.base import Kind
from hloscope.frameworks.updates import is_batch_norm
from hloscope.model.hlo import Instruction

_SEED = "draw a seed beforehand and pass it to a stateless op, such as tf.nn.experimental.stateless_dropout"
_STATISTICS = "leave BatchNormalization outside what is recomputed"
IF_UNKNOWN = f"Where the code draws random numbers, first {_SEED}, and {_STATISTICS}. "
"""This stands in where there are no names of ops to go by."""


def ops_at_stake(evidence: Evidence, culprits: Sequence[Instruction]) -> list[Instruction]:
    """Gives the ops inside the conditionals or loops that a finding names. Other remedies may wrap any op."""
    if culprits and all(each.opcode in ("conditional", "while") for each in culprits):
        return [op for each in culprits for op in evidence.ops_inside(each)]
    return [op for step in evidence.schedule.steps for op in evidence.schedule.fused(step)]


def first_steps(evidence: Evidence, ops: Sequence[Instruction]) -> str:
    """Gives the sentences to put before the remedy. There are none for code that is safe to run twice."""
    if not any(op.op_name for op in ops):
        return IF_UNKNOWN
    steps = ""
    if any(op.opcode.startswith("rng") or evidence.framework.kind(op.op_name) is Kind.RANDOM for op in ops):
        steps += f"First make any random numbers in the code to be recomputed the same both times: {_SEED}. "
    if any(is_batch_norm(op.op_name) for op in ops):
        steps += f"Moving statistics must be updated once, so {_STATISTICS}. "
    return steps
