"""The data behind the report's linked views: timeline, buffer map, flame graph, source and diagram."""

from __future__ import annotations

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.pictures.choosing import draw_step
from hloscope.dumps.source_text import SourceText
from hloscope.frameworks.names import argument_root, scope_path
from hloscope.memory.flow import Buffer
from hloscope.model.eager import EagerSide
from hloscope.model.hlo import Source
from hloscope.render import sentences, words
from hloscope.render.diagram import build_dot
from hloscope.render.layout import NoLayoutError, lay_out
from hloscope.render.palette import EAGER_COLOR, REGION_COLORS
from hloscope.render.report.answer import top_bytes
from hloscope.render.report.bands import bands_data
from hloscope.render.report.tables import Json, Tables
from hloscope.render.sampling import thinned
from hloscope.render.words import printable

BUFFER_FIELDS = (
    "name",
    "shape",
    "bytes",
    "start",
    "end",
    "offset",
    "kind",
    "finding",
    "source",
    "op",
    "scope",
    "stack",
    "spans",
    "role",
    "layer",
)
_CONTEXT_LINES = 3  # enough to recognise the place, without putting whole files into a page that gets passed on
_LINE_WIDTH = 300  # generated code can have far longer lines
_GAPS = "Its bytes are not buffers but the gaps between them, which are blank in the buffer map."
_TIME = "It costs time, not memory. Marked is what the loop makes."


def views_data(explanation: Explanation, source_text: SourceText | None) -> Json:
    timeline, tables = explanation.timeline, Tables()
    offsets, heap_bytes = peak.heap_offsets(timeline)
    buffers = [*timeline.residents, *timeline.temporaries]
    rows = [_buffer(explanation, buffer, offsets.get(buffer), tables) for buffer in buffers]
    findings = [_finding(explanation, at, buffers, tables) for at in range(len(explanation.findings))]
    # Before the steps add their lines to the table: only lines that findings and buffers name are quoted.
    files = _files(source_text, tables) if source_text else []
    why_no_source = "" if source_text else "The source was left out of this report."
    if source_text and not files:
        why_no_source = (
            "This dump names no line of your code. `hloscope run` recovers TensorFlow's; JAX's need metadata."
        )
    opcodes = {region.owner.opcode for regions in timeline.schedule.regions.values() for region in regions}
    legend = [(f"{REGION_COLORS[opcode]}66", words.REGION_TITLES[opcode]) for opcode in sorted(opcodes)]
    if (eager := explanation.eager) and eager.heaviest.peak_bytes > eager.cheapest.peak_bytes:
        legend.append((EAGER_COLOR, "eager: cheapest run; dotted, the heaviest"))
    data = {
        "basis": sentences.basis(explanation),
        "allocated_bytes": timeline.allocated_bytes,
        "top_bytes": top_bytes(explanation),
        "findings": findings,
        "heap_bytes": heap_bytes,
        "buffers": rows,
        "files": files,
        "why_no_source": why_no_source,
        "timeline": _steps(explanation, tables),
        "bands": bands_data(explanation),
        "legend": legend,
        "eager": _eager(eager, sentences.eager_basis(explanation), tables) if eager else None,
        "diagram": _diagram(explanation, {buffer: index for index, buffer in enumerate(buffers)}),
    }
    return data | tables.data()


def _steps(explanation: Explanation, tables: Tables) -> Json:
    timeline = explanation.timeline
    steps = [*timeline.schedule.steps, None]
    named = explanation.layers.with_real_names if explanation.layers else str
    return {
        "live": timeline.live_bytes,
        "peak_step": timeline.peak_step,
        "names": [*map(printable, timeline.schedule.names), "end"],
        "ops": [tables.strings[words.op_path(named(i.op_name)) if i else ""] for i in steps],
        "sources": [tables.source(explanation.attribution.source_of(i) if i else None) for i in steps],
        "regions": [
            {"first": r.first, "last": r.last, "opcode": r.owner.opcode, "position": r.position}
            for regions in timeline.schedule.regions.values()
            for r in regions
        ],
    }


