"""The list of a dry run's programs, each with its need and whether it fits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from hloscope.analysis.planned import error_bytes
from hloscope.model.script import ScriptProgram
from hloscope.model.units import counted, format_bytes
from hloscope.render.terminal.explanation import line, row, table
from hloscope.runtime.script.programs import Followed

_MOST_ROWS = 8
_MOST_FILES = 5


def dry_run_parts(followed: Followed, target: str | None, status: int) -> Iterator[RenderableType]:
    """`status` is the command's own."""
    programs = [program for _, program in followed.programs]
    headline = _headline(programs, target, is_whole=not status and not followed.dry_status)
    yield line(headline, "bold red" if any(each.fits is False for each in programs) else "bold")
    grid = table("", "", ">", "", header=False)
    is_shown = [at < _MOST_ROWS or each.has_gradient or bool(each.problem) for at, each in enumerate(programs)]
    for program in (each for each, shown in zip(programs, is_shown, strict=True) if shown):
        need = "unknown" if program.allocated_bytes is None else format_bytes(program.allocated_bytes)
        if program.edit_count and program.original_bytes:
            need = f"{format_bytes(program.original_bytes)} -> {need}"
        row(grid, program.name, "gradient" if program.has_gradient else "", need, _verdict(program, target))
    if hidden := [each for each, shown in zip(programs, is_shown, strict=True) if not shown]:
        over = sum(each.fits is False for each in hidden)
        verdict = f"{over} of them {'does' if over == 1 else 'do'} not fit; " if over else ""
        row(grid, f"{len(hidden)} smaller", "", "", f"{verdict}--json lists them", style="dim")
    if programs:
        yield grid
    yield from (line(text, "yellow") for text in _notes(followed, target))


def _headline(programs: Sequence[ScriptProgram], target: str | None, *, is_whole: bool) -> str:
    if not programs:
        return "The script compiled no program of any size worth planning."
    basis = f"planned for {target}" if target else "compiled for this machine's CPU"
    listed = f"{counted(len(programs), 'program')}, {basis}"
    if over := sum(program.fits is False for program in programs):
        return f"It does not fit. {over} of {listed}, {'needs' if over == 1 else 'need'} too much:"
    if not is_whole:
        return f"The dry run is incomplete, so it cannot say that the script fits. It saw {listed}:"
    return f"It fits. {listed}:" if all(program.fits for program in programs) else f"{listed}:"


def _verdict(program: ScriptProgram, target: str | None) -> str:
    if program.allocated_bytes is None or program.budget_bytes is None:
        return program.problem or ""
    room = f"the budget of {format_bytes(program.budget_bytes)}"
    if program.other_bytes is not None:
        beside = f" beside {format_bytes(program.other_bytes)} of other arrays" if program.other_bytes >> 20 else ""
        room = f"the {format_bytes(program.budget_bytes)} that the pool has{beside}"
    verdict = {True: "fits", False: "does not fit", None: "may not fit"}[program.fits]
    is_near = target and abs(program.budget_bytes - program.allocated_bytes) <= error_bytes(program.allocated_bytes)
    return f"{verdict} {room}{', but that is within the error of a plan' if is_near else ''}"


def _notes(followed: Followed, target: str | None) -> Iterator[str]:
    if not followed.was_reached:
        yield "No process of the command imported a framework under hloscope's eyes, so nothing was skipped."
        yield "Python's options -I, -E and -S shut hloscope out, and so does a launcher that drops PYTHONPATH."
        return
    if followed.end_reason:
        yield f"The script was ended, since {followed.end_reason}."
    if not followed.has_gradient:
        yield "No step with a gradient was reached, so if the script trains, its largest program is not in this list."
    if not target and followed.programs:
        yield "A CPU's plan does not predict a GPU's. Name a device with --target."
    yield "Large computations were skipped, and their small results, such as losses, read as zeros."
    if followed.written:
        more = f" and {len(followed.written) - _MOST_FILES} more" if followed.written[_MOST_FILES:] else ""
        yield f"The script wrote to {', '.join(followed.written[:_MOST_FILES])}{more}, which may hold such zeros."
