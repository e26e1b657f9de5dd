"""The JAX side of the search: it traces the step once for the planner, and compiles and describes each plan."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax

from hloscope.analysis.explanation import Explanation
from hloscope.dumps.files import ModuleFiles
from hloscope.fixes.jax import drafts, jitted
from hloscope.fixes.jax.catalog import batches, with_edits
from hloscope.fixes.jax.ir.program import Block
from hloscope.fixes.jax.planning.obstacles import why_buffers_remain
from hloscope.fixes.jax.planning.planner import Planner
from hloscope.fixes.jax.planning.proposals import Proposals
from hloscope.fixes.jax.replay import first_line, rewriting
from hloscope.fixes.jax.rewrites import fused_attention
from hloscope.fixes.jax.rewrites.options import option_of
from hloscope.fixes.plan import Edits, PlanError, PlannedEdit
from hloscope.fixes.search import Candidate, Change, Outcome
from hloscope.fixes.task import Task
from hloscope.frameworks.base import JAX
from hloscope.model.errors import HloscopeError
from hloscope.runtime.trials import DISABLED_PASSES, listed_in

_KEEPS_BARRIERS_ON_CPU = (0, 11)
_MOST_CONFIRMATIONS = 3
_BEFORE_KERNELS = ("recompute_branches", "recompute_scan")
_OTHER_JIT = "the function is compiled by something other than jax.jit, nnx.jit or filter_jit"


class _Traced(BaseException):
    """Ends a trace once the program is known. It passes through the handlers that libraries have for errors."""


class JaxProblem(ABC):
    """A subclass says how its kind of step is traced and compiled with a change."""

    subject = JAX
    _is_jitted_by_us = True
    """Only then can the step take compiler options, and be drafted."""
    _kinds_left_out: tuple[str, ...] = ()

    def __init__(self, task: Task, before: Explanation, name: str) -> None:
        self._task, self._before = task, before
        module = before.dump.optimised
        self._devices = module.partitions if module else 1
        self.name = name
        self.notes: list[str] = []
        self._has_failed = False
        self._drafts: dict[Edits, Callable[[], tuple[ModuleFiles, Explanation]]] = {}

    @abstractmethod
    def trace(self, change: jitted.Change) -> None:
        """Traces the step's pure function with the change made, unless that function cannot be reached."""

    @abstractmethod
    def subject_with(self, change: jitted.Change, xla: Mapping[str, object]) -> Any: ...

    def proposals(self, outcome: Outcome) -> Iterator[Edits]:
        try:
            proposals = Proposals(self._planner, outcome, self._kinds_left_out)
            if self._is_jitted_by_us and drafts.wants_drafts(self._task):
                yield from self._drafted(proposals, outcome)
                self._confirm_original(outcome)
            else:
                yield from itertools.chain.from_iterable(proposals.rounds())
            if fused_attention.KIND not in self._kinds_left_out:
                earlier = tuple(edit for edit in outcome.best.edits if edit.kind in _BEFORE_KERNELS)
                self.notes += fused_attention.notes_on(self._planner.applied(earlier).block, self._before)
        except Exception as error:  # the best program so far is still right, and is worth more than a traceback
            self._has_failed = True
            opening = "No further edit was made" if outcome.best.edits else "Nothing was changed"
            self.notes.append(f"{opening}, since {_cause_of(error)}.")

    def _drafted(self, proposals: Proposals, outcome: Outcome) -> Iterator[Edits]:
        """Searches among drafts, and compiles the winner for real. If that no longer fits, the search goes on."""
        confirmed: set[Edits] = {()}
        for _ in range(_MOST_CONFIRMATIONS):
            with ThreadPoolExecutor(drafts.side_by_side()) as pool:
                for plans in proposals.rounds(drafts.side_by_side()):
                    self._drafts = {edits: self._start_draft(edits, pool) for edits in plans}
                    yield from plans
            self._drafts, winner, fitted = {}, outcome.best, outcome.fits(outcome.best)
            if winner.edits in confirmed:
                return
            confirmed.add(winner.edits)
            yield winner.edits
            if outcome.best is winner:  # autotuning has failed, as it would in the first call
                outcome.compiled, outcome.best = outcome.compiled[:1], outcome.compiled[0]
                yield (*winner.edits, PlannedEdit("compiler_option", {}, {"trial": "no autotuning"}))
                return
            if outcome.best.edits == winner.edits and outcome.fits(outcome.best) == fitted:
                return

    def _confirm_original(self, outcome: Outcome) -> None:
        """This comes last, since it may fail for lack of memory. The original's draft then stands."""
        if drafts.NOTE in self.notes:
            with contextlib.suppress(HloscopeError):
                files, explanation = self.compile(())
                if explanation.has_timeline:
                    outcome.add(Candidate((), (), files, explanation))
                    self.notes.remove(drafts.NOTE)

    def _start_draft(self, edits: Edits, pool: ThreadPoolExecutor) -> Callable[[], tuple[ModuleFiles, Explanation]]:
        try:
            return pool.submit(self._task.explain, drafts.Draft.of(self._subject_with(edits))).result
        except HloscopeError:
            return lambda: self._task.explain(self._subject_with(edits))  # which raises where the search expects it

    def compile(self, edits: Edits) -> tuple[ModuleFiles, Explanation]:
        self._planner.applied(edits)  # a missing site is reported as such, and not as a failure to compile
        try:
            return self._drafts[edits]() if edits in self._drafts else self._task.explain(self._subject_with(edits))
        except HloscopeError as error:
            raise HloscopeError(_cause_of(error)) from error

    def _subject_with(self, edits: Edits) -> Any:
        return self.subject_with(changing(edits), self._options(edits))

    def describe(self, edits: Edits) -> list[Change]:
        planner = self._planner
        changes, earlier = [], edits[:0]
        for rewrite, batch in batches(edits):
            before, after = planner.applied(earlier).block, planner.applied(earlier + batch)
            change = rewrite.describe(batch, after.ops)
            saving_bytes = planner.forecast(before).peak_bytes - planner.forecast(after.block).peak_bytes
            changes.append(replace(change, edit_count=len(batch), predicted_bytes=saving_bytes))
            earlier += batch
        return changes

    def obstacles(self, best: Candidate) -> list[str]:
        if self._has_failed or "_planner" not in vars(self):  # a note says why the search did not end
            return []
        original, edited = (self._planner.applied(edits).block for edits in ((), best.edits))
        return list(why_buffers_remain(original, edited, best.explanation, self._devices))

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner(self._traced(), self._before, self._devices)

    def _traced(self) -> Block:
        def stop(block: Block) -> Block:
            raise _Traced(block)

        try:
            self.trace(lambda pure: rewriting(pure, stop))
        except _Traced as traced:
            block: Block = traced.args[0]
            return block
        raise PlanError(_OTHER_JIT)

    def _options(self, edits: Edits) -> Mapping[str, bool | int | str]:
        dump = self._before.dump
        if not self._is_jitted_by_us:
            return {}
        return options_for(edits, dump.backend, listed_in(os.path.dirname(dump.path), DISABLED_PASSES))


