"""The answer at the top of the HTML report. It is plain HTML, so it also shows where scripts do not run."""

from __future__ import annotations

from hloscope.analysis import outlook
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.sharding import sharding_of
from hloscope.analysis.shrinkable import pointer_to_shrink
from hloscope.causes.catalog import CAUSES
from hloscope.causes.manual import entry
from hloscope.dumps.source_text import SourceText
from hloscope.model.findings import Finding
from hloscope.model.roles import Role
from hloscope.model.units import format_bytes, format_range
from hloscope.render import sentences, verdicts, words
from hloscope.render.palette import EAGER_COLOR, KIND_COLORS, ROLE_COLORS, finding_color
from hloscope.render.report.resident import resident_data
from hloscope.render.report.tables import Json
from hloscope.render.terminal import sharding as terminal_sharding
from hloscope.render.words import printable

_LARGEST_SHOWN = 20  # without a timeline this list is all there is, so it gets a screenful
_LEAST_SHARE_SHOWN = 0.005  # a smaller role would read as 0%
_ROLE_MEANINGS = {
    Role.WEIGHTS: "the model's parameters",
    Role.OPTIMIZER_STATE: "read only by the update",
    Role.GRADIENTS: "of the weights",
    Role.ACTIVATIONS: "kept for the backward pass",
    Role.INPUTS: "arguments such as the batch",
    Role.OUTPUTS: "what the program returns",
    Role.SCRATCH: "short-lived values, workspace",
    Role.COMMUNICATION: "received from other devices",
    Role.CONSTANTS: "baked into the program",
}


def top_bytes(explanation: Explanation) -> int:
    """Returns the scale that compiled and eager figures share."""
    eager = explanation.eager
    return max(explanation.allocated_bytes or 0, eager.summary.worst_peak_bytes if eager else 0, 1)


def answer_data(explanation: Explanation, source_text: SourceText | None) -> Json:
    return {
        "module": sentences.module_line(explanation),
        "target": explanation.record.target,
        "headline": verdicts.headline(explanation),
        "caveat": verdicts.eager_line(explanation),
        "roles": _roles(explanation),
        "bars": _bars(explanation),
        "has_eager": explanation.eager is not None,
        "top_bytes": top_bytes(explanation),
        "composition": _composition(explanation),
        "cards": [card_data(finding, source_text, at) for at, finding in enumerate(explanation.findings)],
        "conclusion": verdicts.conclusion(explanation),
        "conclusion_leads": not outlook.has_a_good_remedy(explanation),
        "to_shrink": pointer_to_shrink(explanation),
        "sharding": _sharding(explanation),
        "resident": resident_data(explanation, source_text),
        "notes": _notes(explanation),
        "largest": words.largest_without_timeline(explanation, _LARGEST_SHOWN),
        "has_plan": explanation.dump.assignment is not None,
    }


def card_data(finding: Finding, source_text: SourceText | None, position: int) -> Json:
    # The places start with the source lines, and may end with op or layer names.
    lines = [printable(str(source)) for source in finding.sources[: words.SOURCES_SHOWN]]
    places = words.places(finding, source_text)
    return {
        "cause": finding.cause,
        "title": CAUSES[finding.cause].title,
        "color": finding_color(position),
        "figures": sentences.figures(finding),
        "lines": [(line, *place) for line, place in zip(lines, places, strict=False)],
        "scopes": [where for where, _ in places[len(lines) :]],
        "summary": finding.summary,
        "remedy": finding.remedy,
        "manual": entry(CAUSES[finding.cause]),
    }


def _roles(explanation: Explanation) -> list[Json]:
    """Returns a row for each role, largest first. The rows add up to the allocated bytes."""
    whole_bytes = explanation.allocated_bytes
    if explanation.roles is None or not whole_bytes:
        return []
    at_peak = explanation.roles.at_peak
    rows = [(size, words.ROLE_TITLES[r], _ROLE_MEANINGS[r], ROLE_COLORS[r]) for r, size in at_peak.items()]
    rows.append((whole_bytes - sum(at_peak.values()), "gaps in the heap", "allocated, but empty at the peak", ""))
    shown = sorted((row for row in rows if row[0] >= _LEAST_SHARE_SHOWN * whole_bytes), key=lambda row: -row[0])
    if rest_bytes := whole_bytes - sum(row[0] for row in shown):
        shown.append((rest_bytes, "the rest", "", ""))
    return [
        {"title": title, "meaning": meaning, "color": color, "figure": format_bytes(size), "share": size / whole_bytes}
        for size, title, meaning, color in shown
    ]


def _sharding(explanation: Explanation) -> Json | None:
    sharding = sharding_of(explanation)
    if sharding is None:
        return None
    return {
        "heading": terminal_sharding.heading(sharding),
        "rows": terminal_sharding.argument_rows(sharding, explanation.timeline.peak_bytes),
        "totals": terminal_sharding.totals(sharding),
    }


def _notes(explanation: Explanation) -> list[str]:
    footprint = explanation.footprint
    notes = [*(f"Eager, {line}" for line in sentences.measured_steps(explanation)), *explanation.notes]
    if footprint:
        parts = "; ".join(f"{format_bytes(size)} {label}" for size, label in sentences.footprint_rows(footprint))
        shown = format_bytes(footprint.driver_bytes)
        notes.append(f"nvidia-smi showed {shown}: {parts}. {sentences.footprint_advice(footprint)}")
    return notes


def _composition(explanation: Explanation) -> list[str]:
    if explanation.dump.assignment is None:
        return []
    parts = (f"{sentences.basis(explanation)}: {sentences.split(explanation)}", sentences.not_counted(explanation))
    return list(filter(None, parts))


def _bars(explanation: Explanation) -> list[Json]:
    """Returns each bar's label, its figure, where that comes from, and the bytes and colour of its parts."""
    bars = []
    if size := explanation.allocated_bytes:
        bars.append(("compiled", format_bytes(size), sentences.basis(explanation), [(size, KIND_COLORS["output"])]))
    if explanation.eager:
        low, high = explanation.eager.summary.peak_bytes, explanation.eager.summary.worst_peak_bytes
        parts = [(low, EAGER_COLOR), (high - low, f"{EAGER_COLOR}55")]
        bars.append(("eager", format_range(low, high), sentences.eager_basis(explanation), parts))
    if size := explanation.graph_mode_bytes:
        bars.append(("graph", format_bytes(size), "measured, without XLA", [(size, EAGER_COLOR)]))
    return [dict(zip(("label", "figure", "basis", "parts"), bar, strict=True)) for bar in bars]
