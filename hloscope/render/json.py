"""The JSON forms. Keys may be added, but never renamed or removed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.sharding import sharding_of
from hloscope.model.eager import Eager
from hloscope.model.findings import Finding, LiveBuffer
from hloscope.model.hlo import Source
from hloscope.model.roles import Layer

if TYPE_CHECKING:
    from hloscope.analysis.diff import Change, Difference, ModulePair
    from hloscope.analysis.fit import FitAnswer
    from hloscope.analysis.levers import Lever
    from hloscope.analysis.oom import Failure, LogWarning
    from hloscope.analysis.scanning.survey import Recompiled, Row
    from hloscope.causes.from_log import LogFinding
    from hloscope.model.log import LogBuffer

SCHEMA = 1
Json = dict[str, Any]


def source_json(source: Source | None) -> Json | None:
    return {"file": source.file, "line": source.line} if source else None


def finding_json(finding: Finding) -> Json:
    return vars(finding) | {
        "instructions": list(finding.instructions),
        "sources": [source_json(source) for source in finding.sources],
        "op_names": list(finding.op_names),
    }


def buffer_json(buffer: LiveBuffer | LogBuffer) -> Json:
    return {**vars(buffer), "source": source_json(buffer.source)}


def eager_json(eager: Eager) -> Json:
    return vars(eager) | {"steps": [vars(step) | {"branches": list(step.branches)} for step in eager.steps]}


def _with_sources(item: Lever | Change | LogFinding) -> Json:
    return vars(item) | {"sources": [source_json(source) for source in item.sources]}


def fit_json(answer: FitAnswer) -> Json:
    levers = {"levers": list(map(_with_sources, answer.levers)), "plan": list(map(_with_sources, answer.plan))}
    return {"schema": SCHEMA} | vars(answer) | levers | {"notes": list(answer.notes)}


def diff_json(difference: Difference, modules: Sequence[ModulePair]) -> Json:
    sides = {"before": difference.before, "after": difference.after}
    return {
        "schema": SCHEMA,
        **{
            k: {
                "path": e.dump.path,
                "module": e.dump.name,
                "target": e.record.target,
                "allocated_bytes": e.allocated_bytes,
            }
            for k, e in sides.items()
        },
        "allocated_delta_bytes": difference.allocated_delta_bytes,
        "changes": list(map(_with_sources, difference.changes)),
        "buffers_came": list(map(buffer_json, difference.came)),
        "buffers_went": list(map(buffer_json, difference.went)),
        "modules": list(map(asdict, modules)),
    }


def log_json(failures: Sequence[Failure], warnings: Sequence[LogWarning], notes: Sequence[str]) -> Json:
    described = [
        vars(failure)
        | {
            "buffers": list(map(buffer_json, failure.buffers)),
            "findings": list(map(_with_sources, failure.findings)),
            "source": source_json(failure.source),
        }
        for failure in failures
    ]
    return {"schema": SCHEMA, "failures": described, "warnings": list(map(asdict, warnings)), "notes": list(notes)}


def scan_json(rows: Sequence[Row], repeats: Sequence[Recompiled], was_interrupted: bool) -> Json:
    modules = [row._asdict() for row in rows]
    return {
        "schema": SCHEMA,
        "modules": modules,
        "recompiled": list(map(asdict, repeats)),
        "interrupted": was_interrupted,
    }


def other_spaces_json(explanation: Explanation) -> list[dict[str, int]]:
    assignment = explanation.dump.assignment
    return [{"color": c, "bytes": b} for c, b in assignment.other_spaces().items()] if assignment else []


def roles_json(explanation: Explanation) -> dict[str, int] | None:
    return {role.value: size for role, size in explanation.roles.at_peak.items()} if explanation.roles else None


def layers_json(explanation: Explanation) -> Json | None:
    return _layer_json(explanation.layers.tree(explanation.title)) if explanation.layers else None


def _layer_json(layer: Layer) -> Json:
    return {"name": layer.name, "bytes": layer.bytes, "children": list(map(_layer_json, layer.children))}


def sharding_json(explanation: Explanation) -> Json | None:
    sharding = sharding_of(explanation)
    return vars(sharding) | {"arguments": list(map(asdict, sharding.arguments))} if sharding else None


def explanation_json(explanation: Explanation) -> Json:
    dump = explanation.dump
    assignment = dump.assignment
    return {
        "schema": SCHEMA,
        "module": dump.name,
        "path": dump.path,
        "backend": dump.backend,
        "framework": explanation.framework.name,
        "target": explanation.record.target,
        "allocated_bytes": explanation.allocated_bytes,
        "peak_bytes": explanation.peak_bytes,
        "peak_instruction": explanation.peak_instruction,
        "verdict": explanation.verdict,
        "eager": eager_json(explanation.eager.summary) if explanation.eager else None,
        "graph_mode_bytes": explanation.graph_mode_bytes,
        "footprint": asdict(explanation.footprint) if explanation.footprint else None,
        "versions": dict(explanation.record.versions),
        "allocated_by_kind": assignment.bytes_by_kind() if assignment else None,
        "other_spaces": other_spaces_json(explanation),
        "roles": roles_json(explanation),
        "layers": layers_json(explanation),
        "sharding": sharding_json(explanation),
        "findings": [finding_json(finding) for finding in explanation.findings_by_size],
        "remainder_bytes": explanation.remainder_bytes,
        "live_at_peak": [buffer_json(buffer) for buffer in peak.live_at_peak(explanation)],
        "notes": list(explanation.notes),
    }
