"""Predicts a remedy's saving by replaying the timeline with its edit.

An edit is a list of spans whose bytes are added to the timeline: negative where memory is given back. If the steps need
5, 9 and 7, freeing 4 at the second saves only 2, since the third becomes the peak. Packing loss is assumed to stay as
it is.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import add

from hloscope.memory.flow import Buffer
from hloscope.memory.spans import Span, series
from hloscope.memory.timeline import Timeline


def replay(timeline: Timeline, edits: Iterable[Span]) -> int:
    """Gives the live peak with the edits applied. Another step than before may be the peak."""
    peak_bytes: int = max(map(add, timeline.live_bytes, series(edits, len(timeline.live_bytes))))
    return peak_bytes


def saving(timeline: Timeline, edits: Iterable[Span]) -> int:
    return min(max(timeline.peak_bytes - replay(timeline, edits), 0), timeline.peak_bytes)


def release(timeline: Timeline, buffer: Buffer, first: int = 0, last: int | None = None) -> list[Span]:
    """Gives the edit that does without a temporary from step `first` to `last`."""
    last = buffer.end if last is None else last
    return [(max(a, first), min(b, last), -size) for a, b, size in timeline.charges.get(buffer, ())]


def shrink(timeline: Timeline, buffers: Iterable[Buffer], keep: float) -> list[Span]:
    """Gives the edit that keeps only a share of each temporary."""
    return [(a, b, int(size * keep) - size) for buffer in buffers for a, b, size in timeline.charges.get(buffer, ())]


def release_while_idle(timeline: Timeline, buffer: Buffer) -> list[Span]:
    """Gives the edit that has a temporary only at the steps that read it, as if it were made anew for each."""
    edits, first = [], buffer.start + 1
    for use in buffer.uses:
        edits += release(timeline, buffer, first, use - 1)
        first = use + 1
    return edits
