"""The TensorFlow side of the search: which conditionals and loops to edit, and how a candidate is compiled."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import tensorflow as tf

from hloscope.analysis.explanation import Explanation
from hloscope.causes.edits import kinds_against
from hloscope.dumps.files import ModuleFiles
from hloscope.fixes.edited import Edited
from hloscope.fixes.ladders import Ladder, climb
from hloscope.fixes.plan import Edits
from hloscope.fixes.search import Candidate, Change, Outcome
from hloscope.fixes.task import Task
from hloscope.fixes.tensorflow.changes import change_for
from hloscope.fixes.tensorflow.edited import EditedFunction, options_of
from hloscope.fixes.tensorflow.edits import EDITS, Sites, why_not_recomputed
from hloscope.fixes.tensorflow.sites import ControlFlow, Level, Levels
from hloscope.fixes.tensorflow.tracing import rewritten
from hloscope.fixes.two_levels import by_level
from hloscope.frameworks.base import TENSORFLOW
from hloscope.model.errors import HloscopeError
from hloscope.runtime.tensorflow.function import TensorFlowSubject

if TYPE_CHECKING:
    from hloscope.fixes.jax.problem import InnerProblem

_NOT_COMPILED = "This tf.function does not have jit_compile=True, and keeps its options. The figures hold only with it."


class TensorFlowProblem:
    subject = TENSORFLOW

    def __init__(self, task: Task) -> None:
        self._task = task
        self.name: str = getattr(task.function, "__name__", type(task.function).__name__)
        self.notes: list[str] = [] if options_of(task.function)["jit_compile"] else [_NOT_COMPILED]

    def proposals(self, outcome: Outcome) -> Iterator[Edits]:
        return climb(self._ladders, outcome)

    def compile(self, edits: Edits) -> tuple[ModuleFiles, Explanation]:
        return self._task.explain(self._subject(self._sites.levels(edits)))

    def describe(self, edits: Edits) -> list[Change]:
        alike = groupby(edits, key=lambda edit: edit.kind)
        return [change_for(kind, list(map(self._sites.site_of, batch))) for kind, batch in alike]

    def edited(self, edits: Edits) -> Edited:
        traced, planned = by_level(edits)
        return EditedFunction(self._task.function, self._sites.levels(traced) if traced else {}, planned)

    def program_problem(self, edits: Edits, before: Explanation) -> InnerProblem:
        from hloscope.fixes.tensorflow.compiled import CompiledFormProblem

        task = self._task
        if not options_of(task.function)["jit_compile"]:
            raise HloscopeError("the function does not have jit_compile=True")
        args = task.args if task.args or task.kwargs else getattr(task.function, "input_signature", None) or ()
        function = rewritten(task.function, self._sites.levels(edits) if edits else {})
        return CompiledFormProblem(task, before, function, args, task.kwargs)

    def _ladders(self, base: Candidate) -> Iterator[Ladder]:
        """Reading once adds no work, so it comes first, and groups add the most, so they come last.

        Between them, the findings that predict the largest saving lead. Each ladder first edits the lines that a
        finding names, and then all sites of the kind, since the peak often only moves to the next one.
        """
        findings = [finding for finding in base.explanation.findings if kinds_against(finding.cause, TENSORFLOW)]
        findings.sort(key=lambda finding: -finding.saving_bytes)
        named = {source for finding in findings for source in finding.sources}
        indicated = [kind for finding in findings for kind in kinds_against(finding.cause, TENSORFLOW)]
        levels = self._sites.levels(base.edits)
        for kind in sorted(dict.fromkeys([*indicated, *EDITS]), key=lambda kind: EDITS[kind][1]):
            every = [site for site in self._sites.open_to(kind) if levels.get(site, Level.AS_IT_IS) < EDITS[kind][1]]
            rungs = [site for site in every if site.source in named], every
            yield dict.fromkeys(tuple(self._sites.edit(kind, site) for site in sites) for sites in rungs if sites)

    @functools.cached_property
    def _sites(self) -> Sites:
        """Traces the function as it is, and notes what cannot be recomputed."""
        traced: list[ControlFlow] = []
        self._subject({}, traced).trace()
        differentiated = [flow for flow in traced if flow.is_differentiated]
        self.notes += [why_not_recomputed(flow) for flow in differentiated if flow.side_effects]
        return Sites(traced)

    def _subject(self, levels: Levels, traced: list[ControlFlow] | None = None) -> TensorFlowSubject:
        task = self._task
        function = tf.function(rewritten(task.function, levels, traced), **options_of(task.function))
        return TensorFlowSubject(function, task.args, task.kwargs)
