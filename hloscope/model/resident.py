"""The arrays that stay on the device outside a compiled step. All figures are measured, on one device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hloscope.model.hlo import Source


@dataclass(frozen=True)
class Resident:
    """The arrays that one variable holds."""

    name: str
    bytes: int
    count: int
    source: Source | None
    """This line made most of the bytes."""
    growth_bytes: int | None
    """This is for each step. It is None after too few steps, or if the size goes up and down."""
    function: str | None
    """The variable is local to this function."""
    kind: str
    """This is "variable", "output" (a notebook's Out[n]), "traceback", "library" or "unheld"."""


@dataclass(frozen=True)
class Holding:
    """A row, with what the diagnosis and the chart need to know of it."""

    row: Resident
    variable: str
    """The row `state.opt_state` is a part of the variable `state`."""
    is_argument: bool
    """The step reads these arrays."""
    shapes: Mapping[str, tuple[int, int]]
    """Each shape has the number of such arrays, and the bytes of one."""
    history: tuple[int, ...]
    """These are the bytes at each of `Residency.steps`. Only the largest rows have them."""


@dataclass(frozen=True)
class ProgramNeed:
    name: str
    added_bytes: int
    """This is what the program allocates beyond its arguments, which are resident already."""
    calls: tuple[tuple[int, int], ...]
    """Each call that was sampled has its step, and the bytes that were resident before it."""


@dataclass(frozen=True)
class Residency:
    device: str
    holdings: tuple[Holding, ...]
    """The largest comes first."""
    has_failed: bool
    before_step: int | None
    """The rows are from just before this step, since their variables were gone by the end. Otherwise it is None."""
    step_name: str | None
    step_source: Source | None
    step_count: int
    steps: tuple[int, ...]
    """A census was taken just before each of these steps, which count from 1."""
    totals: tuple[int, ...]
    programs: tuple[ProgramNeed, ...]

    @property
    def rows(self) -> list[Resident]:
        return [holding.row for holding in self.holdings]

    @property
    def total_bytes(self) -> int:
        return sum(row.bytes for row in self.rows)
