"""DataFrames and the networkx graph of an explanation, and their file forms."""

from __future__ import annotations

import io
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.instructions import instruction_figures
from hloscope.analysis.scanning.survey import Recompiled, Row
from hloscope.frameworks.names import scope_path, short_module_name
from hloscope.model.errors import HloscopeError, MissingDependencyError
from hloscope.model.graph import build_graph
from hloscope.render.words import printable

if TYPE_CHECKING:
    import networkx
    import pandas


def timeline_frame(explanation: Explanation) -> pandas.DataFrame:
    import pandas

    schedule = explanation.timeline.schedule
    steps = [*schedule.steps, None]
    sources = [explanation.attribution.source_of(i) if i else None for i in steps]
    columns = {
        "step": range(len(steps)),
        "instruction": [*schedule.names, None],
        "opcode": [i.opcode if i else None for i in steps],
        "op_name": [i.op_name if i else None for i in steps],
        "source": [str(source) if source else None for source in sources],
        "live_bytes": explanation.timeline.live_bytes,
    }
    return pandas.DataFrame(columns | {f"{name}_bytes": layer for name, layer in peak.bands(explanation).items()})


def eager_frame(explanation: Explanation) -> pandas.DataFrame:
    import pandas

    eager = explanation.eager
    if eager is None:
        raise HloscopeError(f"{explanation.dump.path}: there is no eager side, because {explanation.why_no_eager}.")
    rows = [
        (name, eager.kind, step, op.op_name, str(op.source) if op.source else None, live_bytes)
        for name, run in (("cheapest", eager.cheapest), ("dearest", eager.heaviest))
        for step, (op, live_bytes) in enumerate(zip(run.ops, run.live_bytes, strict=True))
    ]
    return pandas.DataFrame(rows, columns=["run", "kind", "step", "op_name", "source", "live_bytes"])


def buffers_frame(explanation: Explanation) -> pandas.DataFrame:
    import pandas

    timeline, attribution = explanation.timeline, explanation.attribution
    residents = set(timeline.residents)
    rows = []
    for buffer in timeline.buffers:
        described, allocation = peak.describe(explanation, buffer, buffer.size_bytes), buffer.allocation
        is_lent = allocation.kind != "temporary" and allocation.is_on_device and buffer not in residents
        rows.append(
            {
                "name": described.name,
                "shape": described.shape,
                "size_bytes": buffer.size_bytes,
                "at_peak_bytes": timeline.at_peak.get(buffer, 0),
                "start": buffer.start,
                "end": buffer.end,
                "kind": allocation.kind,
                "lent": is_lent,
                "allocation": allocation.number,
                "offset_bytes": buffer.value.offset_bytes,
                "memory_space": allocation.color,
                "producer": attribution.producer(buffer).value.name,
                "op_name": described.op_name,
                "scope": "/".join(scope_path(described.op_name)[:-1]),
                "region": attribution.region_of(buffer),
                "source": str(described.source) if described.source else None,
                "cause": described.cause,
                "role": described.role,
                "layer": "/".join(explanation.layers.of(buffer)) if explanation.layers else None,
            }
        )
    return pandas.DataFrame(rows).sort_values(["size_bytes", "name"], ascending=[False, True], ignore_index=True)


def scan_frame(rows: Sequence[Row], repeats: Sequence[Recompiled]) -> pandas.DataFrame:
    import pandas

    # From objects, since a float would round a byte count.
    frame = pandas.DataFrame(rows, columns=Row._fields, dtype=object)
    frame = frame.astype(
        {name: "Int64" for name in Row._fields if name.endswith("_bytes") or name == "id"} | {"is_helper": "bool"}
    )
    again = {(directory, repeat.module) for repeat in repeats for directory in repeat.directories}
    frame.insert(
        len(frame.columns) - 1, "recompiled", [(r.directory, short_module_name(r.module or "")) in again for r in rows]
    )
    return frame


def require_parquet() -> None:
    if not find_spec("pyarrow") and not find_spec("fastparquet"):
        raise MissingDependencyError("Writing Parquet", "pyarrow")


def instruction_graph(explanation: Explanation) -> networkx.DiGraph[str]:
    module = explanation.dump.optimised or explanation.dump.unoptimised
    if module is None:
        raise HloscopeError(f"{explanation.dump.path}: the module's HLO is missing. Keep all of a module's files.")
    graph = build_graph(module, lambda instruction: instruction_figures(explanation, instruction))
    for _, attributes in graph.nodes(data=True):
        attributes.update({key: printable(value) for key, value in attributes.items() if isinstance(value, str)})
    return graph


def graphml_bytes(graph: networkx.DiGraph[str]) -> bytes:
    import networkx

    data = io.BytesIO()
    networkx.write_graphml(graph, data)
    return data.getvalue()


def csv_text(frame: pandas.DataFrame) -> str:
    """A spreadsheet runs a cell that starts with =, +, - or @ as a formula, unless an apostrophe comes first."""

    def inert(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        return "'" + printable(cell) if cell.lstrip().startswith(("=", "+", "-", "@")) else printable(cell)

    textual = frame.select_dtypes(exclude=["number", "bool"]).columns
    return frame.assign(**{name: frame[name].map(inert) for name in textual}).to_csv(index=False)
