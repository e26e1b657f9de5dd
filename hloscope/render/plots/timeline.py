"""The matplotlib timeline: compiled and eager side by side, on one scale."""

from __future__ import annotations

import io
import textwrap
import warnings
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.peak import bands
from hloscope.causes.catalog import CAUSES
from hloscope.model.eager import EagerSide
from hloscope.model.units import GIB, KIB, MIB, format_bytes
from hloscope.render import sentences, verdicts, words
from hloscope.render.palette import EAGER_COLOR, FINDING_HATCHES, INK, KIND_COLORS, REGION_COLORS, finding_color
from hloscope.render.sampling import thinned

_HEADROOM = 1.17  # space above the highest line for the labels of the peak and the regions
_MIN_LEGEND_SHARE = 0.005  # of the peak; a thinner band is too thin to see
_MAX_SHADED_REGIONS = 200  # the longest ones; more would be a blur, and slow to draw
_MIN_LABELLED_SHARE = 1 / 12  # of the schedule; a narrower region has no room for its label


class Plot(Figure):  # type: ignore[misc]
    """A figure that a notebook shows without pyplot having been imported."""

    def _repr_png_(self) -> bytes:
        return figure_bytes(self, "png")


def figure_bytes(figure: Any, image_format: str) -> bytes:
    data = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # names can be in any script
        figure.savefig(data, format=image_format, dpi=120)
    return data.getvalue()


def literal(text: str) -> str:
    """Keeps matplotlib from reading a name as mathematics."""
    return words.printable(text).replace("$", r"\$")


def unit_for(size_bytes: int) -> tuple[int, str]:
    """Returns the largest unit in which the axis still has several whole-numbered ticks."""
    if size_bytes >= 10 * GIB:
        return GIB, "GiB"
    return (MIB, "MiB") if size_bytes >= 2 * MIB else (KIB, "KiB")


def plot_timeline(explanation: Explanation) -> Plot:
    timeline, eager = explanation.timeline, explanation.eager
    top_bytes = max(timeline.allocated_bytes, eager.summary.worst_peak_bytes if eager else 0, 1)
    unit, unit_name = unit_for(top_bytes)
    figure = Plot(figsize=(12, 5.8), layout="constrained")
    compiled, beside = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    figure.suptitle(literal("\n".join(verdicts.opening(explanation))), fontsize=12, fontweight="bold")
    compiled.set_ylim(0, _HEADROOM * top_bytes / unit)
    compiled.set_ylabel(f"live device memory ({unit_name})")
    handles = _compiled(compiled, explanation, unit)
    if eager:
        handles += _eager(beside, eager, unit)
        beside.set_title(f"Eager mode ({sentences.eager_basis(explanation)})", fontsize=10, loc="left")
    else:
        reason = textwrap.fill(literal(f"No eager side: {explanation.why_no_eager}."), 45)
        beside.text(0.5, 0.5, reason, ha="center", transform=beside.transAxes)
        beside.set_xticks([])
    for axes in (compiled, beside):
        axes.axhline(timeline.allocated_bytes / unit, color=INK, linestyle="--", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    allocated = f"allocated when compiled: {format_bytes(timeline.allocated_bytes)}"
    place = (0.01, timeline.allocated_bytes / unit)
    beside.annotate(allocated, place, (0, 3), ("axes fraction", "data"), "offset points", fontsize=9)
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def _compiled(axes: Any, explanation: Explanation, unit: int) -> list[Any]:
    timeline = explanation.timeline
    steps, length = thinned(timeline.live_bytes), len(timeline.live_bytes)
    edges = [0, *steps[1:], length]
    causes = [finding.cause for finding in explanation.findings]
    floor = [0.0] * len(steps)
    handles: list[Any] = []
    for name, layer in bands(explanation).items():
        if name in causes:
            position = causes.index(name)
            finding = explanation.findings[position]
            detail = ", ".join(filter(None, [words.place_of(finding), sentences.excess(finding)]))
            style = {"facecolor": finding_color(position), "hatch": FINDING_HATCHES[position % len(FINDING_HATCHES)]}
            label = CAUSES[name].title + (f" ({detail})" if detail else "")
        else:
            style = {"facecolor": KIND_COLORS[name]}
            label = ("other " if causes and name == "temporary" else "") + words.KIND_TITLES[name]
        ceiling = [below + layer[step] / unit for below, step in zip(floor, steps, strict=True)]
        area = axes.stairs(
            ceiling, edges, baseline=floor, fill=True, edgecolor="#ffffff70", linewidth=0, zorder=2, **style
        )
        area.set_label(literal(label))
        floor = ceiling
        if max(layer) > _MIN_LEGEND_SHARE * timeline.peak_bytes:
            handles.insert(0, area)
    handles += _shade_regions(axes, explanation)
    peak = (timeline.peak_step + 0.5, timeline.peak_bytes / unit)
    axes.plot(*peak, marker="v", color=INK, markersize=8, zorder=4)
    align = ("left", "center", "right")[min(3 * timeline.peak_step // length, 2)]
    label = f"peak: {format_bytes(timeline.peak_bytes)} live"
    axes.annotate(label, peak, (0, 8), textcoords="offset points", ha=align, fontweight="bold", fontsize=10)
    axes.set(xlim=(0, length), xlabel="step of the compiled schedule (not time)")
    title = literal(f"Compiled: {words.printable(explanation.title, 50)} ({sentences.basis(explanation)})")
    axes.set_title(title, fontsize=10, loc="left")
    return handles


def _shade_regions(axes: Any, explanation: Explanation) -> list[Any]:
    timeline = explanation.timeline
    shaded = set()
    regions = [region for found in timeline.schedule.regions.values() for region in found]
    for region in sorted(regions, key=lambda r: r.first - r.last)[:_MAX_SHADED_REGIONS]:
        opcode = region.owner.opcode
        alpha = (0.28, 0.12)[region.position % 2] if opcode == "conditional" else 0.25
        axes.axvspan(region.first, region.last + 1, color=REGION_COLORS[opcode], alpha=alpha, linewidth=0, zorder=1)
        shaded.add(opcode)
        if region.last - region.first > _MIN_LABELLED_SHARE * len(timeline.live_bytes):
            label = region.label if opcode == "conditional" else f"loop {region.label}"
            middle = (region.first + region.last + 1) / 2
            axes.text(middle, 0.995, label, transform=axes.get_xaxis_transform(), ha="center", va="top", fontsize=8)
    return [
        Patch(color=REGION_COLORS[opcode], alpha=0.3, label=words.REGION_TITLES[opcode]) for opcode in sorted(shaded)
    ]


def _eager(axes: Any, eager: EagerSide, unit: int) -> list[Any]:
    is_range = eager.heaviest.peak_bytes > eager.cheapest.peak_bytes
    runs = (
        [("cheapest run", eager.cheapest), ("heaviest run", eager.heaviest)] if is_range else [("peak", eager.cheapest)]
    )
    handles = []
    for name, run in runs:
        steps = thinned(run.live_bytes)
        edges = [100 * step / len(run.live_bytes) for step in (0, *steps[1:], len(run.live_bytes))]
        label = f"eager, {name}: {format_bytes(run.peak_bytes)} ({eager.kind})"
        style = {"fill": True, "alpha": 0.8} if run is eager.cheapest else {"linestyle": ":", "linewidth": 1.3}
        handles.append(
            axes.stairs([run.live_bytes[s] / unit for s in steps], edges, color=EAGER_COLOR, label=label, **style)
        )
    axes.set(xlim=(0, 100), xlabel="ops in program order (% of the run)")
    return handles
