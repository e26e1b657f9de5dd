"""Two compiled timelines in one plot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hloscope.analysis.diff import Difference
from hloscope.memory.timeline import Timeline
from hloscope.model.units import format_bytes
from hloscope.render import sentences
from hloscope.render.palette import SIDE_COLORS
from hloscope.render.plots.timeline import Plot, literal, unit_for
from hloscope.render.sampling import thinned
from hloscope.render.words import printable

_HEADROOM = 1.08  # keeps the higher dashed line off the edge


def plot_difference(difference: Difference) -> Plot:
    figure = Plot(figsize=(10, 5), layout="constrained")
    sides = {"A": difference.before, "B": difference.after}
    paths = {name: literal(printable(sentences.side_path(side), 60)) for name, side in sides.items()}
    draw_timelines(figure.subplots(), {f"{name} ({paths[name]})": side.timeline for name, side in sides.items()})
    figure.suptitle(literal(sentences.diff_headline(difference)), fontsize=12, fontweight="bold")
    figure.legend(loc="outside lower center", frameon=False)
    return figure


def draw_timelines(axes: Any, timelines: Mapping[str, Timeline]) -> None:
    """Draws two timelines, whose keys are their names in the legend."""
    top_bytes = max(1, *(timeline.allocated_bytes for timeline in timelines.values()))
    unit, unit_name = unit_for(top_bytes)
    for (name, timeline), color, hatch in zip(timelines.items(), SIDE_COLORS, ("//", None), strict=True):
        steps, length = thinned(timeline.live_bytes), len(timeline.live_bytes)
        edges = [100 * step / length for step in (0, *steps[1:], length)]
        heights = [timeline.live_bytes[step] / unit for step in steps]
        label = f"{name}: live bytes; dashed, the {format_bytes(timeline.allocated_bytes)} allocated"
        axes.stairs(
            heights, edges, fill=True, facecolor=f"{color}50", edgecolor=color, linewidth=1, hatch=hatch, label=label
        )
        axes.axhline(timeline.allocated_bytes / unit, color=color, linestyle="--", linewidth=1)
    axes.set(xlim=(0, 100), ylim=(0, _HEADROOM * top_bytes / unit), ylabel=f"device memory ({unit_name})")
    axes.set_xlabel("step of each schedule (% of its length, not time)")
    axes.spines[["top", "right"]].set_visible(False)
