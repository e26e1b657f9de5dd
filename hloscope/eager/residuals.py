"""In eager mode, JAX's tape holds more than the residuals that tracing leaves in the module.

With concrete values, `jax.numpy` copies the operands of a product or a quotient while it promotes their types, so each
such op keeps a copy of its own where traced ops share one. And a select with one constant side (`where` with a mask,
`relu`) keeps zeros of its result's size as that side's tangent, and its mask at full size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from hloscope.eager.ops import Array, Op
from hloscope.frameworks.base import Phase
from hloscope.model.eager import EagerArray

_COPY_THEIR_OPERANDS = ("multiply", "divide")
_KEEP_THEIR_RESULTS = ("exponential", "tanh")
"""The derivative of these ops is a product with their own result."""


def untraced_residuals(order: list[Op], tape_ends: list[int], trips: Mapping[Op, int]) -> list[EagerArray]:
    """`trips` has the trip count for selects in a loop of the backward pass."""
    readers: dict[Array, list[Op]] = defaultdict(list)
    selects: dict[Array, list[Op]] = defaultdict(list)
    for op in order:
        if op.is_backward:
            for array in op.inputs:
                if array.is_taped:
                    readers[array].append(op)
            if op.instruction.opcode == "select" and (zeros := _zeros(op)):
                selects[zeros].append(op)
    # Where both sides have a tangent, two selects share their zeros, and the forward pass made none.
    one_sided = [(zeros, ops[0]) for zeros, ops in selects.items() if len(ops) == 1]
    return [*_private_copies(readers), *_held_by_selects(one_sided, tape_ends, trips)]


def _private_copies(readers: Mapping[Array, list[Op]]) -> Iterator[EagerArray]:
    for array, ops in readers.items():
        if len(ops) > 1 and array.op:
            copies = sum(1 for op in ops if op.instruction.opcode in _COPY_THEIR_OPERANDS)
            if copies == len(ops) or _maker(array.op, array.is_stack).instruction.opcode in _KEEP_THEIR_RESULTS:
                copies -= 1  # no other op holds the original, or one of these products reads it
            for _ in range(copies):
                yield array.op.step, array.last, array.size_bytes, array.shape.text


def _maker(op: Op, is_push: bool) -> Op:
    """Follows a push onto a loop's stack back to the op that made the value, which is reshaped on its way."""
    if not is_push:
        return op
    while op.instruction.opcode in ("dynamic-update-slice", "reshape") and op.producers:
        op = op.producers[0]
    return op


def _zeros(select: Op) -> Array | None:
    for array in select.inputs[1:]:
        if array.is_static and array.op and array.op.instruction.opcode == "broadcast":
            return array
    return None


def _held_by_selects(
    selects: list[tuple[Array, Op]], tape_ends: list[int], trips: Mapping[Op, int]
) -> Iterator[EagerArray]:
    for zeros, select in selects:
        mask, end, count = select.inputs[0], tape_ends[select.step], trips.get(select, 1)
        if mask.op is None or mask.op.is_backward or select.phase is not Phase.BACKWARD:
            continue
        for array in (zeros,) if mask.is_taped else (zeros, mask):
            yield mask.op.step, end, count * array.size_bytes, array.shape.text
