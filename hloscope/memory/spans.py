"""A span is bytes that are held over a stretch of steps."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate

Span = tuple[int, int, int]
"""A span has its first step, its last step and its bytes."""


def series(spans: Iterable[Span], length: int) -> list[int]:
    """Gives the sum of the spans at each step."""
    changes = [0] * (length + 1)
    for first, last, size_bytes in spans:
        if first <= last and first < length:
            changes[first] += size_bytes
            changes[last + 1 if last < length else length] -= size_bytes
    return list(accumulate(changes[:length]))
