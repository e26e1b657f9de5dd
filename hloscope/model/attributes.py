"""What an instruction's or a module's attributes say. `parse/` reads each from the text when it is first asked for."""

from __future__ import annotations

from typing import Protocol


class Attributes(Protocol):
    """Attributes can be hashed, and are equal where their texts are."""

    @property
    def callees(self) -> tuple[str, ...]:
        """Names the called computations in schedule order: condition before body, branches by position, true first."""

    @property
    def has_true_branch_first(self) -> bool:
        """This is false for the indexed form of a conditional, whose branch 0 is the false one."""

    @property
    def tuple_index(self) -> int: ...

    @property
    def dimensions(self) -> tuple[int, ...] | None:
        """Returns the dimensions of a broadcast, a transpose or a reduction."""

    @property
    def direction(self) -> str | None:
        """Returns the direction of a comparison, such as "LT"."""

    @property
    def custom_call_target(self) -> str | None: ...

    @property
    def is_annotation(self) -> bool:
        """Tells whether this is a custom call that only marks its operand, with a sharding or a placement."""

    @property
    def known_trip_count(self) -> int | None: ...

    @property
    def contracting_dimensions(self) -> tuple[int, ...] | None:
        """Returns a matmul's left contracting dimensions, counted from the end if negative, or None for other ops."""

    @property
    def kernel_labels(self) -> str | None:
        """Returns a letter or digit for each dimension of a convolution's kernel, with "o" for the output features."""

    def numbers(self, key: str) -> tuple[int, ...]:
        """Gives the numbers of a flat attribute such as `offset_dims`, and none if it is absent."""

    def product_dimensions(self, side: str, kind: str) -> tuple[int, ...]:
        """Gives the "batch" or "contracting" dimensions of a matmul's "lhs" or "rhs", also in a library's call."""

    @property
    def convolution_labels(self) -> tuple[str, ...]:
        """Gives a convolution's letters for the dimensions of its input, its kernel and its result."""

    @property
    def window_sizes(self) -> tuple[int, ...]: ...

    @property
    def is_scheduled(self) -> bool: ...

    @property
    def partitions(self) -> int: ...

    @property
    def sharding_axes(self) -> tuple[tuple[str, ...], ...] | None:
        """Returns the mesh axes that split each dimension, or None if the sharding does not name them, as in GSPMD."""

    @property
    def mesh(self) -> dict[str, int]:
        """Returns the sizes of the axes that a sharding or a module's header names."""

    @property
    def replicas(self) -> int: ...

    @property
    def argument_shapes(self) -> tuple[str, ...] | None:
        """Returns the entry's arrays, if the module's first line states them."""

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Returns every key with its value as printed, for writing the instruction again."""

    def __hash__(self) -> int:
        """Equal attributes hash alike, so what is derived from them can be cached."""
