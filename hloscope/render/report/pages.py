"""Assembles the offline pages, and the frames that keep them apart from a notebook."""

from __future__ import annotations

import base64
from typing import Any

from hloscope.analysis.diff import Change, Difference
from hloscope.analysis.explanation import Explanation
from hloscope.dumps.source_text import SourceText
from hloscope.model.findings import Finding
from hloscope.model.units import counted, format_bytes, format_change
from hloscope.render import palette, sentences
from hloscope.render.report.answer import answer_data, card_data
from hloscope.render.report.tables import Json
from hloscope.render.report.views import BUFFER_FIELDS, views_data
from hloscope.render.templates import fill
from hloscope.render.terminal.diff import CHANGE_COLUMNS, change_cells
from hloscope.render.words import printable

_CHANGES_SHOWN = 9  # as tall as the chart beside the table
_DARK_DIAGRAM = b"<style>@media (prefers-color-scheme: dark) { svg { filter: invert(.91) hue-rotate(180deg) } }</style>"
_Side = tuple[Explanation, SourceText | None]


def report_page(explanation: Explanation, source_text: SourceText | None, *, index: str | None = None) -> str:
    """`index` is the relative path of a page that lists this one."""
    return _page([(explanation, source_text)], index=index)


def diff_page(difference: Difference, source_texts: tuple[SourceText | None, SourceText | None]) -> str:
    sides = (difference.before, difference.after)
    changes = list(map(_change, difference.changes[:_CHANGES_SHOWN]))
    if rest := difference.changes[_CHANGES_SHOWN:]:
        cells = (format_change(sum(c.delta_bytes for c in rest)), "", "", counted(len(rest), "smaller change"), "")
        changes.append({"cells": cells, "moved": ""})
    summary = {
        "headline": sentences.diff_headline(difference),
        "columns": CHANGE_COLUMNS,
        "changes": changes,
        "sides": [
            {"path": sentences.side_path(side), "figure": format_bytes(side.timeline.allocated_bytes), "color": color}
            for side, color in zip(sides, palette.SIDE_COLORS, strict=True)
        ],
    }
    return _page(list(zip(sides, source_texts, strict=True)), diff=summary)


def _change(change: Change) -> Json:
    is_from_a = change.status == "went" or (change.cause is None and change.delta_bytes < 0)
    return {
        "cells": change_cells(change),
        "moved": sentences.moved(change),
        "line": printable(str(change.sources[0])) if change.sources else "",
        "side": 0 if is_from_a else 1,
    }


def finding_page(finding: Finding, source_text: SourceText | None) -> str:
    return fill("finding.html", card=card_data(finding, source_text, 0))


def framed(page: str, height: int) -> str:
    """Puts a page into a sandboxed frame, so that its styles and ids cannot meet the notebook's or a second copy's."""
    return fill("frame.html", page=page, height=height)


def svg_image(svg: bytes) -> str:
    """Shows a diagram as an image, whose ids and styles cannot meet the notebook's."""
    themed = svg.replace(b"</svg>", _DARK_DIAGRAM + b"</svg>")
    return fill("image.html", data=base64.b64encode(themed).decode())


def _page(sides: list[_Side], *, diff: Json | None = None, index: str | None = None) -> str:
    data: dict[str, Any] = {
        "sides": [views_data(*side) for side in sides if side[0].has_timeline],
        "kind_colors": palette.KIND_COLORS,
        "region_colors": palette.REGION_COLORS,
        "side_colors": palette.SIDE_COLORS,
        "eager_color": palette.EAGER_COLOR,
        "buffer_fields": BUFFER_FIELDS,
    }
    answers = [answer_data(*side) for side in sides]
    return fill("report.html", title=sides[-1][0].title, answers=answers, diff=diff, index=index, data=data)
