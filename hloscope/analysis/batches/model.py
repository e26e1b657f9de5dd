"""Memory as a function of batch size, from dumps of one program at two or more sizes.

The total cannot be extrapolated, since the peak moves as the batch grows. So each buffer gets a power of the batch
size, and the largest dump's timeline is replayed with the sizes that follow.

For example, a buffer of 1 MiB at batch 2 and 4 MiB at batch 4 has the power 2, and is taken for 16 MiB at batch 8. A
weight has the power 0. Packing loss is assumed to stay the same share of the heap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from hloscope.analysis.explanation import Explanation
from hloscope.frameworks.names import function_name, without_function
from hloscope.memory.flow import Buffer
from hloscope.memory.spans import Span, series
from hloscope.model.errors import HloscopeError

MAX_BATCH = 1 << 40
"""The search stops at this batch size, since a need that still fits here does not grow with the batch."""
_POWERS = (1, 0, 2)
"""A buffer's size may follow one of these powers of the batch size. The likeliest comes first."""
_LANDMARK_OPCODES = ("dot", "convolution", "reduce", "while", "conditional")
"""A program has as many ops of these kinds at any batch size."""


def batch_sizes(explanations: Sequence[Explanation]) -> list[int]:
    """Returns the one dimension of the arguments that differs between the dumps."""
    first = explanations[0]
    for other in explanations[1:]:
        if other.dump.backend != first.dump.backend:
            raise _unlike(first, other, f"they are for different backends ({first.dump.backend}, {other.dump.backend})")
        if function_name(other.dump.name) != function_name(first.dump.name) and _outline(other) != _outline(first):
            raise _unlike(first, other, "they are different programs")
        if _argument_types(other) != _argument_types(first):
            raise _unlike(first, other, "their arguments differ in number, type or rank")
    columns = zip(*map(_argument_dimensions, explanations), strict=True)
    varying = sorted({column for column in columns if len(set(column)) > 1})
    if not varying:
        raise HloscopeError(
            "the dumps have the same batch size. Give one alone, or dumps at two different batch sizes."
        )
    if 0 in varying[0] or any(len(set(map(Fraction, column, varying[0]))) > 1 for column in varying):
        raise _unlike(first, explanations[-1], "more than one dimension of their arguments changes")
    return list(varying[0])


def _argument_types(explanation: Explanation) -> list[tuple[str, int]]:
    return [(shape.element_type, len(shape.dimensions)) for shape in explanation.dump.arguments]


def _argument_dimensions(explanation: Explanation) -> list[int]:
    return [size for shape in explanation.dump.arguments for size in shape.dimensions]


class BatchModel:
    def __init__(self, small: Explanation, small_batch: int, large: Explanation, large_batch: int) -> None:
        self._batch, self._ratio = large_batch, Fraction(small_batch, large_batch)
        self._timeline = timeline = large.timeline
        self._other_by_op: dict[str, set[int]] = {}
        for buffer in small.timeline.buffers:
            self._other_by_op.setdefault(_key(buffer), set()).add(buffer.value.shape.logical_bytes)
        self._other_shapes = {b.value.shape.dimensions for b in small.timeline.buffers}
        self._powers = {buffer: self._power(buffer) for buffer in timeline.buffers if buffer.allocation.is_on_device}
        heap_bytes = timeline.peak_bytes - sum(b.allocation.size_bytes for b in timeline.residents)
        self._packing = (timeline.allocated_bytes - timeline.peak_bytes) / max(heap_bytes, 1)
        residents = set(timeline.residents)
        self._borrowers = sorted(
            (b for b in self._powers if not b.is_temporary and b not in residents), key=lambda b: b.start
        )

    def need_bytes(self, batch: int) -> int:
        timeline, scale = self._timeline, batch / self._batch
        factor = {buffer: scale**power for buffer, power in self._powers.items()}
        room = {b.allocation.number: int(b.allocation.size_bytes * factor[b]) for b in timeline.residents}
        spans: list[Span] = [
            (a, b, int(size * factor[buffer])) for buffer, found in timeline.charges.items() for a, b, size in found
        ]
        # An intermediate that borrows an output's buffer moves to the heap once it has outgrown it.
        taken: dict[int, int] = {}
        for buffer in self._borrowers:
            number, size_bytes = buffer.allocation.number, int(buffer.size_bytes * factor[buffer])
            if size_bytes > room[number]:
                spans.append((max(buffer.start, taken.get(number, 0)), buffer.end, size_bytes))
                taken[number] = buffer.end + 1
        return sum(room.values()) + int(max(series(spans, len(timeline.live_bytes))) * (1 + self._packing))

    def largest_batch(self, budget_bytes: int) -> int:
        """Bisects for the largest batch whose need is within the budget. It is 0 if not even one example fits."""
        low, high = 0, self._batch
        while high < MAX_BATCH and self.need_bytes(high) <= budget_bytes:
            low, high = high, 2 * high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.need_bytes(middle) <= budget_bytes else (low, middle)
        return low

    def _power(self, buffer: Buffer) -> int:
        shape = buffer.value.shape
        if shape.is_tuple or not shape.dimensions:
            return 0
        other_sizes = self._other_by_op.get(_key(buffer), ())
        powers = [power for power in _POWERS if shape.logical_bytes * self._ratio**power in other_sizes]
        if len(powers) == 1:
            return powers[0]
        # XLA fused the other dump otherwise, so the op does not tell. The shapes that it has anywhere may.
        dimensions = shape.dimensions
        if dimensions in self._other_shapes:
            return 0
        batch_axes = [axis for axis, size in enumerate(dimensions) if size % self._batch == 0]
        for axis in batch_axes:
            if (*dimensions[:axis], dimensions[axis] * self._ratio, *dimensions[axis + 1 :]) in self._other_shapes:
                return 1
        if powers:
            return powers[0]
        return 1 if batch_axes else 0


def _key(buffer: Buffer) -> str:
    parameter = buffer.allocation.parameter if buffer.start == 0 else None
    return f"{parameter} {without_function(buffer.op_name)} {buffer.value.shape.element_type}"


def _outline(explanation: Explanation) -> Counter[str]:
    module = explanation.dump.unoptimised or explanation.dump.optimised
    walked = module.walk() if module else ()
    return Counter(i.opcode for c, _ in walked for i in c.instructions.values() if i.opcode in _LANDMARK_OPCODES)


def _unlike(one: Explanation, other: Explanation, reason: str) -> HloscopeError:
    return HloscopeError(
        f"{one.title} and {other.title} are not one program at two batch sizes: {reason}. "
        "Give one dump alone, or dumps that differ only in batch size."
    )
