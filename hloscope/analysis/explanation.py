"""Puts together everything that is known about one module. Renderers and `Analysis` only read it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from hloscope.analysis.clusters import split_step_note
from hloscope.analysis.ending import doubt_about_run
from hloscope.analysis.footprint import Footprint, account
from hloscope.analysis.notes import notes_on
from hloscope.analysis.opening.background import Study
from hloscope.attribution.arguments import Arguments, classify_arguments
from hloscope.attribution.layers import Layers
from hloscope.attribution.origins import Attribution
from hloscope.attribution.roles import Roles
from hloscope.causes.diagnose import Diagnosis, diagnose
from hloscope.causes.evidence import MIN_SHARE, Evidence
from hloscope.dumps.loops import PythonLoops
from hloscope.dumps.source_text import SourceText
from hloscope.eager.sides import eager_sides
from hloscope.eager.verdict import verdict
from hloscope.frameworks.base import Framework
from hloscope.frameworks.clusters import cluster_of
from hloscope.frameworks.identify import identify
from hloscope.frameworks.locator import Locator
from hloscope.frameworks.names import short_module_name
from hloscope.frameworks.pool import Pool
from hloscope.memory.flow import Buffer
from hloscope.memory.live_ranges import compute_live_ranges
from hloscope.memory.timeline import Timeline, build_timeline, padding_bytes
from hloscope.model.dump import Dump
from hloscope.model.eager import EagerSide
from hloscope.model.errors import HloscopeError
from hloscope.model.findings import Finding
from hloscope.model.record import Record


@dataclass(frozen=True)
class Explanation:
    dump: Dump
    record: Record
    framework: Framework
    locator: Locator
    """The locator is for the optimised module, or for the unoptimised one if there is no other."""
    _attribution: Attribution | None
    roles: Roles | None
    layers: Layers | None
    """Roles and layers are None without a timeline."""
    eager: EagerSide | None
    why_no_eager: str
    graph_mode_bytes: int | None
    diagnosis: Diagnosis
    split_step: str | None
    """If the module is only a part of the step, this sentence says what its figures cover."""
    notes: tuple[str, ...]

    @property
    def title(self) -> str:
        return cluster_of(self.dump.name) or short_module_name(self.dump.name)

    @property
    def has_timeline(self) -> bool:
        return self._attribution is not None

    @property
    def attribution(self) -> Attribution:
        """Like `timeline`, this raises `HloscopeError` with the reason if the dump has no timeline."""
        if self._attribution is None:
            raise HloscopeError(f"{self.dump.path}: has no timeline. {' '.join(self.dump.notes)}")
        return self._attribution

    @property
    def timeline(self) -> Timeline:
        return self.attribution.timeline

    def op_name(self, buffer: Buffer) -> str:
        """Returns the name of the op that makes the buffer, for people: its layers have their own names."""
        op_name = self.attribution.op_name(buffer)
        return self.layers.with_real_names(op_name) if self.layers else op_name

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Lists the findings as people read them, with the one that saves most first."""
        return self.diagnosis.findings

    @property
    def findings_by_size(self) -> list[Finding]:
        """Lists the findings as JSON and the API do, with the one that holds most first."""
        return sorted(self.findings, key=lambda finding: -finding.bytes)

    @property
    def allocated_bytes(self) -> int | None:
        return self.dump.assignment.allocated_bytes if self.dump.assignment else None

    @property
    def peak_bytes(self) -> int | None:
        return self.timeline.peak_bytes if self.has_timeline else None

    @property
    def peak_instruction(self) -> str | None:
        return self.timeline.schedule.names[self.timeline.peak_step] if self.has_timeline else None

    @property
    def remainder_bytes(self) -> int | None:
        """Returns what is allocated and belongs to no finding."""
        if not self.has_timeline:
            return None
        return self.timeline.allocated_bytes - sum(finding.bytes for finding in self.findings)

    @property
    def unknown_spaces(self) -> dict[int, int]:
        """Returns the bytes of each unknown colour. With any, the device may need more than `allocated_bytes`."""
        return self.dump.assignment.unknown_spaces() if self.dump.assignment else {}

    @property
    def unestimated_padding_bytes(self) -> int:
        """Returns the padding at the peak that the eager estimate leaves out, or 0 if there is little."""
        if self.eager is None or self.eager.kind != "estimated" or self.dump.backend != "tpu" or not self.has_timeline:
            return 0
        size_bytes = padding_bytes(self.timeline.at_peak)
        return size_bytes if size_bytes >= MIN_SHARE * self.timeline.peak_bytes else 0

    @property
    def verdict(self) -> str | None:
        if self.eager is None or self.allocated_bytes is None or self.unknown_spaces or self.split_step:
            return None
        # How much eager mode pads is unknown, so a verdict must hold whether it pads as much or not at all.
        sizes = (self.allocated_bytes, self.allocated_bytes - self.unestimated_padding_bytes)
        padded, unpadded = (verdict(size_bytes, self.eager.summary) for size_bytes in sizes)
        return None if unpadded == "not_inflated" and (padded != unpadded or self.doubt_about_run) else unpadded

    @property
    def doubt_about_run(self) -> str | None:
        """Says why the run gives no all-clear, if it does not. What is wrong with the module is still reported."""
        return doubt_about_run(self.dump, self.record)

    @property
    def is_inflated(self) -> bool:
        """Tells whether compiling is to blame, on some runs at least."""
        return self.verdict in ("inflated", "depends")

    @property
    def pool(self) -> Pool:
        return Pool(self.record.versions.get("jax"), self.record.pool_settings)

    @property
    def footprint(self) -> Footprint | None:
        if self.record.gpu is None or self.dump.assignment is None:
            return None
        at_peak = self.timeline.at_peak if self.has_timeline else {}
        workspace_bytes = sum(size for buffer, size in at_peak.items() if buffer.is_workspace)
        return account(self.record.gpu, self.dump.assignment, workspace_bytes, self.framework.name, self.pool)


