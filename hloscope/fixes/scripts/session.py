"""Settles the edits of each large program that a script compiles, for any framework, and keeps its dump."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from hloscope.analysis.fit import fits_budget
from hloscope.dumps.files import RECORD_NAME
from hloscope.fixes.account import Account, account_of
from hloscope.fixes.plan import Edits, Plan, PlanError
from hloscope.fixes.search import Candidate, Change, Outcome, Problem, follow, search
from hloscope.model.errors import HloscopeError
from hloscope.model.script import ScriptOptions, ScriptProgram
from hloscope.model.units import format_bytes
from hloscope.runtime.scratch import removed_when_ended
from hloscope.runtime.threads import open_blocks, outside_blocks

_FILLED_SHARE = 0.95
"""A step's temporaries need one piece of the pool, and the arrays that come and go leave gaps in it."""
_NEEDS_A_PLAN = (
    "All processes of a job must run the same program, which separate searches would not assure. Make a plan with "
    "`hloscope run --dry-run --target NAME --shrink`, and give it to each process with --plan."
)


class Step(Protocol):
    """One program that a script is about to compile."""

    subject: str
    name: str
    structure: str
    """This is equal for two traces of the same program, in any process."""
    has_gradient: bool
    is_in_several_processes: bool

    def pool_bytes(self) -> int | None:
        """Gives the memory of the step's device, or None if there is no limit to judge it by."""

    def other_bytes(self) -> int:
        """Gives what the live arrays hold of the device, apart from the step's arguments."""

    def started(self, directory: str, budget_bytes: int | None) -> tuple[Problem, Candidate]:
        """Compiles the step as it is."""

    def check(self, edits: Edits) -> None:
        """Raises `PlanError` if an edit has no site."""

    def keep(self, chosen: Candidate) -> bool:
        """Holds on to the compiled candidate, so that it need not be compiled again. It says whether it can."""


class Listener(Protocol):
    """Whoever shows and stores what a session does."""

    def say(self, message: str) -> None: ...

    def searching(self, budget_bytes: int) -> AbstractContextManager[Callable[[Sequence[Change], Outcome], None]]:
        """Yields the `progress` hook of `search`."""

    def edited(self, name: str, account: Account) -> None: ...

    def settled(self, program: ScriptProgram, plan: Plan) -> None: ...


