"""Reads what an error says of the program's plan: its statistics and its list of buffers."""

from __future__ import annotations

from dataclasses import replace

from hloscope.model.hlo import Source
from hloscope.model.log import Incident, LogBuffer
from hloscope.parse.logs.ledger import MAX_ENTRIES, NO_SIZE, SAME_ERROR_LINE, Ledger
from hloscope.parse.logs.phrases import size_bytes

_STATISTICS = {"maybe_live_out": "output", "preallocatedtemp": "temp"}
_GRAPH_PARTS = {
    "Graphinput": "parameter",
    "Graphoutput": "output",
    "AliasedInput": "donated",
    "Intermediatetensor": "temp",
}


class PlanReader:
    def __init__(self, ledger: Ledger) -> None:
        self._log = ledger
        self._listing: list[LogBuffer] = []
        self._entry: LogBuffer | None = None
        self._ends_with_shape = False
        self._graph: dict[str, int] = {}
        """These are the sizes of the graph that PyTorch/XLA compiled last."""

    def add_last_graph(self, incident: Incident) -> None:
        graph = self._graph
        if len(graph) == len(_GRAPH_PARTS) and "tpu_compile" not in incident.marks and "total" not in incident.sizes:
            total_bytes = graph["parameter"] + graph["output"] + graph["temp"] - graph["donated"]
            # A graph that is smaller than the request is not the one that failed.
            if total_bytes + incident.rounding_bytes >= (incident.requested_bytes or 0):
                incident.sizes |= {**graph, "total": total_bytes}
                incident.marks.add("last_graph")

    def on_graph_size(self, name: str, size: str) -> None:
        if name == "Graphinput":
            self._graph = {}
        self._graph[_GRAPH_PARTS[name]] = size_bytes(size)
        # The analysis and the error go to different streams, so either may be printed first.
        if incident := self._log.recent(SAME_ERROR_LINE):
            self.add_last_graph(incident)

    def end_list(self) -> None:
        self._close_entry(is_whole=False)
        self._listing = []

    on_list = end_list

    def on_tpu_list(self, space: str) -> None:
        self.end_list()
        self._log.seen["list"] = self._log.position
        # Under a summary that opened no failure, the program fits.
        if self._log.current is None and not self._log.follows("tpu_program"):
            self._log.open(NO_SIZE, "tpu_compile", space=space)

    def on_statistic(self, name: str, size: str) -> None:
        self._log.incident.sizes[_STATISTICS.get(name, name)] = size_bytes(size)

    def on_cut(self) -> None:
        if self._entry is None and self._log.current and not self._log.current.buffers:
            self._log.current.marks.add("cut")

    def on_entry(self) -> None:
        self.on_tpu_entry()
        self._ends_with_shape = True  # JAX strips the rule under the last entry

    def on_tpu_entry(self) -> None:
        self._close_entry(is_whole=True)
        self._entry, self._ends_with_shape = LogBuffer(0, ""), False

    def on_entry_size(self, size: str) -> None:
        if self._entry and not self._entry.bytes:
            self._entry = replace(self._entry, bytes=size_bytes(size))

    def on_entry_unpadded(self, size: str) -> None:
        if self._entry:
            self._entry = replace(self._entry, unpadded_bytes=size_bytes(size))

    def on_entry_shape(self, shape: str) -> None:
        if self._entry:
            shown = f"{shape}, ...)" if shape.startswith("(") else shape  # of a tuple, only the first array is read
            self._entry = replace(self._entry, shape=shown)
        if self._ends_with_shape:
            self._close_entry(is_whole=True)

    def on_argument_shape(self, shape: str) -> None:
        if self._entry:
            self._entry = replace(self._entry, is_argument=True)
        self.on_entry_shape(shape)

    def on_op_name(self, name: str) -> None:
        if self._entry and not self._entry.op_name:
            self._entry = replace(self._entry, op_name=name)

    def on_source(self, file: str, line: str) -> None:
        if self._entry and not self._entry.source:
            self._entry = replace(self._entry, source=Source(file, int(line)))

    def on_entry_end(self) -> None:
        self._close_entry(is_whole=True)

    def _close_entry(self, *, is_whole: bool) -> None:
        entry, self._entry = self._entry, None
        if entry is None:
            return
        if (is_whole or entry.unpadded_bytes) and entry.bytes > 0:
            # Of a failure's printings, the one with the longest list counts.
            incident = self._log.incident
            if len(self._listing) < MAX_ENTRIES:
                self._listing.append(entry)
            if len(self._listing) >= len(incident.buffers):
                incident.buffers = self._listing
                incident.marks.discard("cut")
        elif entry.bytes or self._listing or self._log.follows("list"):
            current = self._log.current
            if current and len(self._listing) >= len(current.buffers):
                current.marks.add("cut")