def explain(
    dump: Dump,
    record: Record,
    *,
    notes: Sequence[str] = (),
    siblings: Sequence[str] = (),
    elsewhere: Study | None = None,
) -> Explanation:
    """Works out the timeline, roles, layers, eager side and findings of a module.

    `siblings` are the names of the modules that the same process compiled.
    """
    module = dump.optimised or dump.unoptimised
    framework = identify(module)
    locator = Locator(module, framework, unoptimised=dump.unoptimised)
    attribution, ranges = None, dump.live_ranges
    if dump.assignment and ranges is None and dump.optimised and dump.optimised.is_scheduled:
        ranges = compute_live_ranges(dump.optimised, dump.assignment)
    if dump.assignment and ranges:
        timeline = build_timeline(dump.assignment, ranges, dump.optimised, framework)
        attribution = Attribution(timeline, locator, record.argument_names)
    # The unoptimised module comes as late as it can, since another process may still be working on it.
    roles = layers = None
    if attribution:
        roles = Roles(attribution, _arguments(dump, record, framework, elsewhere))
        layers = Layers(attribution, roles)
        if elsewhere:
            # These are needed anyway and are cached, so they are best worked out before waiting for the estimate.
            _ = roles.at_peak, layers.at_peak
            for buffer in attribution.timeline.at_peak:
                attribution.source(buffer)
                attribution.op_name(buffer)
    find_eager = cache(lambda: eager_sides(dump, record, framework, elsewhere.estimate() if elsewhere else None))
    diagnosis = Diagnosis((), (), {})
    if attribution and roles and layers and dump.optimised:
        text = SourceText(os.path.dirname(dump.path), None, record.quotes)
        loops = PythonLoops(text, record.loops)
        facts = (attribution.timeline, attribution, roles, layers, dump.backend)
        diagnosis = diagnose(Evidence(*facts, find_eager, loops.around, text.quote))
        record = replace(record, loops=loops.answers)
    sides = find_eager()
    split_step = split_step_note(dump.name, siblings)
    every_note = [
        split_step,
        doubt_about_run(dump, record),
        *notes,
        *record.notes,
        *dump.notes,
        *notes_on(dump, record, framework, sides, diagnosis),
    ]
    return Explanation(
        dump=dump,
        record=record,
        framework=framework,
        locator=locator,
        _attribution=attribution,
        roles=roles,
        layers=layers,
        eager=sides.best,
        why_no_eager=sides.why_no_estimate,
        graph_mode_bytes=record.graph_mode_bytes if sides.measured else None,
        diagnosis=diagnosis,
        split_step=split_step,
        notes=tuple(filter(None, every_note)),
    )


def _arguments(dump: Dump, record: Record, framework: Framework, elsewhere: Study | None) -> Arguments:
    if elsewhere and (arguments := elsewhere.arguments()):
        return arguments
    module = dump.unoptimised or dump.optimised
    return classify_arguments(module, framework, record.argument_names) if module else Arguments()
