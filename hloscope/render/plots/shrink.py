"""The plots of `shrink`'s result. They are narrow enough to be read on a phone."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from matplotlib.ticker import MaxNLocator

from hloscope.fixes.account import Account, Point
from hloscope.model.units import format_bytes
from hloscope.render import shrink_words
from hloscope.render.palette import INK, KIND_COLORS, SIDE_COLORS
from hloscope.render.plots.diff import draw_timelines
from hloscope.render.plots.timeline import Plot, literal, unit_for

_INCHES = (5.4, 4.0)
_HEADROOM = 1.12  # room for the number above the highest point
_LEAST_SPAN_PERCENT = 10  # a narrower axis would make much of differences that the estimate cannot tell
_CELLS = 25  # along each axis; points in one cell share a label
_GREY = KIND_COLORS["output"]

Place = tuple[float, float]


def plot_frontier(account: Account) -> Plot:
    points = account.frontier
    top_bytes = max(1, account.budget_bytes or 0, *(point.allocated_bytes for point in points))
    unit, unit_name = unit_for(top_bytes)
    figure = Plot(figsize=_INCHES, layout="constrained")
    axes = figure.subplots()
    xs = _lay_out_x(axes, account)
    places = [(x, point.allocated_bytes / unit) for x, point in zip(xs, points, strict=True)]
    axes.set(ylim=(0, _HEADROOM * top_bytes / unit), ylabel=f"allocated ({unit_name})")
    _draw_points(axes, points, places)
    _number(axes, places)
    if account.budget_bytes is not None:
        label = f"budget, {format_bytes(account.budget_bytes)}"
        axes.axhline(account.budget_bytes / unit, color=INK, linestyle="--", linewidth=1, label=label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(literal(shrink_words.headline(account)), fontsize=11, fontweight="bold")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_before_and_after(account: Account) -> Plot:
    figure = Plot(figsize=_INCHES, layout="constrained")
    axes = figure.subplots()
    draw_timelines(axes, {"before": account.before.timeline, "after": account.after.timeline})
    axes.set_title("Memory during one call", fontsize=11, fontweight="bold")
    figure.legend(loc="outside lower center", frameon=False)
    return figure


def _lay_out_x(axes: Any, account: Account) -> list[float]:
    """Where the added work is unknown, the candidates stand in the order of compilation."""
    percents = [100 * point.added_work for point in account.frontier if point.added_work is not None]
    if len(percents) < len(account.frontier):
        axes.set(xlabel="candidate (added work is unknown)", xlim=(-0.5, len(account.frontier) - 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return list(range(len(account.frontier)))
    low, high = min(percents), max(*percents, min(percents) + _LEAST_SPAN_PERCENT)
    margin = (high - low) / 10
    axes.set(xlabel=f"added work (%, {literal(shrink_words.estimate(account))})", xlim=(low - margin, high + margin))
    return percents


def _draw_points(axes: Any, points: list[Point], places: list[Place]) -> None:
    for point, place in zip(points, places, strict=True):
        if point.parent is not None:
            axes.plot(*zip(places[point.parent], place, strict=True), color=_GREY, linewidth=0.6, zorder=1)
    others = [place for point, place in zip(points, places, strict=True) if point.changes and not point.is_chosen]
    if others:
        axes.scatter(*zip(*others, strict=True), color=_GREY, s=25, label="other candidates")
    axes.scatter(*places[0], color=SIDE_COLORS[0], marker="s", s=60, label="as it is")
    chosen = next(place for point, place in zip(points, places, strict=True) if point.is_chosen)
    axes.scatter(*chosen, color=SIDE_COLORS[1], marker="*", s=170, label="chosen")


def _number(axes: Any, places: list[Place]) -> None:
    """Numbers the points as the rows of `frontier` are numbered."""
    (left, right), height = axes.get_xlim(), axes.get_ylim()[1]
    cells = defaultdict(list)
    for number, (x, y) in enumerate(places):
        cells[round(_CELLS * x / (right - left)), round(_CELLS * y / height)].append(number)
    for numbers in cells.values():
        text = ", ".join(map(str, numbers))
        axes.annotate(text, places[numbers[0]], xytext=(0, 8), textcoords="offset points", ha="center", fontsize=9)