@dataclass
class Session:
    options: ScriptOptions
    listener: Listener
    plans: Sequence[Plan] | None = None
    """If these are given, nothing is searched."""
    dump_folder: Callable[[], str | None] = lambda: None
    """Gives the folder for the dumps of the programs that will run. A capture around the call goes before it."""
    scratch: str | None = None
    """Temporary dumps are made in this folder, or else in the system's."""
    limit_bytes: int | None = None
    """This imitates a smaller device."""
    _known: dict[tuple[str, str], Edits] = field(default_factory=dict)
    _turn: threading.RLock = field(default_factory=threading.RLock)

    def budget_for(self, step: Step) -> tuple[int | None, int | None]:
        """Gives the budget, and what was taken off the pool for other arrays."""
        pool_bytes = None if self.options.budget_bytes else self.limit_bytes or step.pool_bytes()
        if pool_bytes is None:
            return self.options.budget_bytes, None
        other_bytes = step.other_bytes()
        return max(pool_bytes - other_bytes, 0), other_bytes

    def edits_for(self, step: Step) -> Edits:
        """Raises `PlanError` if a given plan does not apply. Any other failure leaves the step as it is."""
        folder = blocks[-1].directory if (blocks := open_blocks()) else self.dump_folder()
        with self._turn, outside_blocks():
            if (key := (step.name, step.structure)) not in self._known:
                self._known[key] = self._settle(step, folder)
            return self._known[key]

    @property
    def has_edited(self) -> bool:
        return any(self._known.values())

    def has_plan_for(self, subject: str, name: str) -> bool:
        return any(plan.edits and (plan.subject, plan.name) == (subject, name) for plan in self.plans or ())

    def _settle(self, step: Step, folder: str | None) -> Edits:
        given = None if self.plans is None else self._given_edits(step, self.plans)
        if given is not None and not self.options.is_dry:
            if given:
                self.listener.say(f"{step.name} is compiled with the edits of the plan.")
            program = ScriptProgram(step.name, step.has_gradient, step.name, edit_count=len(given))
            self.listener.settled(program, Plan(step.subject, step.name, given, step.structure))
            return given
        try:
            with removed_when_ended(self.scratch) as directory:
                return self._compile(step, given, directory, folder)
        except Exception as error:
            reason = str(error) if isinstance(error, HloscopeError) else f"hloscope failed ({error!r:.300})"
            if not self.options.is_dry:
                self.listener.say(f"{step.name} runs unchanged: {reason}")
            program = ScriptProgram(step.name, step.has_gradient, problem=reason)
            self.listener.settled(program, Plan(step.subject, step.name, (), step.structure))
            return ()

    def _given_edits(self, step: Step, plans: Sequence[Plan]) -> Edits:
        """A plan of the same name serves for new shapes too. But one name may also stand for several programs."""
        named = [plan for plan in plans if (plan.subject, plan.name) == (step.subject, step.name)]
        same = [plan for plan in named if plan.structure == step.structure]
        errors = []
        for plan in same[:1] or [plan for plan in named if plan.edits]:
            try:
                step.check(plan.edits)
            except PlanError as error:
                errors.append(error)
            else:
                return plan.edits
        was_applied = any(edits for (name, _), edits in self._known.items() if name == step.name)
        if errors and (same or (step.has_gradient and not was_applied)):
            raise PlanError(f"{step.name}: {errors[0]}")
        if errors:
            self.listener.say(f"this trace of {step.name} runs unchanged, since the plan's edits find no site in it.")
        return ()

    def _compile(self, step: Step, given: Edits | None, directory: str, folder: str | None) -> Edits:
        budget_bytes, other_bytes = self.budget_for(step)
        problem, start = step.started(directory, budget_bytes)
        outcome = Outcome(start, [start], budget_bytes)
        if given:
            outcome = follow(problem, start, budget_bytes, given)
        elif self.options.searches and budget_bytes is not None and start.allocated_bytes > budget_bytes:
            if step.is_in_several_processes:
                raise HloscopeError(_NEEDS_A_PLAN)
            outcome = self._search(step, problem, start, budget_bytes)
        best = outcome.best
        if (step.keep(best) or self.options.is_dry) and folder:
            shutil.copytree(best.files.directory, folder, ignore=lambda *_: [RECORD_NAME], dirs_exist_ok=True)
        program = ScriptProgram(
            step.name,
            step.has_gradient,
            str(best.files.number) if self.options.is_dry else step.name,
            best.allocated_bytes,
            start.allocated_bytes,
            len(best.edits),
            budget_bytes,
            other_bytes,
            None if budget_bytes is None else fits_budget(best.explanation, budget_bytes),
            notes=best.explanation.record.notes,
        )
        self.listener.settled(program, Plan(step.subject, step.name, best.edits, step.structure))
        return best.edits

    def _search(self, step: Step, problem: Problem, start: Candidate, budget_bytes: int) -> Outcome:
        need, room = format_bytes(start.allocated_bytes), format_bytes(budget_bytes)
        limit = f"the budget is {room}" if self.options.budget_bytes else f"the pool has {room} left"
        assignment = start.explanation.dump.assignment
        fixed_bytes = start.allocated_bytes - (assignment.bytes_by_kind().get("temporary", 0) if assignment else 0)
        if fixed_bytes > budget_bytes:
            self.listener.say(f"{step.name} needs {need}, and {limit}. No edit can make it fit.")
            outcome = Outcome(start, [start], budget_bytes)
            self.listener.edited(step.name, Account(outcome, ()))
            return outcome
        self.listener.say(f"{step.name} needs {need}, and {limit}. Searching for edits.")
        aim_bytes = self.options.budget_bytes or max(int(_FILLED_SHARE * budget_bytes), fixed_bytes)
        with self.listener.searching(aim_bytes) as progress:
            outcome = search(problem, start, aim_bytes, progress=progress)
        if outcome.was_interrupted:
            raise KeyboardInterrupt
        outcome.budget_bytes = budget_bytes
        self.listener.edited(step.name, account_of(problem, outcome))
        return outcome


def host_memory_bytes() -> int | None:
    """A CPU has no pool, so the machine's memory stands for it."""
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None
