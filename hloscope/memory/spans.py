"""Bytes that are held over a stretch of steps, and their sum at each step."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate

Span = tuple[int, int, int]
"""First step, last step, bytes."""


def series(spans: Iterable[Span], length: int) -> list[int]:
    """The sum of the spans at each step."""
    changes = [0] * (length + 1)
    for first, last, size_bytes in spans:
        if first <= last and first < length:
            changes[first] += size_bytes
            changes[last + 1 if last < length else length] -= size_bytes
    return list(accumulate(changes[:length]))
