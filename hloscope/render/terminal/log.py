"""The terminal form of a log's diagnosis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from hloscope.analysis.oom import Failure, LogWarning
from hloscope.causes.catalog import CAUSES
from hloscope.frameworks.names import short_module_name
from hloscope.model.log import LogBuffer
from hloscope.model.units import counted, format_bytes
from hloscope.render import words
from hloscope.render.terminal.explanation import line, remedy_line, row, table

_SHOWN_FAILURES, _SHOWN_BUFFERS = 5, 5  # a retrying job repeats itself, and --json lists all
_VERDICTS = {
    "program_too_large": "The program is too large",
    "device_already_full": "The device was already full",
    "fragmentation": "Enough memory is free, but not in one piece",
    "autotuning": "The compiler ran out of memory while trying kernels",
    "outside_pool": "The driver or a library ran out of memory outside the pool",
    "single_tensor": "One tensor is too large",
    "unknown": "This log alone does not tell why",
}
_SPACES = {"host": "Host memory ran out", "vmem": "A kernel does not fit the memory on the chip"}


def log_parts(
    failures: Sequence[Failure], warnings: Sequence[LogWarning], notes: Sequence[str], *, has_dump: bool
) -> Iterator[RenderableType]:
    if not failures:
        yield line("No allocation failed in this log. It has only warnings about memory.", "bold green")
    if hidden := failures[:-_SHOWN_FAILURES]:
        yield line(f"{counted(len(hidden), 'earlier failure')} not shown; --json lists all.", "dim")
    for at, failure in enumerate(failures[-_SHOWN_FAILURES:]):
        if at > 0:
            yield ""
        yield from _failure(failure, has_dump)
    if warnings or notes:
        yield ""
    for warning in warnings:
        times = f" ({warning.count:,} times)" if warning.count > 1 else ""
        yield line(f"Warning{times}: {warning.summary}", "yellow")
    for note in notes:
        yield line(f"Note: {note}", "yellow")


def _failure(failure: Failure, has_dump: bool) -> Iterator[RenderableType]:
    title = _SPACES.get(failure.memory_space, _VERDICTS[failure.verdict])
    yield line(f"{title}.  [{failure.verdict}]", "bold red")
    yield line(f"{_what_failed(failure)} {failure.evidence}", indent=3)
    if not (has_dump and failure.verdict == "program_too_large" and failure.memory_space == "device"):
        yield remedy_line(failure.remedy, "")
    if not has_dump:  # a dump gives better findings and buffers than the log does
        for finding in failure.findings:
            yield ""
            yield line(f"{CAUSES[finding.cause].title}  [{finding.cause}]", "bold", indent=3)
            for source in finding.sources[: words.SOURCES_SHOWN]:
                yield line(str(source), "cyan", indent=3)
            yield line(finding.summary, indent=3)
            yield remedy_line(finding.remedy, finding.cause)
        if len(failure.buffers) > 1:
            yield ""
            yield from _buffers(failure.buffers)
    if failure.is_cut:
        yield line("The report is cut in the middle of an entry; only the whole ones are used.", "yellow", indent=3)


def _what_failed(failure: Failure) -> str:
    request = f"A request for {format_bytes(failure.requested_bytes)}" if failure.requested_bytes else "A request"
    module = f" in {short_module_name(failure.module)}" if failure.module else ""
    where = f", called at {failure.source.short}" if failure.source else ""
    return f"{request} failed{module}{where}."


def _buffers(buffers: Sequence[LogBuffer]) -> Iterator[RenderableType]:
    yield line("Largest buffers that the log lists (they need not be live together)", "bold", indent=3)
    grid = table(">", "", "", header=False)
    for buffer in sorted(buffers, key=lambda b: -b.bytes)[:_SHOWN_BUFFERS]:
        origin = buffer.source.short if buffer.source else words.op_path(buffer.op_name)
        origin = "argument" if buffer.is_argument else words.printable(origin, 70)
        row(grid, " " + format_bytes(buffer.bytes), buffer.shape, origin)
    if rest := len(buffers[_SHOWN_BUFFERS:]):
        row(grid, "", f"{rest} more", "--json lists all", style="dim")
    yield grid
