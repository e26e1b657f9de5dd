"""Counts the live device bytes at each step, exact to the byte.

Arguments, outputs and constants count in full throughout. Temporaries count as the union of their byte intervals: a sum
would count a slot twice at the step where one value hands it to the next. If `b = tanh(a)` is computed in place at step
5, both are live there, and the slot is charged to `a` up to step 5 and to `b` from step 6.
"""

from __future__ import annotations

from collections import defaultdict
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

MOST = 0.5
"""If residents take more than this share, no remedy for the temporaries can halve the need."""
_NEGLIGIBLE_SHARE, _NEGLIGIBLE_BYTES = 2**-16, 256
"""Even thousands of buffers this small would not reach a finding's share of the peak, and most buffers are."""
_LEAVES, _ARRIVES = 0, 1
"""Within a step, buffers leave before others arrive."""


@dataclass(frozen=True)
class Timeline:
    schedule: Schedule
    flow: Flow
    buffers: list[Buffer]
    """These are the values of every memory space."""
    residents: list[Buffer]
    """Each argument, output and constant allocation in device memory has one resident, the value that it exists for."""
    temporaries: list[Buffer]
    """These are the values in device memory's temp allocations, in the order of their starts."""
    live_bytes: list[int]
    allocated_bytes: int
    shared_slots: dict[Buffer, list[Span]]
    """This has the charges of those temporaries that overlap an older one."""

    @cached_property
    def peak_bytes(self) -> int:
        return max(self.live_bytes)

    @cached_property
    def peak_step(self) -> int:
        return self.live_bytes.index(self.peak_bytes)

    @property
    def resident_share(self) -> float:
        """Gives the share of the allocated bytes that arguments, results and constants take."""
        return sum(buffer.allocation.size_bytes for buffer in self.residents) / max(self.allocated_bytes, 1)

    @property
    def peak_instruction(self) -> Instruction | None:
        return self.schedule.steps[self.peak_step] if self.schedule.steps else None

    @cached_property
    def at_peak(self) -> dict[Buffer, int]:
        return self.live_at(self.peak_step)

    @cached_property
    def sizeable(self) -> list[Buffer]:
        """Gives the temporaries that are large enough to matter."""
        floor = max(self.peak_bytes * _NEGLIGIBLE_SHARE, _NEGLIGIBLE_BYTES)
        return [b for b in self.temporaries if b.size_bytes >= floor and not b.value.shape.is_tuple]

    def live_at(self, step: int) -> dict[Buffer, int]:
        """Gives bytes by buffer, adding up to `live_bytes[step]`. A shared slot goes to the value that had it first."""
        live = {buffer: buffer.allocation.size_bytes for buffer in self.residents}
        covered = defaultdict[int, Coverage](Coverage)
        for buffer in self.temporaries:
            if buffer.start <= step <= buffer.end and (size := covered[buffer.allocation.number].add(*_extent(buffer))):
                live[buffer] = size
        return live

    @cached_property
    def heap_peaks(self) -> dict[int, int]:
        """Gives the most bytes live at once in each temp allocation, by its number."""
        spans: dict[int, list[Span]] = {}
        for buffer, charged in self.charges.items():
            spans.setdefault(buffer.allocation.number, []).extend(charged)
        return {number: max(series(found, len(self.live_bytes))) for number, found in spans.items()}

    @cached_property
    def charges(self) -> dict[Buffer, list[Span]]:
        """Gives the spans for which `live_at` charges each temporary. They add up to the temp bytes."""
        return {b: self.shared_slots.get(b, [(b.start, b.end, b.size_bytes)]) for b in self.temporaries}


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
    flow = Flow(schedule, buffers)
    return Timeline(schedule, flow, buffers, residents, temporaries, live_bytes, assignment.allocated_bytes, shared)


def padding_bytes(held: dict[Buffer, int]) -> int:
    """Gives the part of these bytes that is not data."""
    return sum(max(size - b.value.shape.logical_bytes, 0) for b, size in held.items() if not b.value.shape.is_tuple)


def _extent(buffer: Buffer) -> tuple[int, int]:
    return buffer.value.offset_bytes, buffer.value.offset_bytes + buffer.size_bytes


def _add_union(buffers: list[Buffer], changes: list[int], shared: dict[Buffer, list[Span]]) -> None:
    """Adds one heap's bytes, in the order of `Timeline.temporaries`, so that `live_at` charges the same values."""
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
    """Gives the bytes of a buffer that no older one covers, as those end one by one."""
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
    """Picks the value that an allocation exists for. It may be lent to others after an argument or before an output."""
    if len(buffers) == 1:
        return buffers[0]
    if allocation.kind == "output":
        return max(buffers, key=lambda b: (b.end, b.size_bytes, b.start))
    return min(buffers, key=lambda b: (b.start, -b.size_bytes))
