"""Compiles the plans that a framework's side proposes, and keeps the best. Only compiled sizes choose."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from hloscope.analysis.added_work import timing_device
from hloscope.analysis.explanation import Explanation
from hloscope.dumps.files import ModuleFiles
from hloscope.fixes.edited import Edited
from hloscope.fixes.plan import Edits
from hloscope.memory.time_model import TimeModel
from hloscope.model.errors import HloscopeError
from hloscope.model.hlo import Source

LEAST_GAIN = 0.03
"""A smaller share of the allocated bytes is within what XLA's packing varies by, and is not worth an edit."""
_MOST_COMPILATIONS = 16
KEEP_THE_PLAN = (
    "# No short code is known to make this edit. Save the plan, for shrink(..., plan=) or `hloscope run --plan`:\n"
    'shrunk.plan.save("plan.json")'
)


@dataclass(frozen=True)
class Change:
    """Describes some like edits that follow one another in a plan."""

    kind: str
    summary: str
    sources: tuple[Source, ...]
    code: str = KEEP_THE_PLAN
    """The same change in the user's own names. It must work as it is printed."""
    edit_count: int = 1
    predicted_bytes: int = 1
    """Changes that were compiled only together share their saving in the ratio of these figures."""


class Problem(Protocol):
    """One framework's side of the search, for one step."""

    subject: str
    name: str
    """These two say which step a plan is for."""

    @property
    def notes(self) -> Sequence[str]:
        """Whole sentences on what was left alone, and why. The list grows as the search goes on."""

    def proposals(self, outcome: Outcome) -> Iterator[Edits]:
        """Yields whole plans. Each is compiled, and entered in `outcome`, before the next is asked for."""

    def compile(self, edits: Edits) -> tuple[ModuleFiles, Explanation]:
        """Applies the edits. Raises `PlanError` if one has no site, and `HloscopeError` if compiling fails."""

    def describe(self, edits: Edits) -> Sequence[Change]:
        """Covers every edit, in order."""

    def obstacles(self, best: Candidate) -> Sequence[str]:
        """Says in whole sentences why the large buffers of the best program remain."""


class EditingProblem(Problem, Protocol):
    """A problem whose result the user gets, to call or to apply."""

    def edited(self, edits: Edits) -> Edited: ...


@dataclass(frozen=True)
class Candidate:
    edits: Edits
    changes: tuple[Change, ...]
    files: ModuleFiles
    explanation: Explanation

    @property
    def allocated_bytes(self) -> int:
        return self.explanation.timeline.allocated_bytes

    @cached_property
    def seconds(self) -> float:
        """An estimate by which to rank candidates. A loop whose trips are unknown counts as one trip."""
        return TimeModel(self.explanation.timeline, timing_device(self.explanation.dump)).total_seconds


@dataclass
class Outcome:
    best: Candidate
    compiled: list[Candidate]
    """The candidates in the order of compilation, starting with the program as it is."""
    budget_bytes: int | None
    failures: list[tuple[Sequence[Change], str]] = field(default_factory=list)
    """The plans that did not compile, each with the reason."""
    was_cut_short: bool = False
    """True after the time budget, Ctrl-C, or too many compilations."""
    was_interrupted: bool = False
    deadline: float = math.inf
    """After this time, in `time.monotonic`'s seconds, no compilation starts."""

    def fits(self, candidate: Candidate) -> bool:
        return self.budget_bytes is not None and candidate.allocated_bytes <= self.budget_bytes

    def add(self, candidate: Candidate) -> None:
        """A plan that is compiled again, and more exactly, takes the place of its earlier candidate."""
        self.compiled = list(({each.edits: each for each in self.compiled} | {candidate.edits: candidate}).values())
        self.best = self.compiled[0]
        for each in self.compiled[1:]:
            self.best = each if self._is_better(each) else self.best

    def _is_better(self, candidate: Candidate) -> bool:
        """Of those that fit, the quickest is best. Otherwise the smallest is, unless it gains too little."""
        best, size_bytes = self.best, candidate.allocated_bytes
        if self.fits(best):
            return self.fits(candidate) and candidate.seconds < best.seconds
        if self.fits(candidate) or size_bytes <= (1 - LEAST_GAIN) * best.allocated_bytes:
            return True
        return bool(best.edits) and size_bytes <= best.allocated_bytes and candidate.seconds < best.seconds


def search(
    problem: Problem,
    start: Candidate,
    budget_bytes: int | None,
    *,
    deadline: float | None = None,
    progress: Callable[[Sequence[Change], Outcome], None] | None = None,
) -> Outcome:
    """`deadline` is in `time.monotonic`'s seconds. `progress` is told of each plan before it is compiled."""
    outcome = Outcome(start, [start], budget_bytes, deadline=math.inf if deadline is None else deadline)
    try:
        for edits in () if outcome.fits(start) else problem.proposals(outcome):
            tried = len(outcome.compiled) + len(outcome.failures)
            if tried >= _MOST_COMPILATIONS or time.monotonic() >= outcome.deadline:
                outcome.was_cut_short = True
                break
            changes = tuple(problem.describe(edits))
            if progress:
                progress(changes, outcome)
            try:
                candidate = Candidate(edits, changes, *problem.compile(edits))
                candidate.allocated_bytes  # noqa: B018 - this raises if the dump has no timeline
            except HloscopeError as error:
                outcome.failures.append((changes, str(error)))
            else:
                outcome.add(candidate)
    except KeyboardInterrupt:
        outcome.was_cut_short = outcome.was_interrupted = True
    return outcome


def follow(problem: Problem, start: Candidate, budget_bytes: int | None, edits: Edits) -> Outcome:
    """Applies a plan that was given, and searches nothing. Any edit that cannot be made is an error."""
    if not edits:
        return Outcome(start, [start], budget_bytes)
    compiled = problem.compile(edits)
    planned = Candidate(edits, tuple(problem.describe(edits)), *compiled)
    return Outcome(planned, [start, planned], budget_bytes)
