"""What is known about one instruction's results: their size, live range and source line."""

from __future__ import annotations

from hloscope.analysis.explanation import Explanation
from hloscope.model.graph import Attributes
from hloscope.model.hlo import Instruction, Source


def instruction_figures(explanation: Explanation, instruction: Instruction) -> Attributes:
    """Returns an instruction's figures from the timeline, or else from its shape alone."""
    if not (explanation.has_timeline and explanation.dump.optimised):
        return _located(explanation.locator.source(instruction)) | {"bytes": instruction.shape.logical_bytes}
    timeline, attribution = explanation.timeline, explanation.attribution
    results = list(timeline.flow.results.get(instruction.name, {}).values())
    known = _located(attribution.source_of(instruction))
    known["bytes"] = sum(buffer.size_bytes for buffer in results)
    known["at_peak_bytes"] = sum(timeline.at_peak.get(buffer, 0) for buffer in results)
    if instruction.name in timeline.schedule.step_of:
        known["step"] = timeline.schedule.step_of[instruction.name]
    if results:
        known |= {"start": min(b.start for b in results), "end": max(b.end for b in results)}
        if "source" not in known:
            known |= _located(attribution.source(results[0]))
    return known


def _located(source: Source | None) -> dict[str, str | int | bool]:
    return {"source": str(source)} if source else {}
