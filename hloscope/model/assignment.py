"""Buffer assignment and live ranges, as XLA states them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hloscope.model.shapes import Shape, ShapeIndex
from hloscope.model.spaces import DEVICE

ValueKey = tuple[str, ShapeIndex]
"""An instruction's name and a shape index are the only key that values and live ranges share."""


class Value(NamedTuple):
    instruction: str
    shape_index: ShapeIndex
    is_phi: bool
    size_bytes: int
    offset_bytes: int
    shape: Shape

    @property
    def name(self) -> str:
        if self.shape_index or self.shape.is_tuple:
            return f"{self.instruction}{{{','.join(map(str, self.shape_index))}}}"
        return self.instruction


class Allocation(NamedTuple):
    number: int
    size_bytes: int
    color: int
    kind: str
    """The kind is "argument", "output", "constant" or "temporary". A donated argument is an argument."""
    parameter: int | None
    is_live_out: bool
    values: tuple[Value, ...]
    space: str | None
    """This says what the colour means on this backend, and is None if that is not known."""

    @property
    def is_on_device(self) -> bool:
        return self.space == DEVICE


@dataclass(frozen=True)
class Assignment:
    allocations: tuple[Allocation, ...]
    """Thread-local allocations are left out, since they live on the stack."""
    total_bytes: int
    """This is XLA's `Total bytes used`, which counts thread-local allocations too."""
    thread_local: frozenset[str] = frozenset()

    @cached_property
    def allocated_bytes(self) -> int:
        return sum(a.size_bytes for a in self.allocations if a.is_on_device)

    @cached_property
    def _elsewhere(self) -> list[Allocation]:
        return [allocation for allocation in self.allocations if not allocation.is_on_device]

    def bytes_by_kind(self) -> dict[str, int]:
        totals = dict.fromkeys(("argument", "output", "constant", "temporary"), 0)
        for allocation in self.allocations:
            if allocation.is_on_device:
                totals[allocation.kind] += allocation.size_bytes
        return totals

    def other_spaces(self) -> dict[int, int]:
        """Returns the bytes of each colour that is not device memory."""
        colors = sorted({allocation.color for allocation in self._elsewhere})
        return {color: sum(a.size_bytes for a in self._elsewhere if a.color == color) for color in colors}

    def unknown_spaces(self) -> dict[int, int]:
        """Returns the bytes of each colour that may be device memory, but is not counted as such."""
        colors = {allocation.color for allocation in self._elsewhere if allocation.space is None}
        return {color: size for color, size in self.other_spaces().items() if color in colors and size}


@dataclass(frozen=True)
class LiveRanges:
    sequence: tuple[str, ...]
    """The sequence names the instruction of each step. A range may end one step past the last."""
    ranges: Mapping[ValueKey, tuple[int, int]]
    """A range includes both of its ends."""
