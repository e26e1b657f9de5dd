"""The terminal form of a diff."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from hloscope.analysis import peak
from hloscope.analysis.diff import Change, Difference, ModulePair
from hloscope.model.findings import LiveBuffer
from hloscope.model.units import counted, format_bytes, format_change
from hloscope.render import sentences, words
from hloscope.render.terminal.explanation import line, row, table

# Together, the tables fit on one screen.
_ROWS, _BUFFER_ROWS = 8, 4
CHANGE_COLUMNS = ("B less A>", "finding in A>", "finding in B>", "what", "line")


def diff_parts(difference: Difference, modules: Sequence[ModulePair]) -> Iterator[RenderableType]:
    yield line(
        sentences.diff_headline(difference), "bold red" if difference.allocated_delta_bytes > 0 else "bold green"
    )
    grid = table("", ">", "", "", header=False)
    for name, side in (("A (before)", difference.before), ("B (after)", difference.after)):
        row(grid, name, format_bytes(side.timeline.allocated_bytes), side.title, sentences.side_path(side))
    yield grid
    if difference.changes:
        yield ""
        yield _changes(difference.changes)
    for title, buffers in (("At A's peak only", difference.went), ("At B's peak only", difference.came)):
        if buffers:
            yield ""
            yield line(title, "bold")
            yield _buffers(buffers)
    if len(modules) > 1:
        yield ""
        changed = [pair for pair in modules if pair.before_bytes != pair.after_bytes]
        yield line(f"{len(changed)} of {counted(len(modules), 'module')} changed; --module explains another", "bold")
        grid = table("module", "A>", "B>")
        for pair in changed[:_ROWS]:
            sizes = ["absent" if size is None else format_bytes(size) for size in (pair.before_bytes, pair.after_bytes)]
            row(grid, pair.module, *sizes)
        yield grid


def _changes(changes: Sequence[Change]) -> RenderableType:
    grid = table(*CHANGE_COLUMNS)
    for change in changes[:_ROWS]:
        row(grid, *change_cells(change))
        if moved := sentences.moved(change):
            row(grid, "", "", "", moved, "", style="dim")
    if rest := changes[_ROWS:]:
        more = f"{counted(len(rest), 'smaller change')}; --json lists all"
        row(grid, format_change(sum(change.delta_bytes for change in rest)), "", "", more, "", style="dim")
    return grid


def change_cells(change: Change) -> tuple[str, str, str, str, str]:
    """Returns one cell for each of `CHANGE_COLUMNS`."""
    title = words.change_title(change)
    held = ["", ""] if change.cause is None else [_held(change.before_bytes), _held(change.after_bytes)]
    if change.cause and change.before_bytes == change.after_bytes == 0:  # it holds no memory, so no figure shows this
        title += f", in {'B' if change.status == 'came' else 'A'} only"
    where = words.short_line(change.sources[0]) if change.sources else ""
    return format_change(change.delta_bytes) if change.delta_bytes else "none", held[0], held[1], title, where


def _held(size_bytes: int | None) -> str:
    return format_bytes(size_bytes) if size_bytes else "-"


def _buffers(buffers: Sequence[LiveBuffer]) -> RenderableType:
    groups = peak.grouped(buffers, lambda buffer: (buffer.shape, buffer.kind, buffer.source))
    grid = table("size>", "shape", "kind", "made by")
    for group in groups[:_BUFFER_ROWS]:
        shape = words.times_shape(len(group), group[0].shape)
        row(grid, format_bytes(peak.total_bytes(group)), shape, group[0].kind, words.origin_of(group))
    if rest := [buffer for group in groups[_BUFFER_ROWS:] for buffer in group]:
        row(grid, format_bytes(peak.total_bytes(rest)), counted(len(rest), "other buffer"), "", "", style="dim")
    return grid
