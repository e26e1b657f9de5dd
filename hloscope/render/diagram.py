"""The Graphviz diagram of one step."""

from __future__ import annotations

import html
import math
from typing import Any

import graphviz

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.pictures.parts import Box, Branch, Conditional, Frame, Node, Op, Picture
from hloscope.causes.catalog import CAUSES
from hloscope.model.hlo import Source
from hloscope.model.units import counted, format_bytes
from hloscope.render import sentences, verdicts, words
from hloscope.render.palette import INK, finding_color

_FONT = "Helvetica"
_MUTED = "#52606d"
# Upper bound of a box's share of the live bytes, and its fill.
_FILLS = ((0.02, "#f4f8fc"), (0.1, "#d3e4f3"), (0.3, "#a5c8e7"), (math.inf, "#6fa8d8"))


def build_dot(explanation: Explanation, picture: Picture, *, titled: bool = True) -> tuple[str, dict[str, Box]]:
    """Returns the DOT source, and the boxes by the id that they have in SVG."""
    drawing = _Drawing(explanation, picture)
    if titled:
        drawing.dot.attr(label=drawing.title(), labelloc="t")
    return drawing.dot.source, {name: node for node, name in drawing.names.items() if isinstance(node, Box)}


def _text(text: str, size: int = 11, color: str = INK, *, bold: bool = False) -> str:
    # Graphviz expands \N and \G even in HTML labels.
    escaped = html.escape(words.printable(text)).replace("\\", "\\\\") or " "
    return f'<FONT POINT-SIZE="{size}" COLOR="{color}">' + (f"<B>{escaped}</B>" if bold else escaped) + "</FONT>"


def _label(*lines: str) -> str:
    rows = "".join(f"<TR><TD>{line}</TD></TR>" for line in lines if line)
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{rows}</TABLE>>'


def _listed(ops: list[tuple[str, int]], most: int = 4) -> str:
    shown = [words.times_shape(count, words.printable(name, 24)) for name, count in ops[:most]]
    return ", ".join(shown) + (f", {sum(count for _, count in ops[most:])} more" if ops[most:] else "")


def _at(source: Source | None) -> str:
    return words.printable(source.short, 40) if source else ""


