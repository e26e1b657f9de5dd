"""A scan as terminal output, and as an HTML index. Both show the same tables."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import RenderableType

from hloscope.analysis.scanning.survey import Recompiled, Row, distinct, totals
from hloscope.causes.catalog import CAUSES
from hloscope.frameworks.names import short_module_name
from hloscope.model.units import counted, format_bytes, format_range
from hloscope.render.templates import fill
from hloscope.render.terminal.explanation import line, row, table
from hloscope.render.words import listed, printable

_MAX_PAGE_ROWS = 500  # a scan can have tens of thousands of modules, and nobody reads that many on a page


@dataclass(frozen=True)
class _Section:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


def headline(rows: Sequence[Row]) -> str:
    failed, directories = sum(item.error is not None for item in rows), len({item.directory for item in rows})
    where = f"{directories:,} director{'y' if directories == 1 else 'ies'}"
    return f"{counted(len(rows), 'module')} in {where}: {len(distinct(rows)):,} distinct, {failed:,} failed."


def scan_parts(rows: Sequence[Row], repeats: Sequence[Recompiled], top: int) -> Iterator[RenderableType]:
    yield line(headline(rows), "bold")
    for section in _sections(rows, repeats):
        yield ""
        yield line(section.title, "bold")
        grid = table(*section.columns)
        for cells in section.rows[:top]:
            row(grid, *cells)
        yield grid
        if hidden := len(section.rows[top:]):
            yield line(f"{hidden:,} more; --top N or -o FILE shows them", "dim", indent=2)


def index_page(rows: Sequence[Row], repeats: Sequence[Recompiled], links: Mapping[int, str]) -> str:
    """`links` gives the report for some positions in the table of the largest modules."""
    sections = _sections(rows, repeats)
    return fill(
        "scan.html", headline=headline(rows), sections=sections, links=links, causes=CAUSES, max_rows=_MAX_PAGE_ROWS
    )


def _sections(rows: Sequence[Row], repeats: Sequence[Recompiled]) -> list[_Section]:
    common = os.path.commonprefix([item.directory + "/" for item in rows]).rpartition("/")[0]

    def place(directory: str) -> str:
        return printable(directory.removeprefix(common).lstrip("/") or ".", 60)

    analysed = distinct(rows)
    by_cause = totals([item for item, _ in analysed], lambda item: item.cause, lambda item: item.cause_bytes)
    by_directory = totals(rows, lambda item: place(item.directory), lambda item: item.allocated_bytes)
    sections = [
        _Section(
            "Largest modules (eager mode is estimated unless marked)",
            ("allocated>", "eager>", "module", "best remedy is for", "in"),
            [_module_cells(item, copies, place(item.directory)) for item, copies in analysed],
        ),
        _Section(
            "First findings of the distinct modules", ("held>", "largest>", "modules>", "cause"), _total_cells(by_cause)
        ),
        _Section("By directory", ("allocated>", "largest>", "modules>", "directory"), _total_cells(by_directory)),
        _Section(
            f"Compiled for many shapes. {repeats[0].remedy if repeats else ''} See `hloscope help recompiled`.",
            ("shapes>", "function", "what varied", "in"),
            [
                (f"{len(r.shapes):,}", r.module, listed(r.shapes, 4, width=120), place(r.directories[0]))
                for r in repeats
            ],
        ),
        _Section("Failed", ("why",), _failure_cells(rows)),
    ]
    return [section for section in sections if section.rows]


def _module_cells(item: Row, copies: int, place: str) -> tuple[str, ...]:
    if copies > 1:
        place += f" (and {copies - 1:,} identical)"
    name = printable(short_module_name(item.module or ""), 40)
    if item.target:
        name += f" (planned for {printable(item.target, 40)})"
    allocated = "unknown (only HLO)" if item.allocated_bytes is None else format_bytes(item.allocated_bytes)
    return allocated, _eager(item), name, item.best_cause or "", place


def _total_cells(found: list[tuple[str, int, int, int]]) -> list[tuple[str, ...]]:
    return [(format_bytes(whole), format_bytes(most), f"{count:,}", label) for label, count, whole, most in found]


def _failure_cells(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    return [(error if item.path in error else f"{item.path}: {error}",) for item in rows if (error := item.error)]


def _eager(item: Row) -> str:
    if item.eager_bytes is None or item.worst_eager_bytes is None:
        return ""
    figure = format_range(item.eager_bytes, item.worst_eager_bytes)
    if item.eager_kind == "measured":
        return f"{figure} (measured)"
    return f"{figure} (without padding)" if "padding" in (item.cause, item.best_cause) else figure
