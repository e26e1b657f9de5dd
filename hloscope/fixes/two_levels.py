"""Searches a Keras or TensorFlow step at two levels: first as it is traced, and then in the program that results.

The edits of the first level are of whole layers, loops and conditionals. If they are not enough, JAX's planner takes
the differentiated program, which it can cut anywhere and run in parts.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from hloscope.analysis.explanation import Explanation
from hloscope.causes.edits import PROGRAM_KINDS
from hloscope.dumps.files import ModuleFiles
from hloscope.fixes.edited import Edited
from hloscope.fixes.plan import Edits, PlanError
from hloscope.fixes.search import Candidate, Change, Outcome
from hloscope.model.errors import HloscopeError

if TYPE_CHECKING:
    from hloscope.fixes.jax.problem import InnerProblem

_FOR_LOOPS = ("read_once", "recompute_steps", "recompute_loop", "recompute_loop_groups")
"""The planner builds on these edits, since a compiled loop's stacks are hard to see. It replaces the others."""


class TracedProblem(Protocol):
    """The first level. Its methods are those of `Problem`, but `edited` takes the edits of both levels."""

    subject: str
    name: str
    notes: list[str]

    def proposals(self, outcome: Outcome) -> Iterator[Edits]: ...

    def compile(self, edits: Edits) -> tuple[ModuleFiles, Explanation]: ...

    def describe(self, edits: Edits) -> Sequence[Change]: ...

    def edited(self, edits: Edits) -> Edited: ...

    def program_problem(self, edits: Edits, before: Explanation) -> InnerProblem:
        """Gives the second level on top of these edits, or raises `HloscopeError` with what stands in the way."""


def by_level(edits: Edits) -> tuple[Edits, Edits]:
    return (
        tuple(edit for edit in edits if edit.kind not in PROGRAM_KINDS),
        tuple(edit for edit in edits if edit.kind in PROGRAM_KINDS),
    )


def check_planner() -> None:
    if importlib.util.find_spec("jax") is None:
        raise HloscopeError("that takes JAX, which is not installed. Its CPU version will do: pip install jax")
    from hloscope.fixes.starting import check_jax_version

    check_jax_version("that")


class TwoLevels:
    def __init__(self, traced: TracedProblem, before: Explanation) -> None:
        self._traced, self._before = traced, before
        self.subject, self.name = traced.subject, traced.name
        self._programs: dict[Edits, InnerProblem] = {}
        self._own_notes: list[str] = []
        self._was_planned = False

    @property
    def notes(self) -> list[str]:
        """What the first level had to leave alone is of no interest once the planner's edits have won."""
        planners = [note for program in self._programs.values() for note in program.notes]
        return [*(() if self._was_planned else self._traced.notes), *self._own_notes, *planners]

    def proposals(self, outcome: Outcome) -> Iterator[Edits]:
        yield from self._traced.proposals(outcome)
        if outcome.fits(outcome.best):
            return
        bases = (each for each in outcome.compiled if all(edit.kind in _FOR_LOOPS for edit in each.edits))
        base = min(bases, key=lambda each: each.allocated_bytes)
        try:
            program = self._program(base.edits, base.explanation)
        except PlanError as error:
            self._own_notes.append(f"The search stopped early: {str(error).rstrip('.')}.")
            return
        own = Outcome(start := replace(base, edits=()), [start], outcome.budget_bytes, deadline=outcome.deadline)
        proposals = program.proposals(own)
        while True:
            with program.working():
                edits = next(proposals, None)
            if edits is None:
                return
            yield (*base.edits, *edits)
            if compiled := next((each for each in outcome.compiled if each.edits == (*base.edits, *edits)), None):
                own.add(replace(compiled, edits=edits))
            self._was_planned = bool(by_level(outcome.best.edits)[1])

    def compile(self, edits: Edits) -> tuple[ModuleFiles, Explanation]:
        first, second = by_level(edits)
        if not second:
            return self._traced.compile(first)
        with (program := self._program(first)).working():
            return program.compile(second)

    def describe(self, edits: Edits) -> Sequence[Change]:
        first, second = by_level(edits)
        changes = list(self._traced.describe(first)) if first else []
        if second:
            with (program := self._program(first)).working():
                changes += program.describe(second)
        return changes

    def edited(self, edits: Edits) -> Edited:
        return self._traced.edited(edits)

    def obstacles(self, best: Candidate) -> Sequence[str]:
        first, second = by_level(best.edits)
        if first not in self._programs:  # the notes name each layer, loop or conditional that was left alone
            return []
        with (program := self._programs[first]).working():
            return program.obstacles(replace(best, edits=second))

    def _program(self, edits: Edits, before: Explanation | None = None) -> InnerProblem:
        if edits not in self._programs:
            try:
                check_planner()
                self._programs[edits] = self._traced.program_problem(edits, before or self._before)
            except Exception as error:  # the first level's result is worth more than a traceback
                reason = str(error) if isinstance(error, HloscopeError) else f"hloscope failed ({error!r:.300})"
                raise PlanError(f"microbatches, chunks and blocks cannot be made here, since {reason}") from error
        return self._programs[edits]
