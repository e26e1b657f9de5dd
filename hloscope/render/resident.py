"""The words and the table for resident arrays, which the terminal and the report share."""

from __future__ import annotations

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.resident.problems import Problem, leading_problems, problems_of
from hloscope.model.resident import Residency, Resident
from hloscope.model.units import counted, format_bytes, format_change

COLUMNS = ("size>", "arrays>", "each step>", "held by", "made at")
LEAD = "The larger problem is outside the compiled step."


def later_problems(residency: Residency, explanation: Explanation | None) -> list[Problem]:
    """Lists the problems that do not lead the diagnosis."""
    leading = leading_problems(explanation) if explanation else []
    return [problem for problem in problems_of(residency, explanation) if problem not in leading]


def heading(residency: Residency) -> str:
    moment = "at the failure" if residency.has_failed else "at the end"
    if residency.before_step:
        moment = f"before step {residency.before_step:,} of {residency.step_count:,}"
    elif residency.step_count > 1:
        moment += f", after {counted(residency.step_count, 'step')}"
    return f"Arrays on {residency.device} {moment}: {format_bytes(residency.total_bytes)}, measured"


def table_rows(residency: Residency, top: int) -> list[tuple[str, ...]]:
    rows = residency.rows
    cells = list(map(_cells, rows[:top]))
    if rest := rows[top:]:
        size, count = format_bytes(sum(row.bytes for row in rest)), sum(row.count for row in rest)
        cells.append((size, f"{count:,}", "", counted(len(rest), "other holder"), ""))
    return cells


def _cells(row: Resident) -> tuple[str, ...]:
    growth = "?" if row.growth_bytes is None else format_change(row.growth_bytes)
    holder = f"{row.name} in {row.function}()" if row.function else row.name
    return format_bytes(row.bytes), f"{row.count:,}", growth, holder, row.source.short if row.source else ""
