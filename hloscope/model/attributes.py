"""What an instruction's or a module's attributes say. `parse/` reads each from the text when it is first asked for."""

from __future__ import annotations

from typing import Protocol


class Attributes(Protocol):
    """Hashable, and equal where the attributes are."""

    @property
    def callees(self) -> tuple[str, ...]:
        """In schedule order: condition before body, branches by position, true before false."""

    @property
    def has_true_branch_first(self) -> bool:
        """False for the indexed form of a conditional, whose branch 0 is the false one."""

    @property
    def tuple_index(self) -> int: ...

    @property
    def dimensions(self) -> tuple[int, ...] | None:
        """Of a broadcast, a transpose or a reduction."""

    @property
    def direction(self) -> str | None:
        """Of a comparison, such as "LT"."""

    @property
    def custom_call_target(self) -> str | None: ...

    @property
    def is_annotation(self) -> bool:
        """A custom call that only marks its operand, with a sharding or a placement."""

    @property
    def known_trip_count(self) -> int | None: ...

    @property
    def contracting_dimensions(self) -> tuple[int, ...] | None:
        """Of a matmul's left operand, counted from the end if negative. None if it is no matmul."""

    @property
    def kernel_labels(self) -> str | None:
        """Of a convolution: a letter or digit for each dimension of its kernel, "o" for the output features."""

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
        """For each dimension, the mesh axes that split it. None if the sharding does not name them, as in GSPMD."""

    @property
    def mesh(self) -> dict[str, int]:
        """The sizes of the axes that a sharding or a module's header names."""

    @property
    def replicas(self) -> int: ...

    @property
    def argument_shapes(self) -> tuple[str, ...] | None:
        """The entry's arrays, if the module's first line states them."""

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Every key with its value as printed, for writing the instruction again."""

    def __hash__(self) -> int:
        """Equal attributes hash alike, so what is derived from them can be cached."""
