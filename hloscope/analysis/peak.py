"""The peak as lists and tables: its buffers, and its bytes by source line, scope, region and cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from hloscope.analysis.explanation import Explanation
from hloscope.frameworks.names import op_family, scope_path
from hloscope.memory.flow import Buffer
from hloscope.memory.spans import Span, series
from hloscope.memory.timeline import Timeline
from hloscope.model.errors import HloscopeError
from hloscope.model.findings import LiveBuffer
from hloscope.model.roles import BREAKDOWNS

_Name = TypeVar("_Name")


def describe(explanation: Explanation, buffer: Buffer, size_bytes: int) -> LiveBuffer:
    attribution, value = explanation.attribution, buffer.value
    source, op_name = attribution.source(buffer), explanation.op_name(buffer)
    cause = explanation.diagnosis.cause_of(buffer)
    role = explanation.roles.of(buffer).value if explanation.roles else None
    return LiveBuffer(value.name, size_bytes, value.shape.text, source, buffer.allocation.kind, op_name, cause, role)


def live_at_peak(explanation: Explanation) -> list[LiveBuffer]:
    """Lists the buffers at the peak, largest first."""
    live = explanation.timeline.at_peak.items() if explanation.has_timeline else ()
    return sorted((describe(explanation, *item) for item in live), key=lambda buffer: (-buffer.bytes, buffer.name))


def like_buffers(explanation: Explanation) -> list[list[LiveBuffer]]:
    """Returns the peak in groups of like buffers, largest first."""

    def likeness(buffer: LiveBuffer) -> object:
        place = None if buffer.kind == "argument" else buffer.source or op_family(buffer.op_name)
        return buffer.shape, buffer.kind, buffer.role, buffer.cause, place

    return grouped(live_at_peak(explanation), likeness)


def grouped(buffers: Iterable[LiveBuffer], key: Callable[[LiveBuffer], object]) -> list[list[LiveBuffer]]:
    """Groups the buffers that have one key, and puts the largest group first."""
    groups: dict[object, list[LiveBuffer]] = {}
    for buffer in buffers:
        groups.setdefault(key(buffer), []).append(buffer)
    return sorted(groups.values(), key=total_bytes, reverse=True)


def total_bytes(buffers: Iterable[LiveBuffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def breakdown(explanation: Explanation, by: str, depth: int | None = None) -> list[tuple[str, int, int]]:
    """Splits the peak by one of `BREAKDOWNS`, into rows of a label, a count of buffers and their bytes."""
    if by not in BREAKDOWNS:
        raise HloscopeError(f"cannot break the peak down by {by!r}. Use one of: {', '.join(BREAKDOWNS)}.")
    if depth is not None and (by != "layer" or depth < 1):
        raise HloscopeError("a depth is 1 or more, and applies only to the breakdown by layer.")
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for buffer, size_bytes in explanation.timeline.at_peak.items():
        label = _label(explanation, buffer, by, depth)
        sizes[label] += size_bytes
        counts[label] += 1
    return [(label, counts[label], size) for label, size in sorted(sizes.items(), key=lambda kv: (-kv[1], kv[0]))]


def _label(explanation: Explanation, buffer: Buffer, by: str, depth: int | None) -> str:
    if by == "role" and explanation.roles:
        return explanation.roles.of(buffer).value
    if by == "layer" and explanation.layers:
        return "/".join(explanation.layers.of(buffer)[:depth]) or "(no layer)"
    attribution = explanation.attribution
    if buffer.allocation.kind in ("argument", "constant"):
        return f"({buffer.allocation.kind}s)"
    if by == "source":
        return str(attribution.source(buffer) or "(no source line)")
    if by == "scope":
        return "/".join(scope_path(explanation.op_name(buffer))[:-1]) or "(top level)"
    return attribution.region_of(buffer) or "(top level)"


def bands(explanation: Explanation) -> dict[str, list[int]]:
    """Splits the live bytes at each step by finding's cause, or else by kind. The bands add up to the timeline."""
    diagnosis = explanation.diagnosis
    names = ["argument", "constant", "output", "temporary", *(finding.cause for finding in diagnosis.findings[::-1])]
    return split_timeline(explanation.timeline, names, lambda b: diagnosis.cause_of(b) or b.allocation.kind)


def split_timeline(
    timeline: Timeline, names: Iterable[_Name], name_of: Callable[[Buffer], _Name]
) -> dict[_Name, list[int]]:
    """Returns the live bytes at each step for each name that some buffer has, in the order of `names`."""
    length = len(timeline.live_bytes)
    spans: dict[_Name, list[Span]] = {name: [] for name in names}
    for buffer in timeline.residents:
        spans[name_of(buffer)].append((0, length, buffer.allocation.size_bytes))
    for buffer, charged in timeline.charges.items():
        spans[name_of(buffer)] += charged
    return {name: series(found, length) for name, found in spans.items() if found}


def heap_offsets(timeline: Timeline) -> tuple[dict[Buffer, int], int]:
    """Returns each temporary's offset with their allocations laid end to end, and the total size of those."""
    starts: dict[int, int] = {}
    heap_bytes = 0
    for buffer in timeline.temporaries:
        if buffer.allocation.number not in starts:
            starts[buffer.allocation.number] = heap_bytes
            heap_bytes += buffer.allocation.size_bytes
    return {b: starts[b.allocation.number] + b.value.offset_bytes for b in timeline.temporaries}, heap_bytes
