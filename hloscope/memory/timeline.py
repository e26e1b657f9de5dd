"""Live device bytes at each step, exact to the byte.

Arguments, outputs and constants count in full throughout. Temporaries count as the union of their byte intervals:
a sum would count a slot twice at the step where one value hands it to the next.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from hloscope.frameworks.base import Framework
from hloscope.frameworks.identify import UNKNOWN
from hloscope.memory.coverage import Coverage
from hloscope.memory.flow import Buffer, Flow
from hloscope.memory.schedule import Schedule
from hloscope.memory.spans import Span, series
from hloscope.model.assignment import Allocation, Assignment, LiveRanges
from hloscope.model.hlo import Instruction, Module

_NEGLIGIBLE_SHARE, _NEGLIGIBLE_BYTES = 2**-16, 256
"""Even thousands of buffers this small would not reach a finding's share of the peak, and most buffers are."""
_LEAVES, _ARRIVES = 0, 1
"""The order of events within a step."""


@dataclass(frozen=True)
class Timeline:
    schedule: Schedule
    flow: Flow
    buffers: list[Buffer]
    """Of every memory space."""
    residents: list[Buffer]
    """For each argument, output and constant allocation in device memory, the value that it exists for."""
    temporaries: list[Buffer]
    """The values in device memory's temp allocations, by start."""
    live_bytes: list[int]
    allocated_bytes: int
    shared_slots: dict[Buffer, list[Span]]
    """The charges of those temporaries that overlap an older one."""

    @cached_property
    def peak_bytes(self) -> int:
        return max(self.live_bytes)

    @cached_property
    def peak_step(self) -> int:
        return self.live_bytes.index(self.peak_bytes)

    @property
    def peak_instruction(self) -> Instruction | None:
        return self.schedule.steps[self.peak_step] if self.schedule.steps else None

    @cached_property
    def at_peak(self) -> dict[Buffer, int]:
        return self.live_at(self.peak_step)

    @cached_property
    def sizeable(self) -> list[Buffer]:
        """The temporaries that could matter."""
        floor = max(self.peak_bytes * _NEGLIGIBLE_SHARE, _NEGLIGIBLE_BYTES)
        return [b for b in self.temporaries if b.size_bytes >= floor and not b.value.shape.is_tuple]

    def live_at(self, step: int) -> dict[Buffer, int]:
        """Bytes by buffer, adding up to `live_bytes[step]`. A shared slot goes to the value that had it first."""
        live = {buffer: buffer.allocation.size_bytes for buffer in self.residents}
        covered: dict[int, Coverage] = {}
        for buffer in self.temporaries:
            if buffer.start <= step <= buffer.end:
                coverage = covered.get(buffer.allocation.number) or covered.setdefault(
                    buffer.allocation.number, Coverage()
                )
                if size_bytes := coverage.add(*_extent(buffer)):
                    live[buffer] = size_bytes
        return live

    @cached_property
    def heap_peaks(self) -> dict[int, int]:
        """The most bytes live at once in each temp allocation, by its number."""
        spans: dict[int, list[Span]] = {}
        for buffer, charged in self.charges.items():
            spans.setdefault(buffer.allocation.number, []).extend(charged)
        return {number: max(series(found, len(self.live_bytes))) for number, found in spans.items()}

    @cached_property
    def charges(self) -> dict[Buffer, list[Span]]:
        """When each temporary is the one that `live_at` charges, and with how much. Adds up to the temp bytes."""
        charges: dict[Buffer, list[Span]] = {}
        for buffer in self.temporaries:
            charges[buffer] = self.shared_slots.get(buffer, [(buffer.start, buffer.end, buffer.size_bytes)])
        return charges


def build_timeline(
    assignment: Assignment, live_ranges: LiveRanges, module: Module | None, framework: Framework = UNKNOWN
) -> Timeline:
    schedule = Schedule(module, live_ranges.sequence, framework)
    buffers, residents, temporaries = [], [], []
    length = len(live_ranges.sequence) + 1
    changes, throughout = [0] * (length + 1), (0, length - 1)
    shared: dict[Buffer, list[Span]] = {}
    for allocation in assignment.allocations:
        own = []
        for value in allocation.values:
            name, index, _, size_bytes, _, _ = value
            start, end = live_ranges.ranges.get((name, index), throughout)
            own.append(Buffer(value, allocation, schedule.instructions.get(name), size_bytes, start, end, []))
        buffers += own
        if not allocation.is_on_device or not own:
            continue
        if allocation.kind == "temporary":
            temporaries += own
            _add_union(own, changes, shared)
        else:
            residents.append(_resident(allocation, own))
            changes[0] += allocation.size_bytes
    temporaries.sort(key=lambda buffer: (buffer.start, -buffer.size_bytes))
    live_bytes = list(accumulate(changes[:length]))
    return Timeline(
        schedule,
        Flow(schedule, buffers),
        buffers,
        residents,
        temporaries,
        live_bytes,
        assignment.allocated_bytes,
        shared,
    )


def padding_bytes(held: dict[Buffer, int]) -> int:
    """The part of these bytes that is not data."""
    return sum(max(size - b.value.shape.logical_bytes, 0) for b, size in held.items() if not b.value.shape.is_tuple)


def _extent(buffer: Buffer) -> tuple[int, int]:
    return buffer.value.offset_bytes, buffer.value.offset_bytes + buffer.size_bytes


def _add_union(buffers: list[Buffer], changes: list[int], shared: dict[Buffer, list[Span]]) -> None:
    """In the order of `Timeline.temporaries`, so that a slot is charged to the same value here and in `live_at`."""
    events = [(b.start, _ARRIVES, -b.size_bytes, at) for at, b in enumerate(buffers)]
    events += [(b.end + 1, _LEAVES, 0, at) for at, b in enumerate(buffers)]
    coverage = Coverage()
    live: dict[Buffer, tuple[int, int]] = {}
    for step, event, _, at in sorted(events):
        buffer = buffers[at]
        if event == _LEAVES:
            changes[step] -= coverage.remove(*live.pop(buffer))
            continue
        start, end = _extent(buffer)
        changes[step] += (fresh := coverage.add(start, end))
        if fresh != buffer.size_bytes:
            shared[buffer] = _left_over(buffer, [b for b, (low, high) in live.items() if low < end and start < high])
        live[buffer] = (start, end)


def _left_over(buffer: Buffer, sharing: list[Buffer]) -> list[Span]:
    """The bytes of a buffer that no older one covers, as those end one by one."""
    start, end = _extent(buffer)
    if len(sharing) == 1 and sharing[0].slot == buffer.slot:  # handed over in place
        return [(sharing[0].end + 1, buffer.end, buffer.size_bytes)] if sharing[0].end < buffer.end else []
    spans, first = [], buffer.start
    for last in sorted({min(b.end, buffer.end) for b in sharing} | {buffer.end}):
        coverage = Coverage()
        for other in sharing:
            if other.end >= last:
                coverage.add(*_extent(other))
        if fresh := coverage.add(start, end):
            spans.append((first, last, fresh))
        first = last + 1
    return spans


def _resident(allocation: Allocation, buffers: list[Buffer]) -> Buffer:
    """Such an allocation may be lent to intermediates: after an argument's last use, or before an output is made."""
    if len(buffers) == 1:
        return buffers[0]
    if allocation.kind == "output":
        return max(buffers, key=lambda b: (b.end, b.size_bytes, b.start))
    return min(buffers, key=lambda b: (b.start, -b.size_bytes))
