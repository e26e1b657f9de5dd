"""Where to cut a forward pass into segments, so that little is kept between them and none holds much."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from hloscope.fixes.jax.program import Block, Op, Value
from hloscope.frameworks.layer_names import is_layer_call
from hloscope.frameworks.locator import is_library
from hloscope.memory.spans import series

_MOST_SEGMENTS = 64
"""The best number is near the square root of the layers, or the layers themselves."""
_AS_GOOD = 1.1
"""A cut that keeps at most this many times the least is as good, so the user's own layers decide among those."""


@dataclass(frozen=True)
class ForwardPass:
    block: Block

    @cached_property
    def late(self) -> set[Op]:
        """The backward pass, and what is made from its results."""
        found: set[Op] = set()
        for op in self.block.ops:
            if op.site.is_backward or any(self.block.makers.get(value) in found for value in op.inputs):
                found.add(op)
        return found

    @cached_property
    def ops(self) -> list[Op]:
        return [op for op in self.block.ops if op not in self.late]

    @cached_property
    def made_at(self) -> dict[Value, int]:
        return {value: at for at, op in enumerate(self.ops) for value in op.outputs}

    @cached_property
    def last_read_at(self) -> dict[Value, int]:
        """By the forward pass. An output is read at its end."""
        read = {value: at for at, op in enumerate(self.ops) for value in op.inputs}
        read |= dict.fromkeys(self.block.outputs, len(self.ops))
        return {value: read.get(value, at) for value, at in self.made_at.items()}

    @cached_property
    def saved(self) -> list[Value]:
        readers = self.block.readers
        return [value for value in self.made_at if any(op.site.is_backward for op in readers.get(value, ()))]

    @cached_property
    def saved_before(self) -> list[int]:
        """For each place between two ops, the bytes saved by the ops before it."""
        sizes = [0] * len(self.ops)
        for value in self.saved:
            sizes[self.made_at[value]] += value.size_bytes
        return [0, *accumulate(sizes)]

    @cached_property
    def crossing(self) -> list[int]:
        """For each place between two ops, the bytes that the forward pass carries across."""
        spans = ((at + 1, self.last_read_at[value], value.size_bytes) for value, at in self.made_at.items())
        return series(spans, len(self.ops) + 1)

    def best_cuts(self) -> list[int]:
        """Positions in `ops`, from 0 to their number."""
        counts = range(2, min(_MOST_SEGMENTS, len(self.saved)) + 1)
        return min(map(self._cuts, counts), key=self._need_bytes, default=[0, len(self.ops)])

    def _cuts(self, count: int) -> list[int]:
        """One in each stretch around an equal share of the saved bytes."""
        share = self.saved_before[-1] / count
        bounds = [bisect_left(self.saved_before, (number + 0.5) * share) for number in range(count)]
        inner = {self._best_place(range(first, last)) for first, last in pairwise(bounds) if first < last}
        return sorted({0, *inner, len(self.ops)})

    def _best_place(self, places: range) -> int:
        least_bytes = min(self.crossing[place] for place in places)
        good = [place for place in places if self.crossing[place] <= _AS_GOOD * least_bytes]
        return min(good, key=lambda place: (self._shared_calls[place], abs(2 * place - places.start - places.stop)))

    @cached_property
    def _shared_calls(self) -> list[int]:
        """For each place, how many calls of the user's go on across it. Few do between two layers."""
        stacks = [_calls(op) for op in self.ops]
        return [0, *(_shared_length(one, other) for one, other in pairwise(stacks)), 0]

    def _need_bytes(self, cuts: list[int]) -> int:
        """At the worst segment's backward pass: the inputs of the segments up to it, and all that it saves."""
        kept = [0] * len(cuts)
        for value, at in self.made_at.items():
            following = bisect_left(cuts, at + 1)
            if cuts[following] <= self.last_read_at[value]:
                kept[following] += value.size_bytes
        held = zip(accumulate(kept), pairwise(cuts), strict=False)
        return max(size + self.saved_before[last] - self.saved_before[first] for size, (first, last) in held)


def _calls(op: Op) -> list[object]:
    """Outermost first. The name scopes tell apart the layers that one line of a loop calls."""
    frames = [f for f in reversed(op.site.frames) if not is_library(f.file_name) or is_layer_call(f.function_name)]
    return [*op.site.name_stack.split("/"), *((frame.file_name, frame.line_num) for frame in frames)]


def _shared_length(one: list[object], other: list[object]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((at for at, (left, right) in enumerate(pairs) if left != right), len(pairs))
