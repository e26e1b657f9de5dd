"""The TensorFlow side of the search: which conditionals and loops to edit, and how a candidate is compiled."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from hloscope.analysis.explanation import Explanation
from hloscope.dumps.files import ModuleFiles
from hloscope.fixes.search import Ladder, Step
from hloscope.fixes.task import Task
from hloscope.fixes.tensorflow.changes import change_for
from hloscope.fixes.tensorflow.edited import EditedFunction, options_of
from hloscope.fixes.tensorflow.effects import is_random
from hloscope.fixes.tensorflow.regions import Kind, Level, Levels, Region, Site
from hloscope.fixes.tensorflow.tracing import rewritten
from hloscope.model.findings import Finding
from hloscope.runtime.tensorflow.function import TensorFlowSubject

_KIND_OF_CAUSE = {"cond_residuals": Kind.CONDITIONAL, "loop_residuals": Kind.LOOP, "stacked_weights": Kind.LOOP}
_NOT_COMPILED = "This tf.function does not have jit_compile=True, and keeps its options. The figures hold only with it."
_NOTHING_TO_EDIT = (
    "In a TensorFlow function, shrink edits the conditionals and loops that a gradient is taken through, and this one "
    "has none. The findings' remedies can be applied by hand."
)


class TensorFlowProblem:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.unedited: Levels = {}
        self.notes: list[str] = [] if options_of(task.function)["jit_compile"] else [_NOT_COMPILED]

    def edited(self, state: Levels) -> EditedFunction:
        return EditedFunction(self._task.function, state)

    def compile(self, state: Levels) -> tuple[ModuleFiles, Explanation]:
        return self._task.explain(self._subject(state))

    def ladders(self, state: Levels, explanation: Explanation) -> Iterator[Ladder[Levels]]:
        findings = [finding for finding in explanation.findings if finding.cause in _KIND_OF_CAUSE]
        named = {source for finding in findings for source in finding.sources}
        for kind, level in _edits_in_order(findings):
            sites = [site for site in self._sites(kind, level) if state.get(site, Level.AS_IT_IS) < level]
            yield _ladder(state, level, [site for site in sites if site.source in named], sites)

    def _sites(self, kind: Kind, level: Level) -> list[Site]:
        regions = [region for region in self._differentiated if region.site.kind is kind and region.takes(level)]
        sites = dict.fromkeys(region.site for region in regions)
        if level is Level.IN_GROUPS:  # which changes every loop of its line
            unfit = {region.site for region in self._regions if not region.takes(level)}
            return [site for site in sites if site not in unfit]
        return list(sites)

    @functools.cached_property
    def _regions(self) -> list[Region]:
        regions: list[Region] = []
        self._subject(self.unedited, regions).trace()
        return regions

    @functools.cached_property
    def _differentiated(self) -> list[Region]:
        regions = [region for region in self._regions if region.is_differentiated]
        self.notes += [_why_not(region) for region in regions if region.side_effects] if regions else [_NOTHING_TO_EDIT]
        return regions

    def _subject(self, state: Levels, regions: list[Region] | None = None) -> TensorFlowSubject:
        task = self._task
        function: Any = tf.function(rewritten(task.function, state, regions), **options_of(task.function))
        return TensorFlowSubject(function, task.args, task.kwargs)


def _edits_in_order(findings: Sequence[Finding]) -> list[tuple[Kind, Level]]:
    """Reading once adds no work, and groups add the most. Between them, the predicted savings give the order."""
    by_saving = sorted(findings, key=lambda finding: -finding.saving_bytes)
    kinds = dict.fromkeys([*(_KIND_OF_CAUSE[finding.cause] for finding in by_saving), *Kind])
    recomputed = [(kind, Level.RECOMPUTED) for kind in kinds]
    return [(Kind.LOOP, Level.READ_OUTSIDE), *recomputed, (Kind.LOOP, Level.IN_GROUPS)]


def _ladder(state: Levels, level: Level, named: Sequence[Site], every: Sequence[Site]) -> Iterator[Step[Levels]]:
    """First the lines that a finding names, and then all of their kind: the peak often only moves to the next one."""
    for sites in dict.fromkeys([tuple(named), tuple(every)]):
        if sites:
            yield Step(change_for(sites, level), {**state, **dict.fromkeys(sites, level)})


def _why_not(region: Region) -> str:
    start, effects = f"The {region.site} is not recomputed", ", ".join(region.side_effects)
    if any(map(is_random, region.side_effects)):
        return (
            f"{start}: it draws random numbers ({effects}), and would draw others in the backward pass. Draw a seed "
            "outside it, and use a stateless op inside, such as tf.nn.experimental.stateless_dropout."
        )
    if any("Variable" in effect or effect.startswith(("Resource", "Rng")) for effect in region.side_effects):
        return (
            f"{start}: it writes a variable ({effects}), and would write it twice. Keras's Dropout does that to its "
            "seed, and BatchNormalization to its statistics. Move the write out of it."
        )
    return f"{start}: it has a side effect ({effects}), which would happen twice. Move that out of it."
