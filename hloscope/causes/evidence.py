"""Every detector works from one `Evidence`: the timeline, and what the other layers know about its buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from hloscope.attribution.layers import Layers
from hloscope.attribution.origins import Attribution
from hloscope.attribution.roles import Roles
from hloscope.causes.parts import PartFinder
from hloscope.eager.join import Join
from hloscope.eager.sides import EagerSides
from hloscope.frameworks.base import Framework, Kind
from hloscope.frameworks.libraries import library_in, library_of
from hloscope.frameworks.loop_names import is_added_by_shrink
from hloscope.frameworks.names import primitive
from hloscope.memory.flow import Buffer, Flow
from hloscope.memory.schedule import Schedule
from hloscope.memory.timeline import Timeline
from hloscope.model.hlo import Instruction, Source
from hloscope.model.units import KIB, counted

MIN_SHARE = 0.05
"""Removing a cause below this share of the peak would hardly be noticed."""
MIN_BYTES = 64 * KIB
"""Below this size, a program's memory is mostly counters and pointer tables."""


@dataclass(frozen=True)
class Evidence:
    timeline: Timeline
    attribution: Attribution
    roles: Roles
    layers: Layers
    backend: str | None
    find_eager: Callable[[], EagerSides]
    """Calling this may mean waiting for another process."""
    loop_around: Callable[[Source], int | None]
    """This gives the line of the Python loop around a line: 0 if its function has none, and None if that is unknown."""
    quote: Callable[[Source], str | None]
    """This gives the text of a line, if its file is at hand."""

    @cached_property
    def eager(self) -> EagerSides:
        return self.find_eager()

    @cached_property
    def join(self) -> Join | None:
        return Join(self.timeline, self.attribution, self.eager.best.cheapest) if self.eager.best else None

    @cached_property
    def parts(self) -> PartFinder:
        return PartFinder(self.attribution, self.roles, self.quote)

    @property
    def schedule(self) -> Schedule:
        return self.timeline.schedule

    @property
    def flow(self) -> Flow:
        return self.timeline.flow

    @property
    def framework(self) -> Framework:
        return self.schedule.framework

    @cached_property
    def library(self) -> str | None:
        """Names the library that the model is written with, going by the whole module."""
        return library_of(self.schedule.module)

    def library_at(self, instruction: Instruction) -> str | None:
        """Names the library that the instruction was traced inside, if any."""
        module = self.schedule.module
        return library_in(frame.source.file for frame in module.stack(instruction.location)) if module else None

    def bytes_at_peak(self, buffers: Iterable[Buffer]) -> int:
        at_peak = self.timeline.at_peak
        return sum(at_peak.get(buffer, 0) for buffer in buffers)

    def is_worth_reporting(self, size_bytes: int) -> bool:
        return size_bytes >= max(MIN_SHARE * self.timeline.peak_bytes, MIN_BYTES)

    def is_notable(self, buffers: Iterable[Buffer]) -> bool:
        return self.is_worth_reporting(self.bytes_at_peak(buffers))

    def constructs(self, opcode: str) -> list[Instruction]:
        """Gives the conditionals or the loops in order. An outer one follows those inside it.

        The loops that `shrink` added are left out, since they are a remedy and never the user's problem.
        """
        owners = [regions[0].owner for regions in self.schedule.regions.values()]
        owners = [owner for owner in owners if not is_added_by_shrink(owner.op_name)]
        return sorted((owner for owner in owners if owner.opcode == opcode), key=self.schedule.step)

    def steps_inside(self, construct: Instruction) -> range:
        return range(self.schedule.first_step(construct), self.schedule.step(construct))

    def ops_inside(self, construct: Instruction) -> list[Instruction]:
        """Gives the ops of a conditional's branches or a loop's body, with the fusions opened."""
        schedule = self.schedule
        return [op for step in self.steps_inside(construct) for op in schedule.fused(schedule.steps[step])]

    def results_at(self, step: int) -> list[Buffer]:
        instruction = self.schedule.steps[step]
        return list(self.flow.results.get(instruction.name, {}).values()) if instruction else []

    def lines_of(self, instructions: Iterable[Instruction]) -> list[Source | None]:
        return list(map(self.attribution.source_of, instructions))

    def merged_parts(self, buffer: Buffer, reader: Instruction | None) -> int:
        """Counts the user's matmuls that a reader takes out of this buffer, which is 0 for an ordinary buffer.

        On a GPU, XLA merges matmuls that share an operand into a wide one, and the slices keep the matmul's name.
        """
        if self.framework.kind(buffer.op_name) is not Kind.MATMUL:
            return 0
        name, ops = primitive(buffer.op_name), self.schedule.fused(reader)
        parts = [op.shape.logical_bytes for op in ops if op.opcode == "slice" and primitive(op.op_name) == name]
        return min(len(parts), buffer.size_bytes // max(*parts, 1)) if parts else 0


def inventory(held: dict[Buffer, int], noun: str = "value") -> str:
    """Describes buffers in a few words, such as "12 × f32[16384,1024]" or "30 values, chiefly 24 × f32[64,64]"."""
    sizes: Counter[str] = Counter()
    for buffer, size_bytes in held.items():
        sizes[buffer.value.shape.text] += size_bytes
    shape = sizes.most_common(1)[0][0]
    count = sum(1 for buffer in held if buffer.value.shape.text == shape)
    like = shape if count == 1 else f"{count} × {shape}"
    return like if len(sizes) == 1 else f"{counted(len(held), noun)}, chiefly {like}"
