"""The terminal form of `fit`'s answer."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from hloscope.analysis.fit import FitAnswer
from hloscope.analysis.levers import MEMORY_LIMIT, Lever
from hloscope.analysis.planned import error_bytes
from hloscope.frameworks.names import short_module_name
from hloscope.model.units import format_bytes, read_as
from hloscope.render.terminal.explanation import line, row, table


def fit_parts(answer: FitAnswer) -> Iterator[RenderableType]:
    at_batch = f" at batch {answer.batch:,}" if answer.batch else ""
    yield line(f"{short_module_name(answer.module)}{at_batch}; the budget is {read_as(answer.budget_bytes)}", "dim")
    yield _verdict(answer)
    if answer.is_within_error:
        error = format_bytes(error_bytes(answer.allocated_bytes))
        outcome = "may fit" if answer.fits is False else "may not fit"
        yield line(f"That is within the plan's error of about {error}, so a real run {outcome}.", "bold yellow")
    if answer.max_batch is not None:
        basis = "found by compiling" if answer.max_batch_kind == "compiled" else "estimated from each buffer's growth"
        largest = (
            f"The largest batch that fits is {answer.max_batch:,}" if answer.max_batch else "Not even a batch of 1 fits"
        )
        yield line(f"{largest} ({basis}).", "bold")
    if answer.plan:
        yield ""
        yield line(f"The cheapest way to fit, at about {format_bytes(answer.planned_bytes)} (predicted):", "bold")
        for lever in answer.plan:
            yield line(f"{lever.lever}: {_target(lever)}", "cyan", indent=2)
            yield line(lever.how, indent=4)
    elif answer.fits is False:
        reached = format_bytes(answer.planned_bytes)
        yield line(f"The levers for these findings reach only {reached} (predicted), so it needs other changes too.")
    if answer.levers:
        yield ""
        yield from _levers(answer)
    if answer.memory_limit_setting:
        yield ""
        yield line(f"To share the card{'' if answer.fits else ' after that'}: {answer.memory_limit_setting}")
    for note in answer.notes:
        yield line(f"Note: {note}", "yellow")


def _verdict(answer: FitAnswer) -> RenderableType:
    need, margin = format_bytes(answer.allocated_bytes), format_bytes(abs(answer.spare_bytes))
    if answer.target:
        need += f" (planned for {answer.target})"
    if answer.fits:
        return line(f"It fits: it allocates {need}, with {margin} to spare.", "bold green")
    if answer.fits is None:
        return line(
            f"It may not fit: it allocates {need}, but that may not be all it needs (see the note).", "bold yellow"
        )
    return line(f"It does not fit: it allocates {need}, which is {margin} too much.", "bold red")


def _levers(answer: FitAnswer) -> Iterator[RenderableType]:
    grid = table("lever", "saves>", "cost", "for")
    for lever in answer.levers:
        saved = "unknown" if lever.lever == MEMORY_LIMIT else format_bytes(lever.saving_bytes)
        row(grid, lever.lever, saved, lever.cost, _target(lever), style="" if lever.is_available else "dim")
    yield grid
    timing = (
        f" A call takes about {1000 * answer.step_seconds:,.1f} ms on {answer.device} (estimated)."
        if answer.step_seconds
        else ""
    )
    yield line(f"Savings are predicted one by one, and do not add.{timing}", "dim", indent=2)
    for lever in answer.levers:
        if lever.lever == MEMORY_LIMIT:
            yield line(f"{lever.lever}: {lever.how}", indent=2)


def _target(lever: Lever) -> str:
    return (lever.cause or "the whole function") + (f" at {lever.sources[0].short}" if lever.sources else "")
