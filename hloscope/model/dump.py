"""Everything that was read for one module."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hloscope.model.assignment import Assignment, LiveRanges
from hloscope.model.devices import Device
from hloscope.model.hlo import Module
from hloscope.model.shapes import Shape


@dataclass(frozen=True)
class Dump:
    path: str
    name: str
    number: int | None
    backend: str | None
    unoptimised: Module | None
    optimised: Module | None
    assignment: Assignment | None
    live_ranges: LiveRanges | None
    notes: tuple[str, ...] = ()
    """The notes say what is missing, and why."""
    device: str | None = None
    device_bytes: int | None = None
    device_figures: Device | None = None
    """The figures come from the dump's own spec where it gives them, and else from the table."""

    @cached_property
    def arguments(self) -> list[Shape]:
        """Lists the arguments in order. A sharded program's are whole arrays, if the unoptimised module is there."""
        module = self.unoptimised or self.optimised
        if module and self.optimised and max(module.partitions, self.optimised.partitions) == 1:
            module = self.optimised  # it has the same shapes, and is parsed already
        parameters = module.parameters if module else {}
        return [array for number in sorted(parameters) for array in parameters[number].shape.arrays()]
