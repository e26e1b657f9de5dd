"""The JSON forms. Keys may be added, but never renamed or removed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.sharding import sharding_of
from hloscope.model.hlo import Source

if TYPE_CHECKING:
    from hloscope.analysis.diff import Difference, ModulePair
    from hloscope.analysis.fit import FitAnswer
    from hloscope.analysis.scanning.survey import Recompiled, Row

SCHEMA = 1
Json = dict[str, Any]


def plain(item: Any) -> Any:
    """Turns dataclasses and source lines into dictionaries, and tuples into lists, at any depth."""
    if isinstance(item, Source):
        return item._asdict()
    if isinstance(item, (list, tuple)):
        return list(map(plain, item))
    if is_dataclass(item):
        return {field.name: plain(getattr(item, field.name)) for field in fields(item)}
    return item


def fit_json(answer: FitAnswer) -> Json:
    return {"schema": SCHEMA, **plain(answer)}


def diff_json(difference: Difference, modules: Sequence[ModulePair]) -> Json:
    before, after = (
        {"path": e.dump.path, "module": e.dump.name, "target": e.record.target, "allocated_bytes": e.allocated_bytes}
        for e in (difference.before, difference.after)
    )
    return {
        "schema": SCHEMA,
        "before": before,
        "after": after,
        "allocated_delta_bytes": difference.allocated_delta_bytes,
        "changes": plain(difference.changes),
        "buffers_came": plain(difference.came),
        "buffers_went": plain(difference.went),
        "modules": plain(modules),
    }


def scan_json(rows: Sequence[Row], repeats: Sequence[Recompiled], was_interrupted: bool) -> Json:
    modules = [row._asdict() for row in rows]
    return {"schema": SCHEMA, "modules": modules, "recompiled": plain(repeats), "interrupted": was_interrupted}


def other_spaces_json(explanation: Explanation) -> list[dict[str, int]]:
    assignment = explanation.dump.assignment
    return [{"color": c, "bytes": b} for c, b in assignment.other_spaces().items()] if assignment else []


def roles_json(explanation: Explanation) -> dict[str, int] | None:
    return {role.value: size for role, size in explanation.roles.at_peak.items()} if explanation.roles else None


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
        "eager": plain(explanation.eager.summary) if explanation.eager else None,
        "graph_mode_bytes": explanation.graph_mode_bytes,
        "footprint": plain(explanation.footprint),
        "resident": plain(explanation.record.resident.rows) if explanation.record.resident else None,
        "versions": dict(explanation.record.versions),
        "allocated_by_kind": assignment.bytes_by_kind() if assignment else None,
        "other_spaces": other_spaces_json(explanation),
        "roles": roles_json(explanation),
        "layers": plain(explanation.layers.tree(explanation.title)) if explanation.layers else None,
        "sharding": plain(sharding_of(explanation)),
        "findings": plain(explanation.findings_by_size),
        "remainder_bytes": explanation.remainder_bytes,
        # These are thousands, and flat, so they are spared the time that `plain` takes.
        "live_at_peak": [vars(buffer) | {"source": plain(buffer.source)} for buffer in peak.live_at_peak(explanation)],
        "notes": list(explanation.notes),
    }
