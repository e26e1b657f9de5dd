"""XLA shapes. Sizes here are logical; an assigned buffer's printed size always wins over them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

ShapeIndex = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Shape:
    """An array, or a tuple of shapes (`element_type` is then "tuple")."""

    element_type: str
    dimensions: tuple[int, ...]
    """A dynamic dimension counts at its bound, and as 0 when it has none."""
    logical_bytes: int
    """The size is without padding. A tuple's is the sum over its arrays."""
    text: str
    """The text is as XLA prints it, less the layout."""
    dynamic: tuple[int, ...] = ()
    """These are the positions of the dimensions that depend on data."""
    elements: tuple[Shape, ...] = ()
    layout: str = ""

    @property
    def is_tuple(self) -> bool:
        return self.element_type == "tuple"

    @property
    def major_to_minor(self) -> Sequence[int]:
        """Gives the dimensions in the order in which they lie in memory, with the slowest first."""
        listed = [int(at) for at in re.findall(r"\d{1,9}", self.layout.partition(":")[0])]
        return listed[::-1] if sorted(listed) == list(range(len(self.dimensions))) else range(len(self.dimensions))

    def at(self, index: ShapeIndex) -> Shape | None:
        shape = self
        for position in index:
            if position >= len(shape.elements):
                return None
            shape = shape.elements[position]
        return shape

    def arrays(self) -> Iterator[Shape]:
        if self.is_tuple:
            for element in self.elements:
                yield from element.arrays()
        else:
            yield self
