"""What is wrong with the arrays outside the step, and whether that matters more than the step's own findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.resident.copies import second_copies
from hloscope.causes.evidence import MIN_BYTES, MIN_SHARE
from hloscope.model.hlo import Source
from hloscope.model.resident import Residency, Resident
from hloscope.model.units import counted, format_bytes

_STEPS_AHEAD = 100  # a leak is reported if it will be large this soon
_LEADING_SHARE = 0.1
_TO_HOST = {"jax": "`jax.device_get(value)`", "tensorflow": "`value.numpy()`"}
_KEPT = {
    "output": (
        "The notebook keeps a cell's result",
        "Run `%reset -f out`, and end a cell with a semicolon if its last value is large.",
    ),
    "traceback": (
        "The last error's traceback keeps arrays alive",
        "Run `import sys, traceback; traceback.clear_frames(sys.last_traceback)` before you try again.",
    ),
}


@dataclass(frozen=True)
class Problem:
    kind: str
    """This is "leak", "second_copy", "output" or "traceback"."""
    title: str
    bytes: int
    source: Source | None
    summary: str
    remedy: str


def problems_of(residency: Residency, explanation: Explanation | None) -> list[Problem]:
    """Lists the problems, largest first. Without a module there are no weights to find a copy of."""
    least_bytes = max(MIN_BYTES, MIN_SHARE * _whole_bytes(residency))
    to_host = _TO_HOST.get(explanation and explanation.framework.name or "", " or ".join(_TO_HOST.values()))
    leaks = [r for r in residency.rows if r.growth_bytes and r.bytes + _STEPS_AHEAD * r.growth_bytes >= least_bytes]
    others = [*_kept(residency, leaks), *(_copies(residency, explanation, to_host) if explanation else ())]
    problems = [_leak(row, residency, to_host) for row in leaks] + [
        each for each in others if each.bytes >= least_bytes
    ]
    return sorted(problems, key=lambda problem: -problem.bytes)


def leading_problems(explanation: Explanation) -> list[Problem]:
    """Lists those that hold more than the step's best remedy saves. A step that could never fit goes first anyway."""
    residency, limit_bytes = explanation.record.resident, explanation.record.pool_limit_bytes
    if residency is None or (limit_bytes and (explanation.allocated_bytes or 0) > limit_bytes):
        return []
    savings = [finding.saving_bytes or 0 for finding in explanation.findings]
    least_bytes = max(MIN_BYTES, _LEADING_SHARE * _whole_bytes(residency), *savings)
    return [problem for problem in problems_of(residency, explanation) if problem.bytes >= least_bytes]


def _whole_bytes(residency: Residency) -> int:
    return residency.total_bytes + max((program.added_bytes for program in residency.programs), default=0)


def _leak(row: Resident, residency: Residency, to_host: str) -> Problem:
    holder = (
        "Something that no variable reaches, such as a library's cache," if row.kind == "unheld" else f"`{row.name}`"
    )
    summary = (
        f"{holder} holds {format_bytes(row.bytes)} in {counted(row.count, 'array')}, and grows by "
        f"{format_bytes(row.growth_bytes or 0)} with each step."
    )
    later_steps = residency.step_count - residency.before_step if residency.before_step else 0
    last_bytes = row.bytes + later_steps * (row.growth_bytes or 0)
    if later_steps:
        summary += f" By the last step that makes {format_bytes(last_bytes)} (estimated)."
    remedy = (
        f"Move each result to the host with {to_host} before you keep it. Or keep less: a running sum, or the last "
        "few in a `collections.deque(maxlen=N)`."
    )
    if row.kind in _KEPT:
        remedy += f" {_KEPT[row.kind][1]}"
    return Problem("leak", "Arrays pile up from step to step", last_bytes, row.source, summary, remedy)


def _kept(residency: Residency, leaks: list[Resident]) -> Iterator[Problem]:
    for kind, (title, remedy) in _KEPT.items():
        if rows := [row for row in residency.rows if row.kind == kind and row not in leaks]:
            size_bytes = sum(row.bytes for row in rows)
            summary = f"{format_bytes(size_bytes)} that no variable names any more, most of it in `{rows[0].name}`."
            yield Problem(kind, title, size_bytes, rows[0].source, summary, remedy)


def _copies(residency: Residency, explanation: Explanation, to_host: str) -> Iterator[Problem]:
    for parts in second_copies(residency, explanation):
        name = parts[0].row.name if len(parts) == 1 else parts[0].variable
        size_bytes = sum(part.row.bytes for part in parts)
        summary = f"`{name}` holds {format_bytes(size_bytes)} in the weights' shapes, and the step does not read it."
        remedy = f"Drop `{name}` once it has been used, or keep it on the host with {to_host}."
        yield Problem("second_copy", "A second copy of the weights", size_bytes, parts[0].row.source, summary, remedy)