class InnerProblem(JaxProblem):
    """The problem of a step that Keras or TensorFlow compiles."""

    _is_jitted_by_us = False
    _kinds_left_out: tuple[str, ...] = ("compiler_option",)

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Every other method must be called inside this block."""
        return contextlib.nullcontext()


def options_for(edits: Edits, backend: str | None, disabled: Sequence[str]) -> Mapping[str, bool | int | str]:
    """A list of disabled passes replaces the one before it, so it repeats those that the original has `disabled`."""
    chosen = [option_of(edit, backend) for edit in edits if edit.kind == "compiler_option"]
    passes = [str(value) for name, value in chosen if name == DISABLED_PASSES]
    drops_barriers = backend == "cpu" and jax.__version_info__ < _KEEPS_BARRIERS_ON_CPU
    if drops_barriers and any(rewrite.needs_barriers for rewrite, _ in batches(edits)):
        passes.append("cse_barrier_expander")
    options = dict(chosen)
    if passes:
        options[DISABLED_PASSES] = ",".join(dict.fromkeys([*disabled, *passes]))
    return options


def changing(edits: Edits) -> jitted.Change:
    return lambda function: rewriting(function, functools.partial(with_edits, edits=edits)) if edits else function


def _cause_of(error: BaseException) -> str:
    """The user's function did compile, so the usual advice to check it would mislead."""
    while isinstance(error, HloscopeError) and error.__cause__:
        error = error.__cause__
    return str(error) if isinstance(error, HloscopeError) else first_line(error)
