"""Finds ops that a program computes again from the same operands, after letting go of the first result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hloscope.eager.ops import Array, Op
from hloscope.model.eager import EagerOp
from hloscope.model.hlo import Source

OpKey = tuple[str, Source | None, int]
"""An op is known by what survives optimisation: its name, source line and size."""


def repeated_ops(order: Sequence[Op], described: Sequence[EagerOp]) -> frozenset[OpKey]:
    """`described` has the name and line of each step. What the tape holds anyway does not count."""

    def key(op: Op, result: Array) -> OpKey:
        return (*described[op.step], result.size_bytes)

    computing = [op for op in order if op.outputs and not op.outputs[-1].is_static]
    again = set()
    for first, second in _equal_pairs(computing):
        if first.outputs[-1].last < second.step:
            again |= {key(first, second.outputs[-1]), key(second, second.outputs[-1])}
    return frozenset(again - {key(op, op.outputs[-1]) for op in computing if op.outputs[-1].is_taped})


def _equal_pairs(ops: list[Op]) -> Iterator[tuple[Op, Op]]:
    """Yields each op that computes what an earlier one did, as the second of a pair with the earliest such op."""
    originals: dict[Array, Array] = {}
    seen: dict[object, Op] = {}
    for op in ops:
        instruction, result = op.instruction, op.outputs[-1]
        operands = tuple([originals.get(array, array) for array in op.inputs if not array.is_static])
        first = seen.setdefault((instruction.opcode, instruction.attributes, result.shape.text, operands), op)
        if first is not op and _same_constants(op, first):
            originals[result] = originals.get(first.outputs[-1], first.outputs[-1])
            yield first, op


def _same_constants(one: Op, other: Op) -> bool:
    constants = [[a.literal for a in op.inputs if a.is_static] for op in (one, other)]
    return constants[0] == constants[1] and None not in constants[0]