class _Drawing:
    def __init__(self, explanation: Explanation, picture: Picture) -> None:
        self._explanation, self._picture = explanation, picture
        self.names: dict[Node | Frame, str] = {}
        self._clusters = 0
        self.dot = dot = graphviz.Digraph("peak")
        dot.attr(
            rankdir="LR", fontname=_FONT, nodesep="0.14", ranksep="0.4", pad="0.12", compound="true", bgcolor="white"
        )
        # Left to itself, Graphviz gives up the order by size to save a crossing.
        dot.attr(mclimit="0.001", remincross="false")
        dot.attr("node", fontname=_FONT, shape="box", margin="0.1,0.04", color=_MUTED)
        dot.attr("edge", color="#7b8794", arrowsize="0.7")
        with self._cluster(dot, "", color="transparent", margin="0") as outer:
            for position in reversed(range(len(explanation.findings))):
                self._finding(outer, position)
            rest = _label(_text("Everything else", 12, _MUTED)) if explanation.findings else ""
            with self._cluster(outer, rest, color="#cbd2d9") as others:
                self._contents(others, None)
        for tail, head, waits in picture.edges:
            dot.edge(self._name(tail), self._name(head), style="dashed" if waits else "solid")

    def title(self) -> str:
        explanation, picture = self._explanation, self._picture
        moment = "At the peak" if picture.is_peak else f"At step {picture.step:,}"
        live = f"{moment} of {words.printable(explanation.title, 50)}, {format_bytes(picture.live_bytes)} are live:"
        swatches = "".join(
            f'<TD BGCOLOR="{fill}" BORDER="1">{_text(text, 10)}</TD>'
            for (_, fill), text in zip(_FILLS, ("under 2%", "2-10%", "10-30%", "over 30%"), strict=True)
        )
        key = "   Rounded: an op.   Coloured frame: a culprit.   Dashed arrow: waits for a later op."
        legend = (
            f'<TABLE BORDER="0" CELLSPACING="2" COLOR="{_MUTED}"><TR>'
            f"<TD>{_text('Legend.   Box: buffers, sized and shaded by their share', 10, _MUTED)}</TD>{swatches}"
            f"<TD>{_text(key, 10, _MUTED)}</TD></TR></TABLE>"
        )
        return _label(
            *(_text(text, 15, bold=True) for text in verdicts.opening(explanation)), legend, _text(live, 12, _MUTED)
        )

    def _name(self, node: Node | Frame) -> str:
        return self.names.setdefault(node, f"n{len(self.names)}")

    def _cluster(self, parent: Any, label: str, **attributes: str) -> Any:
        self._clusters += 1
        style = {"label": label, "style": "rounded", "penwidth": "1", "margin": "8", **attributes}
        return parent.subgraph(name=f"cluster_{self._clusters}", graph_attr=style)

    def _finding(self, parent: Any, position: int) -> None:
        picture, finding = self._picture, self._explanation.findings[position]
        members: list[Box | Op | Conditional] = [*picture.boxes, *picture.ops, *picture.conditionals]
        if (position, "") not in picture.frames and all(member.finding != position for member in members):
            return
        color = finding_color(position)
        figures = ", ".join(
            filter(None, [sentences.excess(finding), f"holds {format_bytes(finding.bytes)} at the peak"])
        )
        label = _label(
            _text(f"Culprit {position + 1}: {CAUSES[finding.cause].title}", 15, color, bold=True),
            _text(figures, 14, bold=True),
            _text(words.place_of(finding), 13),
        )
        style = {"color": color, "fillcolor": f"{color}14", "penwidth": "3", "style": "rounded,filled"}
        with self._cluster(parent, label, id=f"finding-{position}", **style) as cluster:
            self._contents(cluster, position)

    def _contents(self, graph: Any, finding: int | None) -> None:
        picture = self._picture
        for conditional in reversed(picture.conditionals):
            if conditional.finding == finding:
                self._conditional(graph, conditional)
        frames = {layer: frame for (owner, layer), frame in picture.frames.items() if owner == finding}
        if any(frames):
            for layer in sorted(frames, key=lambda layer: frames[layer].size_bytes):
                self._layer(graph, finding, layer)
        else:
            self._boxes(graph, finding, "")
        for op in picture.ops:
            if op.finding == finding and op not in picture.inside:
                self._node(graph, op)

    def _layer(self, graph: Any, finding: int | None, layer: str) -> None:
        """What is in no drawn layer gets an unseen frame, which keeps its place in the order."""
        size = format_bytes(self._picture.frames[finding, layer].size_bytes)
        label = _label(_text(f"{words.printable(layer, 52)}: {size}", 12, bold=True)) if layer else ""
        seen = {"color": _MUTED, "style": "rounded,filled", "fillcolor": "white"}
        with self._cluster(graph, label, **(seen if layer else {"color": "transparent", "margin": "2"})) as cluster:
            self._boxes(cluster, finding, layer)

    def _boxes(self, graph: Any, finding: int | None, layer: str) -> None:
        """Graphviz stacks nodes from the bottom up, so the largest goes last."""
        picture = self._picture
        frame = picture.frames.get((finding, layer), Frame())
        if frame.folded:
            text = f"{counted(frame.folded, 'smaller buffer')}: {format_bytes(frame.folded_bytes)}"
            graph.node(self._name(frame), _label(_text(text, 10, _MUTED)), style="dotted", height="0.25")
        for box in reversed(picture.boxes):
            if (box.finding, box.layer) == (finding, layer) and box not in picture.inside:
                self._node(graph, box)

    def _conditional(self, graph: Any, conditional: Conditional) -> None:
        where = f"at {_at(conditional.source)}" if conditional.source else words.printable(conditional.title, 44)
        label = _label(_text(f"conditional {where}", 11, bold=True))
        with self._cluster(
            graph, label, color=_MUTED, style="rounded,filled", fillcolor="white", margin="5"
        ) as cluster:
            for branch in reversed(conditional.branches):
                self._branch(cluster, branch)

    def _branch(self, graph: Any, branch: Branch) -> None:
        label = _label(_text(f"{branch.label}: {format_bytes(branch.need_bytes)}", 10, bold=True))
        with self._cluster(graph, label, color="#9aa5b1", style="rounded,dashed", margin="4") as cluster:
            lines = [_text(_listed(branch.ops, 3) or "passes its input on", 10)]
            if branch.zero_fills:
                lines.append(_text(f"fills {counted(branch.zero_fills, 'result')} with zeros", 10, bold=True))
            cluster.node(self._name(branch), _label(*lines), style="rounded", height="0.25")
            for node, inside in self._picture.inside.items():
                if inside is branch:
                    self._node(cluster, node)

    def _node(self, graph: Any, node: Box | Op) -> None:
        name = self._name(node)
        frame = {} if node.finding is None else {"color": finding_color(node.finding), "penwidth": "2"}
        if isinstance(node, Op):
            lines = [_text(words.times_shape(node.count, words.printable(node.title, 32)), 12, bold=True)]
            if node.fused:
                lines.append(_text(f"fuses {_listed(node.fused)}", 10))
            lines.append(_text(_at(node.source), 10, _MUTED) if node.source else "")
            if node.is_focus:
                lines.append(_text("running at the peak" if self._picture.is_peak else "running now", 10, bold=True))
                frame["peripheries"] = "2"
            graph.node(name, _label(*lines), id=name, style="rounded,filled", fillcolor="white", **frame)
            return
        share = node.size_bytes / max(self._picture.live_bytes, 1)
        first = node.buffers[0]
        shape = words.times_shape(len(node.buffers), first.value.shape.text)
        kind = "" if first.is_temporary else first.allocation.kind
        where = "" if kind == "argument" else _at(node.source)
        origin = "  ".join(filter(None, [kind, words.printable(node.made_by, 28), where]))
        size = _text(format_bytes(node.size_bytes), round(11 + 12 * math.sqrt(share)), bold=True)
        graph.node(
            name,
            _label(f"{size}{_text('  ' + words.printable(shape, 44), 10)}", _text(origin, 10) if origin else ""),
            id=name,
            style="filled",
            fillcolor=next(fill for bound, fill in _FILLS if share < bound),
            width=f"{2.2 + 1.6 * math.sqrt(share):.2f}",
            height=f"{0.15 + 1.5 * share**0.7:.2f}",
            **frame,
        )