def _buffer(explanation: Explanation, buffer: Buffer, offset_bytes: int | None, tables: Tables) -> list[object]:
    """Returns one value for each of `BUFFER_FIELDS`."""
    timeline, attribution, kind = explanation.timeline, explanation.attribution, buffer.allocation.kind
    if buffer.is_temporary:
        start, end, size_bytes = buffer.start, buffer.end, buffer.size_bytes
    else:
        start, end, size_bytes = 0, len(timeline.live_bytes) - 1, buffer.allocation.size_bytes
    scope, stack = _flame_paths(explanation, buffer)
    return [
        printable(buffer.value.name),
        tables.strings[words.times_shape(1, buffer.value.shape.text)],
        size_bytes,
        start,
        end,
        offset_bytes,
        kind,
        explanation.diagnosis.owners.get(buffer),
        None if kind == "argument" else tables.source(attribution.source(buffer)),  # no line makes an argument
        tables.strings[(attribution.op_name(buffer) or buffer.value.name) if kind == "argument" else scope[-1]],
        tables.paths[scope],
        tables.paths[stack],
        timeline.charges[buffer] if buffer.is_temporary else [(start, end, size_bytes)],
        tables.strings[words.ROLE_TITLES[explanation.roles.of(buffer)] if explanation.roles else ""],
        tables.paths[explanation.layers.of(buffer) if explanation.layers else ()],
    ]


def _flame_paths(explanation: Explanation, buffer: Buffer) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the buffer's place in the flame graph, by name scope and by call stack."""
    attribution, kind = explanation.attribution, buffer.allocation.kind
    op_name = explanation.op_name(buffer)
    if kind in ("argument", "constant"):
        path = (words.KIND_TITLES[kind], argument_root(op_name) or buffer.value.name)
        return path, path
    scope = tuple(scope_path(op_name)) or ("(unnamed)",)
    named = attribution.named_op(buffer)
    frames = reversed(attribution.locator.stack(named)) if named else ()
    calls = (f"{frame.function.rpartition('.')[2]} {words.short_line(frame.source)}".strip() for frame in frames)
    return scope, (*calls, scope[-1])


def _finding(explanation: Explanation, position: int, buffers: list[Buffer], tables: Tables) -> Json:
    """Returns what the page marks when the reader chooses this finding."""
    finding, owners = explanation.findings[position], explanation.diagnosis.owners
    lines = [tables.source(source) for source in finding.sources[: words.SOURCES_SHOWN]]
    held = [at for at, buffer in enumerate(buffers) if owners.get(buffer) == position]
    data = {"cause": finding.cause, "lead": lines[0] if lines else None, "step": explanation.timeline.peak_step}
    if held:
        return data | {"marked": held, "hint": ""}
    if finding.bytes:  # a finding with bytes and no buffers holds the gaps between them
        names = set(finding.instructions)
        made = [at for at, b in enumerate(buffers) if b.is_temporary and b.instruction and b.instruction.name in names]
        return data | {"marked": made, "hint": _GAPS + (" Marked are the values that strand them." if made else "")}
    timeline = explanation.timeline
    regions = (region for name in finding.instructions for region in timeline.schedule.regions.get(name, ()))
    steps = {step for region in regions for step in range(region.first, region.last + 1)}
    made = [at for at, buffer in enumerate(buffers) if buffer.is_temporary and buffer.start in steps]
    step = max(sorted(steps), key=timeline.live_bytes.__getitem__, default=timeline.peak_step)
    return data | {"marked": made, "hint": _TIME, "step": step}


def _eager(eager: EagerSide, basis: str, tables: Tables) -> Json:
    runs = [eager.cheapest]
    if eager.heaviest.peak_bytes > eager.cheapest.peak_bytes:
        runs.append(eager.heaviest)
    drawn = []
    for run in runs:
        steps = thinned(run.live_bytes)
        ops = [run.ops[step] for step in steps]
        labels = [f"{words.op_path(op.op_name)} {op.source.short if op.source else ''}" for op in ops]
        drawn.append(
            {"live": [run.live_bytes[step] for step in steps], "ops": [tables.strings[label] for label in labels]}
        )
    return {"basis": basis, "runs": drawn}


def _diagram(explanation: Explanation, indices: dict[Buffer, int]) -> Json:
    source, boxes = build_dot(explanation, draw_step(explanation), titled=False)
    try:
        svg = lay_out(source, "svg").decode(errors="replace")
    except NoLayoutError as error:
        return {"problem": str(error), "boxes": {}}
    return {
        "svg": svg[svg.index("<svg") :],
        "boxes": {name: [indices[b] for b in box.buffers] for name, box in boxes.items()},
    }


def _files(source_text: SourceText, tables: Tables) -> list[Json]:
    """Quotes only the lines that make buffers, and a few around each."""
    numbers: dict[str, set[int]] = {}
    for source in tables.sources:
        numbers.setdefault(source.file, set()).add(source.line)
    files = []
    for name, wanted in numbers.items():
        known = source_text.known_lines(name)
        near = {n + step for n in wanted for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)} & known.keys()
        lines = [
            (n, printable(known.get(n, "").expandtabs(4))[:_LINE_WIDTH], tables.sources.get(Source(name, n)))
            for n in sorted(near | wanted)
        ]
        files.append(
            {"name": printable(name) + ("" if known else " (not found here; see --source-dir)"), "lines": lines}
        )
    return files
