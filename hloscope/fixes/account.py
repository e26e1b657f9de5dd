"""What a finished search has to tell, for any framework. Renderers and `Shrunk` only read it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Protocol, runtime_checkable

from hloscope.analysis.added_work import added_work, estimated_seconds, timing_device
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.fit import fits_budget, is_within_error
from hloscope.fixes.search import KEEP_THE_PLAN, Candidate, Change, Outcome, Problem
from hloscope.frameworks.base import TENSORFLOW
from hloscope.frameworks.libraries import KERAS, KERAS_2, library_of
from hloscope.model.devices import Device
from hloscope.model.hlo import Source
from hloscope.model.roles import Role


@dataclass(frozen=True)
class Edit:
    """One change that `shrink` made, at one site or at several like ones."""

    kind: str
    summary: str
    sources: tuple[Source, ...]
    saving_bytes: int
    """The saving is the compiled size before this edit, less the size after it."""
    code: str
    """The same change in the user's source, as a diff or as code. Failing that, it says how to keep the plan."""
    is_share: bool = False
    """True if the edit was compiled only together with others, so that its part of their saving is an estimate."""

    @property
    def has_recipe(self) -> bool:
        """Says whether `code` makes the edit without hloscope's plan."""
        return self.code not in ("", KEEP_THE_PLAN)

    @property
    def quotes_source(self) -> bool:
        """A diff holds the user's own lines, which a page for others may have to leave out."""
        return any(line.startswith("- ") for line in self.code.splitlines())


@runtime_checkable
class WithRecipes(Protocol):
    """A problem that tries changes to the user's source. That takes a compilation, so only the best plan gets them."""

    def recipes(self, outcome: Outcome, savings: Sequence[int]) -> Iterator[str]: ...


@dataclass(frozen=True)
class Point:
    """One compiled candidate."""

    changes: tuple[Change, ...]
    allocated_bytes: int
    added_work: float | None
    """The added work is an estimate, given as a share of the original's time."""
    is_chosen: bool
    parent: int | None
    """The position of the candidate with the most changes to which this one only adds."""


