"""The Keras side of the search: which edits a step's findings propose, and how a candidate is compiled."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import keras

from hloscope.analysis.explanation import Explanation
from hloscope.causes.edits import kinds_against
from hloscope.dumps.files import ModuleFiles
from hloscope.fixes.keras import wording
from hloscope.fixes.keras.edited import EditedModel
from hloscope.fixes.keras.edits import READ_ONCE, RECOMPUTE, RECOMPUTE_STEPS, Sites
from hloscope.fixes.keras.hooks import NotRecomputed, do_cross, hooked
from hloscope.fixes.keras.planning import Row, Unit
from hloscope.fixes.keras.survey import calls_with_loops, held_bytes, survey
from hloscope.fixes.ladders import Ladder, climb
from hloscope.fixes.plan import Edits, PlanError, PlannedEdit
from hloscope.fixes.search import Candidate, Change, Outcome
from hloscope.fixes.task import Task
from hloscope.fixes.two_levels import by_level
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.libraries import KERAS
from hloscope.runtime.keras_step import NOT_COMPILED, keras_subject

if TYPE_CHECKING:
    from hloscope.fixes.jax.problem import InnerProblem

_RUNGS: tuple[dict[str, float], ...] = ({"ambition": 0.6}, {}, {"weight": 2})
"""The early layers are tried alone, then all that the estimate favours, then smaller units in case it is wrong."""


class KerasProblem:
    subject = KERAS

    def __init__(self, task: Task, before: Explanation) -> None:
        self._task, self._before = task, before
        self._step = keras_subject(task.function, task.args, task.kwargs)
        self._chosen: dict[Edits, tuple[Row, list[Unit]]] = {}
        """Maps each proposed set of outermost `recompute` edits to the row and the units that it was made from."""
        self.name = type(task.function).__name__
        self.notes: list[str] = [] if task.function.jit_compile else [NOT_COMPILED]

    def proposals(self, outcome: Outcome) -> Iterator[Edits]:
        return climb(self._ladders, outcome)

    def compile(self, edits: Edits) -> tuple[ModuleFiles, Explanation]:
        refusals: list[NotRecomputed] = []
        with hooked(self._sites.hooks(edits), refusals.append):
            compiled = self._task.explain(self._step)
        if refusals:
            raise PlanError(f"an edit of the plan cannot be made. {refusals[0]}")
        return compiled

    def describe(self, edits: Edits) -> list[Change]:
        return list(wording.changes(edits, self._sites, self._before.findings))

    def edited(self, edits: Edits) -> EditedModel:
        traced, planned = by_level(edits)
        return EditedModel(self._task.function, self._sites.hooks(traced) if traced else [], planned)

    def program_problem(self, edits: Edits, before: Explanation) -> InnerProblem:
        from hloscope.fixes.keras.planned import planner_for

        hooks = self._sites.hooks(edits) if edits else []
        return planner_for(self._task, before, self._step, functools.partial(hooked, hooks, warnings.warn))

    @functools.cached_property
    def _sites(self) -> Sites:
        """Traces the step as it is, and notes what cannot be recomputed."""
        root = survey(self._step, self._task.target, self._before)
        self.notes += wording.objections(root)
        return Sites(self._task.function, root)

    def _ladders(self, base: Candidate) -> Iterator[Ladder]:
        """Loops are edited first, if a finding points to them. Layers are tried whatever the findings are."""
        sites, explanation = self._sites, base.explanation
        wanted = {kind for finding in explanation.findings for kind in kinds_against(finding.cause, KERAS)}
        wanted -= {edit.kind for edit in base.edits}
        if READ_ONCE in wanted and self._step.framework == TENSORFLOW:
            looping = calls_with_loops(sites.root, explanation)
            yield self._rung(base, [sites.edit(READ_ONCE, call) for call in looping])
        if RECOMPUTE_STEPS in wanted:
            yield self._rung(base, self._time_steps(explanation))
        recomputed = tuple(edit for edit in base.edits if edit.kind == RECOMPUTE)
        if not recomputed:
            yield self._layers(base)
        elif recomputed in self._chosen:
            # What a unit needs in the backward pass falls in the same way, for a third pass over its layers.
            row, units = self._chosen[recomputed]
            inner = [each for unit in units for each in row.plan((unit.start, unit.stop))]
            yield self._rung(base, [sites.edit(RECOMPUTE, unit.call, unit.run) for unit in inner])

    def _time_steps(self, explanation: Explanation) -> Iterator[PlannedEdit]:
        looping = calls_with_loops(self._sites.root, explanation)
        for call in self._sites.root.walk():
            if isinstance(call.layer, keras.layers.RNN) and (call.parts or call in looping):
                yield self._sites.edit(RECOMPUTE_STEPS, call, force_cell=not call.parts)

    def _layers(self, base: Candidate) -> Iterator[Edits]:
        sites = self._sites
        row, tried = Row(sites.root, held_bytes(sites.root, base.explanation)), set()
        for options in _RUNGS:
            units = row.plan(row.span, **options)
            for rung in self._rung(base, [sites.edit(RECOMPUTE, unit.call, unit.run) for unit in units]):
                if rung not in tried:
                    tried.add(rung)
                    self._chosen[rung] = row, units
                    yield rung

    def _rung(self, base: Candidate, proposed: Iterable[PlannedEdit]) -> list[Edits]:
        """Makes a rung of the proposed edits that can be added to the base. The list is empty if none can."""
        sites, kept = self._sites, list(base.edits)
        for edit in proposed:
            layer, run = sites.site_of(edit)
            # A model that is called twice has one set of runs, so the second call's may cross the first's.
            others = (other for owner, other in map(sites.site_of, kept) if owner is layer and other)
            if not (edit in kept or sites.objection(edit) or (run and any(do_cross(run, each) for each in others))):
                kept.append(edit)
        rung = kept[len(base.edits) :]
        if rung and self._step.framework == JAX:
            # On JAX, a side effect shows only when the region around it is traced.
            refusals: list[NotRecomputed] = []
            # If tracing fails, so does compiling the rung, and the search reports that.
            with hooked(sites.hooks(kept), refusals.append), self._step.step() as step, contextlib.suppress(Exception):
                step.lower_for(self._task.target)
            self.notes += map(str, refusals)
            refused = {refusal.hook for refusal in refusals}
            rung = [edit for edit in rung if refused.isdisjoint(sites.hooks([edit]))]
        return [tuple(rung)] if rung else []
