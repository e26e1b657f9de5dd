"""Everything that was read for one module."""

from __future__ import annotations

from dataclasses import dataclass

from hloscope.model.assignment import Assignment, LiveRanges
from hloscope.model.hlo import Module


@dataclass(frozen=True)
class Dump:
    path: str
    """The module's main file."""
    name: str
    number: int | None
    backend: str | None
    framework: str | None
    unoptimised: Module | None
    optimised: Module | None
    assignment: Assignment | None
    live_ranges: LiveRanges | None
    notes: tuple[str, ...] = ()
    """What is missing, and why."""
    device: str | None = None
    device_bytes: int | None = None