@dataclass(frozen=True)
class Account:
    outcome: Outcome
    notes: tuple[str, ...]
    obstacles: tuple[str, ...] = ()
    """Why the large buffers of the best program remain."""
    is_given: bool = False
    """True if the user gave the plan, so that nothing was searched."""
    recipes: tuple[str, ...] = ()
    """The code for the first few edits, in place of what their changes have."""

    @property
    def budget_bytes(self) -> int | None:
        return self.outcome.budget_bytes

    @property
    def before(self) -> Explanation:
        return self.outcome.compiled[0].explanation

    @property
    def after(self) -> Explanation:
        return self.outcome.best.explanation

    @property
    def before_bytes(self) -> int:
        return self.outcome.compiled[0].allocated_bytes

    @property
    def after_bytes(self) -> int:
        return self.outcome.best.allocated_bytes

    @property
    def fits(self) -> bool | None:
        """Says whether the budget is met, or None if what is counted fits but the program needs more than that."""
        return True if self.budget_bytes is None else fits_budget(self.after, self.budget_bytes)

    @property
    def is_within_error(self) -> bool:
        return self.budget_bytes is not None and is_within_error(self.after, self.budget_bytes)

    @cached_property
    def edits(self) -> list[Edit]:
        """The savings add up to the compiled saving of the whole plan."""
        best, edits = self.outcome.best, []
        sizes = {candidate.edits: candidate.allocated_bytes for candidate in self.outcome.compiled}
        ends = enumerate(accumulate((change.edit_count for change in best.changes), initial=0))
        known = [(at, sizes[best.edits[:end]]) for at, end in ends if best.edits[:end] in sizes]
        for (first, before_bytes), (last, after_bytes) in pairwise(known):
            changes = best.changes[first:last]
            weights = list(accumulate((max(change.predicted_bytes, 1) for change in changes), initial=0))
            saved = [(before_bytes - after_bytes) * weight // weights[-1] for weight in weights]
            for change, (low, high) in zip(changes, pairwise(saved), strict=True):
                edits.append(
                    Edit(change.kind, change.summary, change.sources, high - low, change.code, len(changes) > 1)
                )
        written = [replace(edit, code=code) for edit, code in zip(edits, self.recipes, strict=False)]
        return written + edits[len(written) :]

    @property
    def device(self) -> Device:
        """This is the device for which the added work is estimated."""
        return timing_device(self.before.dump)

    @cached_property
    def frontier(self) -> list[Point]:
        """Lists the candidates in the order of compilation, starting with the program as it is."""
        compiled = self.outcome.compiled
        seconds = [estimated_seconds(candidate.explanation, self.device) for candidate in compiled]
        return [
            Point(
                candidate.changes,
                candidate.allocated_bytes,
                added_work(seconds[0], own_seconds) if candidate.edits else 0.0,
                candidate is self.outcome.best,
                self._parent_of(candidate),
            )
            for candidate, own_seconds in zip(compiled, seconds, strict=True)
        ]

    def _parent_of(self, candidate: Candidate) -> int | None:
        ends = set(accumulate((change.edit_count for change in candidate.changes[:-1]), initial=0))
        starts = {candidate.edits[:end] for end in ends} - {candidate.edits}
        counts = {at: len(each.edits) for at, each in enumerate(self.outcome.compiled) if each.edits in starts}
        return max(counts, key=counts.__getitem__, default=None)

    @property
    def added_work(self) -> float | None:
        return next(point.added_work for point in self.frontier if point.is_chosen)


def account_of(problem: Problem, outcome: Outcome, *, is_given: bool = False) -> Account:
    obstacles: list[str] = []
    if not outcome.fits(outcome.best) and not is_given:
        obstacles += problem.obstacles(outcome.best)
        obstacles += _batch_that_fits(outcome.best.explanation, outcome.budget_bytes) if outcome.budget_bytes else ()
    account = Account(outcome, tuple(dict.fromkeys(problem.notes)), tuple(obstacles), is_given)
    if isinstance(problem, WithRecipes) and outcome.best.edits and not is_given and not outcome.was_cut_short:
        # The plan is right without recipes, and is worth more than a traceback.
        with contextlib.suppress(Exception, KeyboardInterrupt):
            savings = [edit.saving_bytes for edit in account.edits]
            return replace(account, recipes=tuple(problem.recipes(outcome, savings)))
    return account


def _batch_that_fits(explanation: Explanation, budget_bytes: int) -> Iterator[str]:
    """Takes the first axis of the largest input for the batch."""
    timeline, roles = explanation.timeline, explanation.roles
    arrays = [buffer for buffer in timeline.residents if buffer.value.shape.dimensions]
    data = [buffer for buffer in arrays if roles and roles.of(buffer) in (Role.INPUTS, Role.OUTPUTS)]
    inputs = [buffer for buffer in data if buffer.allocation.parameter is not None]
    if not inputs:
        return
    batch = max(inputs, key=lambda buffer: buffer.size_bytes).value.shape.dimensions[0]
    growing_bytes = sum(buffer.size_bytes for buffer in data if buffer.value.shape.dimensions[0] == batch)
    fixed_bytes = sum(buffer.size_bytes for buffer in timeline.residents) - growing_bytes
    fitting = batch * (budget_bytes - fixed_bytes) // max(timeline.allocated_bytes - fixed_bytes, 1)
    if 0 < fitting < batch:
        yield (
            f"With these edits, a batch of about {fitting:,} on each device would fit in place of {batch:,}. That is "
            "an estimate, which takes the temporaries to grow with the first axis of the largest input."
            f"{_accumulation(explanation, batch, fitting)}"
        )


def _accumulation(explanation: Explanation, batch: int, fitting: int) -> str:
    library = library_of(explanation.dump.optimised)
    if library == KERAS_2 or (explanation.framework.name != TENSORFLOW and library != KERAS):
        return ""
    steps = -(-batch // fitting)
    return (
        f" To still update once for every {batch:,} examples, train on batches of {-(-batch // steps):,} with "
        f"gradient_accumulation_steps={steps} in a Keras 3 optimizer. That holds one more copy of the weights, and "
        "batch statistics are then those of the smaller batch."
    )
