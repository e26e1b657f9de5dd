"""The report's part on resident arrays: the problems, the table, and the chart of the process's memory by step."""

from __future__ import annotations

from collections.abc import Sequence

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.resident.problems import Problem, leading_problems
from hloscope.dumps.source_text import SourceText
from hloscope.model.resident import Residency
from hloscope.model.units import format_bytes
from hloscope.render import resident
from hloscope.render.palette import FINDING_COLORS, KIND_COLORS, ROLE_COLORS
from hloscope.render.report.tables import Json

_ROWS_SHOWN, _BANDS, _PROGRAMS = 12, 4, 3
_LEAST_SHARE_DRAWN = 0.02
_PROGRAM_DASHES = ("", "6 3", "2 3")
_STEADY_COLORS = tuple(ROLE_COLORS.values())[:_BANDS]
_HEADROOM = 1.04


def resident_data(explanation: Explanation, source_text: SourceText | None) -> Json | None:
    residency = explanation.record.resident
    if residency is None:
        return None
    return {
        "lead": resident.LEAD,
        "leading": [_card(problem, source_text) for problem in leading_problems(explanation)],
        "later": [_card(problem, source_text) for problem in resident.later_problems(residency, explanation)],
        "heading": resident.heading(residency),
        "columns": resident.COLUMNS,
        "rows": resident.table_rows(residency, _ROWS_SHOWN),
        "chart": _chart(residency) if len(residency.steps) > 1 else None,
    }


def _card(problem: Problem, source_text: SourceText | None) -> Json:
    code = source_text.quote(problem.source) if source_text and problem.source else None
    return vars(problem) | {"where": problem.source.short if problem.source else "", "code": code or ""}


def _chart(residency: Residency) -> Json:
    """Gives shapes in a square of 100 by 100, which the page stretches. The axes' labels lie outside it."""
    steps = residency.steps
    programs = sorted(residency.programs, key=lambda program: -program.added_bytes)[:_PROGRAMS]
    tops = [size + program.added_bytes for program in programs for _, size in program.calls]
    most_bytes = max(1, *residency.totals, *tops)
    last = max(steps[-1], *(step for program in programs for step, _ in program.calls), steps[0] + 1)

    def place(step: int, size_bytes: int) -> tuple[float, float]:
        across = 100 * max(step - steps[0], 0) / (last - steps[0])
        return round(across, 2), round(100 - 100 * size_bytes / (most_bytes * _HEADROOM), 2)

    bands, floor = [], [0] * len(steps)
    for name, color, sizes in _layers(residency, most_bytes):
        ceiling = [below + size for below, size in zip(floor, sizes, strict=True)]
        outline = [*map(place, steps, ceiling), *reversed(list(map(place, steps, floor)))]
        bands.append({"name": name, "color": color, "points": _points(outline)})
        floor = ceiling
    lines = []
    for program, dashes in zip(programs, _PROGRAM_DASHES, strict=False):
        spans = [(place(step, size), place(step, size + program.added_bytes)) for step, size in program.calls]
        lines.append(
            {
                "name": f"{program.name} needs {format_bytes(program.added_bytes)} on top",
                "dashes": dashes,
                "points": _points([top for _, top in spans]),
                "stems": " ".join(f"M{_points([foot])} L{_points([top])}" for foot, top in spans),
            }
        )
    marks = sorted({round(steps[0] + (last - steps[0]) * quarter / 4) for quarter in range(5)})
    return {
        "bands": bands,
        "programs": lines,
        "sizes": [(place(0, size)[1], format_bytes(size)) for size in (0, most_bytes // 2, most_bytes)],
        "steps": [(place(step, 0)[0], f"{step:,}") for step in marks],
        "step_name": residency.step_name,
    }


def _layers(residency: Residency, most_bytes: int) -> list[tuple[str, str, Sequence[int]]]:
    """Lists the bands from the bottom up. Those that grow come last, so that the others lie flat."""
    large = [each for each in residency.holdings if max(each.history, default=0) >= _LEAST_SHARE_DRAWN * most_bytes]
    drawn = sorted(enumerate(large[:_BANDS]), key=lambda each: bool(each[1].row.growth_bytes))
    rest = [total - sum(each.history[at] for _, each in drawn) for at, total in enumerate(residency.totals)]
    layers: list[tuple[str, str, Sequence[int]]] = (
        [("other arrays", KIND_COLORS["argument"], rest)] if any(rest) else []
    )
    for at, holding in drawn:
        colors = FINDING_COLORS if holding.row.growth_bytes else _STEADY_COLORS
        layers.append((holding.row.name, colors[at], holding.history))
    return layers


def _points(places: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in places)
