"""Measures a union of byte intervals that come and go.

The address range is cut at the ends of the live intervals, and each stretch knows how many cover it. After adding 0 to
8 and 4 to 12, the stretches from 0, 4, 8 and 12 have the depths 1, 2, 1 and 0, and the second interval has added only 4
bytes.
"""

from __future__ import annotations

from bisect import bisect_left


class Coverage:
    """Holds how many intervals cover each stretch. Breakpoints exist only for live intervals, so they stay few."""

    def __init__(self) -> None:
        self._points = [0]
        self._depths = [0]

    def add(self, start: int, end: int) -> int:
        """Returns the bytes that nothing covered before."""
        return self._change(start, end, 1)

    def remove(self, start: int, end: int) -> int:
        """Returns the bytes that nothing covers now."""
        return self._change(start, end, -1)

    def _change(self, start: int, end: int, by: int) -> int:
        if start == end:
            return 0
        points, depths = self._points, self._depths
        first, last = self._split(start), self._split(end)
        changed = 0
        for at in range(first, last):
            if depths[at] == 0 or depths[at] + by == 0:
                changed += points[at + 1] - points[at]
            depths[at] += by
        for at in (last, first):
            if at and depths[at] == depths[at - 1]:
                del points[at], depths[at]
        return changed

    def _split(self, point: int) -> int:
        at = bisect_left(self._points, point)
        if at == len(self._points) or self._points[at] != point:
            self._points.insert(at, point)
            self._depths.insert(at, self._depths[at - 1])
        return at
