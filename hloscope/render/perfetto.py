"""The timeline in Chrome's trace format, for Perfetto. One step is drawn as one microsecond; it is not run time."""

from __future__ import annotations

from typing import Any

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.peak import bands, describe
from hloscope.render import words
from hloscope.render.sentences import basis

_COMPILED, _EAGER = 1, 2  # process ids


def chrome_trace(explanation: Explanation) -> dict[str, Any]:
    timeline, by_cause = explanation.timeline, bands(explanation)
    events = [_named(_COMPILED, f"{explanation.title}: compiled, {basis(explanation)}")]

    def add(phase: str, name: str, step: int, **fields: Any) -> None:
        events.append({"ph": phase, "name": name, "ts": step, "pid": _COMPILED, "tid": 1, **fields})

    for step, live_bytes in enumerate(timeline.live_bytes):
        add("C", "live bytes", step, args={"total": live_bytes})
        add("C", "by cause or kind", step, args={name: layer[step] for name, layer in by_cause.items()})
    for regions in timeline.schedule.regions.values():
        for region in regions:
            add("X", f"{region.owner.name} {region.label}", region.first, dur=region.last + 1 - region.first)
    for step, instruction in enumerate(timeline.schedule.steps):
        if instruction:
            details = {"op": instruction.op_name, "source": str(explanation.attribution.source_of(instruction) or "")}
            add("X", instruction.name, step, dur=1, args=details)
    for number, buffer in enumerate(timeline.sizeable):
        described = describe(explanation, buffer, buffer.size_bytes)
        name, marks = described.cause or "temporary", {"cat": "buffer", "id": number}
        details = {"name": described.name, "shape": described.shape, "source": str(described.source or "")}
        add("b", name, buffer.start, args={**details, "bytes": buffer.size_bytes}, **marks)
        add("e", name, buffer.end + 1, **marks)
    if eager := explanation.eager:
        events.append(_named(_EAGER, f"eager mode, cheapest run ({eager.kind})"))
        for step, (op, live_bytes) in enumerate(zip(eager.cheapest.ops, eager.cheapest.live_bytes, strict=True)):
            add("C", "live bytes", step, pid=_EAGER, args={"total": live_bytes})
            add("X", words.op_path(op.op_name) or "op", step, pid=_EAGER, dur=1, args={"source": str(op.source or "")})
    return {"traceEvents": events}


def _named(process: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": "process_name", "ts": 0, "pid": process, "tid": 1, "args": {"name": name}}
