"""The terminal form of an explanation. Dump text goes into `Text` objects only, so it is never read as markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from hloscope.analysis import outlook, partial, peak
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.resident.problems import Problem, leading_problems
from hloscope.analysis.sharding import sharding_of
from hloscope.analysis.shrinkable import pointer_to_shrink
from hloscope.causes.catalog import CAUSES
from hloscope.dumps.source_text import SourceText
from hloscope.model.findings import Finding
from hloscope.model.resident import Residency
from hloscope.model.roles import Layer, Role
from hloscope.model.sharding import Sharding
from hloscope.model.units import counted, format_bytes
from hloscope.render import resident, sentences, verdicts, words
from hloscope.render.layer_rows import layer_rows
from hloscope.render.terminal import sharding as terminal_sharding
from hloscope.render.words import printable

_BAR_WIDTH = 30  # leaves room for the figure and its note on one line
_LEAST_SHARE_SHOWN = 0.005  # a smaller role would read as 0%
_USUAL_DEPTH = 1  # a model's blocks fit on a screen, and their parts do not
_USUAL_TOP = 6
_MAX_WIDTH = 120  # longer lines of prose are hard to read
_REPR_WIDTH = 110  # fits a notebook's output cell
_VERDICT_STYLES = {"inflated": "bold red", "depends": "bold yellow", "not_inflated": "bold green", None: "bold"}


def show(parts: Iterable[RenderableType], *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    console.width = min(console.width, _MAX_WIDTH) if console.is_terminal else _MAX_WIDTH
    with console.capture() as captured:
        console.print(Group(*parts))
    console.file.write(_trimmed(captured.get()))
    console.file.flush()


def as_text(parts: Iterable[RenderableType]) -> str:
    text = io.StringIO()
    Console(file=text, width=_REPR_WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False).print(
        Group(*parts)
    )
    return _trimmed(text.getvalue()).rstrip("\n")


def _trimmed(text: str) -> str:
    return "\n".join(line.rstrip(" ") for line in text.split("\n"))


def table(*columns: str, header: bool = True) -> Table:
    """Returns a borderless table. A column whose name ends in ">" is aligned right."""
    grid = Table(box=None, show_header=header, header_style="dim", padding=(0, 0, 0, 2))
    for name in columns:
        right = name.endswith(">")
        grid.add_column(name.removesuffix(">"), justify="right" if right else "left", no_wrap=right, overflow="fold")
    return grid


def row(grid: Table, *cells: str | Text, style: str = "") -> None:
    grid.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in cells), style=style)


def line(text: str, style: str = "", *, indent: int = 0) -> RenderableType:
    return Padding(Text(printable(text), style), (0, 0, 0, indent), expand=False)


def explanation_parts(
    explanation: Explanation,
    source_text: SourceText,
    *,
    top: int = _USUAL_TOP,
    by: str | None = None,
    depth: int | None = None,
) -> Iterator[RenderableType]:
    return with_resident(program_parts(explanation, source_text, top, by, depth), explanation, source_text, top)


def with_resident(
    parts: Iterable[RenderableType], explanation: Explanation, source_text: SourceText, top: int = _USUAL_TOP
) -> Iterator[RenderableType]:
    """Puts the arrays outside the step before `parts` if they are the larger problem, and otherwise after them."""
    residency = explanation.record.resident
    if residency is None:
        yield from parts
    elif leading := leading_problems(explanation):
        yield line(resident.LEAD, "bold red")
        for problem in leading:
            yield from _problem(problem, source_text)
        yield from ("", *resident_parts(residency, explanation, source_text, top), "", *parts)
    else:
        yield from (*parts, "", *resident_parts(residency, explanation, source_text, top))


def resident_parts(
    residency: Residency, explanation: Explanation | None, source_text: SourceText | None, top: int = _USUAL_TOP
) -> Iterator[RenderableType]:
    yield line(resident.heading(residency), "bold")
    grid = table(*resident.COLUMNS)
    for cells in resident.table_rows(residency, top):
        row(grid, *cells)
    yield grid
    for problem in resident.later_problems(residency, explanation):
        yield from _problem(problem, source_text)


def _problem(problem: Problem, source_text: SourceText | None) -> Iterator[RenderableType]:
    yield from ("", line(problem.title, "bold red"))
    if problem.source:
        code = source_text.quote(problem.source) if source_text else None
        yield line(f"{problem.source.short}  {code or ''}", "cyan", indent=3)
    yield line(problem.summary, indent=3)
    yield remedy_line(printable(problem.remedy), "")


def program_parts(
    explanation: Explanation,
    source_text: SourceText,
    top: int = _USUAL_TOP,
    by: str | None = None,
    depth: int | None = None,
) -> Iterator[RenderableType]:
    yield line(sentences.module_line(explanation), "dim")
    yield line(verdicts.headline(explanation), _VERDICT_STYLES[explanation.verdict])
    yield from _figures(explanation)
    if sharding := sharding_of(explanation):
        yield from _sharding(sharding, explanation.timeline.peak_bytes, top)
    # A remedy that saves little is never the first step, so then the conclusion comes before the findings.
    conclusion, leads = verdicts.conclusion(explanation), not outlook.has_a_good_remedy(explanation)
    if conclusion and leads:
        yield from ("", line(conclusion, "bold"))
    for number, finding in enumerate(explanation.findings, 1):
        yield ""
        yield from finding_parts(finding, source_text, number)
    if pointer := pointer_to_shrink(explanation):
        yield from ("", line(pointer, "bold green"))
    if conclusion and not leads:
        yield from ("", line(conclusion))
    yield ""
    if not explanation.has_timeline:
        yield from _without_timeline(explanation, top)
    elif by == "layer" and explanation.layers:
        yield from _layers(explanation.layers.tree(explanation.title), depth or _USUAL_DEPTH, top)
    else:
        yield from _breakdown(explanation, by, top) if by else _largest(explanation, top)
    if footprint := explanation.footprint:
        yield ""
        yield line(f"nvidia-smi showed {format_bytes(footprint.driver_bytes)} on the {footprint.card}", "bold")
        grid = table(">", "", header=False)
        for size_bytes, label in sentences.footprint_rows(footprint):
            row(grid, format_bytes(size_bytes), label)
        yield grid
        yield line(sentences.footprint_advice(footprint), indent=2)
    if explanation.notes:
        yield from ("", *(line(f"Note: {note}", "yellow") for note in explanation.notes))


def _sharding(sharding: Sharding, peak_bytes: int, top: int) -> Iterator[RenderableType]:
    yield from ("", line(terminal_sharding.heading(sharding), "bold"))
    if rows := terminal_sharding.argument_rows(sharding, peak_bytes):
        grid = table(">", "", "", "", header=False)
        for cells in rows[:top]:
            row(grid, *cells)
        if rows[top:]:
            row(grid, "", counted(len(rows) - top, "other group"), "", "--top N shows more", style="dim")
        yield grid
    yield line(terminal_sharding.totals(sharding), indent=2)


def finding_parts(
    finding: Finding, source_text: SourceText | None, number: int | None = None
) -> Iterator[RenderableType]:
    prefix = f"{number}. " if number else ""
    yield Text.assemble((prefix + CAUSES[finding.cause].title, "bold red"), (f"  [{finding.cause}]", "dim"))
    if figures := sentences.figures(finding):
        yield line(figures, "bold", indent=3)
    for where, code in words.places(finding, source_text):
        yield Padding(Text.assemble((where, "cyan"), "  ", code), (0, 0, 0, 3), expand=False)
    yield line(finding.summary, indent=3)
    yield remedy_line(finding.remedy, finding.cause)


def remedy_line(remedy: str, cause: str) -> RenderableType:
    example = f"\nExample: hloscope help {cause}" if cause else ""
    text = Text.assemble(("Remedy: ", "bold green"), remedy, (example, "dim"))
    return Padding(text, (0, 0, 0, 3), expand=False)


def _bars(explanation: Explanation) -> Table:
    assignment, eager = explanation.dump.assignment, explanation.eager
    low, high = (eager.summary.peak_bytes, eager.summary.worst_peak_bytes) if eager else (0, 0)
    scale = _BAR_WIDTH / max(explanation.allocated_bytes or 0, high, 1)
    grid = table("", ">", "", "", header=False)
    if assignment:
        bar = Text("█" * max(round(assignment.allocated_bytes * scale), 1), "red" if explanation.findings else "blue")
        basis = f"allocated, {sentences.basis(explanation)}"
        row(grid, "compiled", format_bytes(assignment.allocated_bytes), bar, basis)
    if eager:
        bar = Text("█" * max(round(low * scale), 1) + "░" * round((high - low) * scale), "green")
        upper = f", up to {format_bytes(high)}" if format_bytes(high) != format_bytes(low) else ""
        method = f" ({eager.method})" if eager.method else ""
        row(grid, "eager", format_bytes(low), bar, eager.kind + method + upper)
    if graph_bytes := explanation.graph_mode_bytes:
        bar = Text("█" * min(max(round(graph_bytes * scale), 1), _BAR_WIDTH), "cyan")
        row(grid, "graph", format_bytes(graph_bytes), bar, "measured, tf.function without XLA")
    return grid


def _figures(explanation: Explanation) -> Iterator[RenderableType]:
    eager_line = verdicts.eager_line(explanation)
    if explanation.is_inflated:
        yield from (line(eager_line), "") if eager_line else ("",)
        yield _bars(explanation)
        for text in sentences.measured_steps(explanation):
            yield line(f"eager, {text}", "dim", indent=2)
    yield ""
    if explanation.roles:
        yield _roles(explanation.roles.at_peak, explanation.timeline.allocated_bytes)
    if explanation.dump.assignment:
        yield line(f"{sentences.basis(explanation)}: {sentences.split(explanation)}", "dim", indent=2)
    else:
        arguments, outputs = map(format_bytes, partial.signature_bytes(explanation.dump))
        yield line(f"from the HLO alone: arguments {arguments}, outputs {outputs}", indent=2)
    if apart := sentences.not_counted(explanation):
        yield line(apart, "dim", indent=2)
    if eager_line and not explanation.is_inflated:
        yield line(eager_line, indent=2)


def _roles(roles: Mapping[Role, int], allocated_bytes: int) -> Table:
    sizes = {words.ROLE_TITLES[role]: size for role, size in roles.items()}
    sizes["gaps in the heap"] = allocated_bytes - sum(roles.values())
    shown = {title: size for title, size in sizes.items() if size and size >= _LEAST_SHARE_SHOWN * allocated_bytes}
    grid = table("", ">", ">", "", header=False)
    for title, size in sorted(shown.items(), key=lambda item: -item[1]):
        share = size / allocated_bytes
        row(grid, title, format_bytes(size), f"{share:.0%}", Text("█" * round(share * _BAR_WIDTH), "blue"))
    if rest_bytes := allocated_bytes - sum(shown.values()):
        row(grid, "the rest", format_bytes(rest_bytes), f"{rest_bytes / allocated_bytes:.0%}", "", style="dim")
    return grid


def _layers(root: Layer, depth: int, top: int) -> Iterator[RenderableType]:
    yield line("The peak by layer", "bold")
    grid = table(">", ">", "", header=False)
    for level, name, size_bytes in layer_rows(root, depth, top):
        row(grid, format_bytes(size_bytes), f"{size_bytes / (root.bytes or 1):.0%}", "  " * level + name)
    yield grid
    yield line("--depth N shows more levels, and --top N more layers of each.", "dim", indent=2)


def _largest(explanation: Explanation, top: int) -> Iterator[RenderableType]:
    yield line(f"Largest buffers at the peak ({explanation.peak_instruction})", "bold")
    grid = table(">", "", "", "", header=False)
    groups = peak.like_buffers(explanation)
    for group in groups[:top]:
        first, shape = group[0], words.times_shape(len(group), group[0].shape)
        purpose = first.cause or first.role or first.kind
        row(grid, format_bytes(peak.total_bytes(group)), shape, purpose, words.origin_of(group))
    if rest := [buffer for group in groups[top:] for buffer in group]:
        hidden = counted(len(rest), "other buffer")
        row(grid, format_bytes(peak.total_bytes(rest)), hidden, "", "--top N shows more", style="dim")
    yield grid


def _breakdown(explanation: Explanation, by: str, top: int) -> Iterator[RenderableType]:
    yield line(f"The peak by {by}", "bold")
    grid = table(">", ">", "", header=False)
    rows = peak.breakdown(explanation, by)
    for label, count, size_bytes in rows[:top]:
        row(grid, format_bytes(size_bytes), counted(count, "buffer"), label)
    if rest := rows[top:]:
        hidden = counted(sum(count for _, count, _ in rest), "buffer")
        row(grid, format_bytes(sum(size for _, _, size in rest)), hidden, "elsewhere; --top N shows more", style="dim")
    yield grid


def _without_timeline(explanation: Explanation, top: int) -> Iterator[RenderableType]:
    if explanation.dump.assignment:
        yield line("Largest values, from the buffer assignment alone (they need not be live together)", "bold")
    else:
        yield line("Largest results, from shapes in the HLO alone (XLA may never store some of them)", "bold")
    grid = table(">", "", "", "", header=False)
    for cells in words.largest_without_timeline(explanation, top):
        row(grid, *cells)
    yield grid
