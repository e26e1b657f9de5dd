"""Lays the optimised module out in XLA's logical time, where a callee's steps come just before its caller's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hloscope.frameworks.base import Framework
from hloscope.frameworks.identify import UNKNOWN
from hloscope.memory.trips import trip_count
from hloscope.model.hlo import Computation, Instruction, Module

_Walk = list[tuple[Computation, Instruction | None]]


@dataclass(frozen=True)
class Region:
    """One branch of a conditional, or a loop's condition or body."""

    owner: Instruction
    position: int
    computation: str
    first: int
    last: int

    @property
    def label(self) -> str:
        return self.owner.branch_label(self.position)


class Schedule:
    """A schedule tells which instruction runs at each step, and inside what. Without HLO, only the names are known."""

    def __init__(self, module: Module | None, sequence: Sequence[str], framework: Framework = UNKNOWN) -> None:
        self.module, self.names, self.framework = module, sequence, framework
        self.step_of = {name: step for step, name in enumerate(sequence)}
        self.instructions: dict[str, Instruction] = {}
        self.callers: dict[str, Instruction] = {}
        self.regions: dict[str, list[Region]] = {}
        """The keys are the names of the conditionals and loops."""
        self._enclosing: dict[str, tuple[Region, ...]] = {}
        walked = list(module.walk()) if module else []
        for computation, caller in walked:
            self.instructions.update(computation.instructions)
            if caller:
                self.callers[computation.name] = caller
        self.steps = [self.instructions.get(name) for name in sequence]
        """A step is None for a get-tuple-element that the text hides."""
        self._find_regions(walked)

    def _spans(self, walked: _Walk) -> dict[str, tuple[int, int]]:
        """Finds the first and last step of each called computation, with those of what it calls in turn."""
        spans: dict[str, tuple[int, int]] = {}
        for computation, caller in reversed(walked):
            steps = [self.step_of[name] for name in computation.instructions if name in self.step_of]
            if steps and caller:
                first, last = spans.get(computation.name, (len(self.names), 0))
                spans[computation.name] = first, last = min(first, *steps), max(last, *steps)
                outer = spans.get(caller.computation, (first, last))
                spans[caller.computation] = (min(outer[0], first), max(outer[1], last))
        return spans

    def _find_regions(self, walked: _Walk) -> None:
        spans = self._spans(walked)
        for computation, caller in walked:
            around = self._enclosing[caller.computation] if caller else ()
            if caller and caller.opcode in ("while", "conditional") and computation.name in spans:
                position = caller.callees().index(computation.name)
                region = Region(caller, position, computation.name, *spans[computation.name])
                self.regions.setdefault(caller.name, []).append(region)
                around += (region,)
            self._enclosing[computation.name] = around
        for regions in self.regions.values():
            regions.sort(key=lambda region: region.position)

    def enclosing(self, instruction: Instruction | None) -> tuple[Region, ...]:
        """Gives the branches and loop bodies around the instruction, outermost first."""
        return self._enclosing.get(instruction.computation, ()) if instruction else ()

    def step(self, instruction: Instruction) -> int:
        return self.step_of.get(instruction.name, 0)

    def first_step(self, instruction: Instruction) -> int:
        """Gives the step where the instruction's work starts. A conditional or a loop starts in its first callee."""
        own = self.step_of.get(instruction.name, 0)
        return min((region.first for region in self.regions.get(instruction.name, ())), default=own)

    def trips(self, loop: Instruction) -> int | None:
        return trip_count(self.module, loop) if self.module else None

    def fused(self, instruction: Instruction | None) -> list[Instruction]:
        return self.module.fused(instruction) if self.module and instruction else []
