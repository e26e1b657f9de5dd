"""Where to cut a forward pass into blocks, so that a checkpoint around each needs the least memory.

The pass is a row of steps, and place `n` lies just before step `n`. A checkpointed block keeps only the values that
cross its ends, and holds what it saves for the backward pass only while its own backward pass runs. So the need is
highest in some block's backward pass: all that was kept up to that block, and all that the block saves.

Take eight layers that each save 10 and hand on 1. Uncut, they need 80. Four blocks need 3 + 20, and eight need 7 + 10.
If each layer handed on 10, three blocks would be best, which is the usual square root rule.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from hloscope.memory.spans import Span, series

_MOST_BLOCKS = 64
_AS_NARROW = 1.1
"""A place that at most this many times the fewest bytes cross is as good, so a preference may decide among those."""


@dataclass(frozen=True)
class ForwardRow:
    carried: Sequence[Span]
    """For each value: the step that makes it, the last forward step that reads it, and its bytes."""
    saved_bytes: Sequence[int]
    """For each step, the bytes of its results that the backward pass reads."""

    @cached_property
    def saved_before(self) -> list[int]:
        """For each place, the bytes that the steps before it save."""
        return [0, *accumulate(self.saved_bytes)]

    @cached_property
    def crossing(self) -> list[int]:
        """For each place, the bytes that the forward pass carries across it."""
        return series(((made + 1, read, size) for made, read, size in self.carried), len(self.saved_bytes) + 1)

    def narrowest(self, places: range, dislike: Callable[[int], float] = lambda place: 0) -> int:
        """Of the places that about the fewest bytes cross, gives the least disliked, and then the most central."""
        least_bytes = min(self.crossing[place] for place in places)
        good = (place for place in places if self.crossing[place] <= _AS_NARROW * least_bytes)
        return min(good, key=lambda place: (dislike(place), abs(2 * place - places.start - places.stop)))

    def even_cuts(self, count: int, dislike: Callable[[int], float] = lambda place: 0) -> list[int]:
        """Cuts into about `count` blocks that save equal shares. The list starts with 0 and ends with the length."""
        share = self.saved_before[-1] / count
        bounds = [bisect_left(self.saved_before, (number + 0.5) * share) for number in range(count)]
        inner = {self.narrowest(range(first, last), dislike) for first, last in pairwise(bounds) if first < last}
        return sorted({0, *inner, len(self.saved_bytes)})

    def best_cuts(self, dislike: Callable[[int], float] = lambda place: 0) -> list[int]:
        counts = range(2, min(_MOST_BLOCKS, sum(map(bool, self.saved_bytes))) + 1)
        choices = (self.even_cuts(count, dislike) for count in counts)
        return min(choices, key=self.need_bytes, default=[0, len(self.saved_bytes)])

    def need_bytes(self, cuts: Sequence[int]) -> int:
        kept = [0] * len(cuts)
        for made, read, size_bytes in self.carried:
            following = bisect_left(cuts, made + 1)
            if cuts[following] <= read:
                kept[following] += size_bytes
        held = zip(accumulate(kept), pairwise(cuts), strict=False)
        return max(size + self.saved_before[last] - self.saved_before[first] for size, (first, last) in held)
