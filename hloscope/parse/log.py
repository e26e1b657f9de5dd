"""Gathers a log's tokens into failures and warnings.

One failure is often printed several times: by the allocator, by the runtime, in the traceback, and for each device.
Printings whose sizes agree within their rounding are one failure.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace

from hloscope.model.hlo import Source
from hloscope.model.log import Hint, Incident, LogBuffer
from hloscope.parse.log_text import KEPT_SPACE
from hloscope.parse.log_tokens import Token, tokens

MAX_FAILURES, _MAX_ENTRIES = 1000, 200
# How far apart, in squeezed characters, parts of one message lie at most. An autotuning error prints HLO in between.
_NEAR, _WITHIN_AUTOTUNING = 3000, 300_000
_SIZE = re.compile(r"(-?\d+)(?:\.(\d+))?([KMGTPE]?)")
_HINTS = (
    "retry",
    "rematerialization",
    "involuntary_remat",
    "unused_donation",
    "captured_constants",
    "arguments_too_large",
)
_STATISTICS = {"parameter": "parameter", "maybe_live_out": "output", "preallocatedtemp": "temp", "total": "total"}
_TF_WIDTHS = {"float": 4, "double": 8, "half": 2, "bool": 1}


def parse_log(blocks: Iterable[str]) -> tuple[list[Incident], list[Hint]]:
    reader = _Reader()
    for token in tokens(blocks):
        reader.take(token)
    return reader.finish()


def _size(text: str | None) -> tuple[int, int]:
    """Bytes, and half the last printed digit. XLA's units are binary, with or without the "i"."""
    found = _SIZE.match(text or "")
    if found is None:
        return 0, 0
    whole, decimals, prefix = found[1], found[2] or "", found[3]
    unit, scale = 1024 ** (" KMGTPE".index(prefix or " ")), 10 ** len(decimals)
    return int(whole + decimals) * unit // scale, unit // scale // 2 + 1 if prefix else 0


def _bytes(*texts: str | None) -> int:
    """The first that is there."""
    return _size(next(filter(None, texts), None))[0]


class _Reader:
    def __init__(self) -> None:
        self._incidents: list[Incident] = []
        self._hints: dict[str, Hint] = {}
        self._current: Incident | None = None
        self._position = 0
        self._seen: dict[str, int] = {}
        """Where each kind of token was last."""
        self._listing: list[LogBuffer] = []
        self._entry: LogBuffer | None = None
        self._frames: list[Source] = []
        self._last_module = ""
        self._pending_limit = 0
        self._ends_with_shape = False

    def take(self, token: Token) -> None:
        self._position = token.position
        if token.kind in _HINTS:
            self._hint(token.kind, _bytes(*reversed(token.fields)) or None)
        elif handler := getattr(self, f"_on_{token.kind}", None):
            handler(*token.fields)
        self._seen[token.kind] = token.position

    def finish(self) -> tuple[list[Incident], list[Hint]]:
        self._close_entry(is_whole=False)
        return self._incidents, list(self._hints.values())

    def _hint(self, kind: str, size_bytes: int | None = None) -> None:
        hint = self._hints.setdefault(kind, Hint(kind))
        hint.count, hint.size_bytes = hint.count + 1, size_bytes

    def _follows(self, kind: str, distance: int = _NEAR) -> bool:
        return kind in self._seen and self._position - self._seen[kind] < distance

    def _open(self, size: tuple[int | None, int] = (None, 0), *marks: str) -> Incident:
        """The failure that a new printing belongs to."""
        self._close_entry(is_whole=False)
        self._listing = []
        size_bytes, rounding = size
        if self._follows("autotuning", _WITHIN_AUTOTUNING) or self._follows("cudnn_search"):
            marks += ("autotuning",)
        current = self._current
        incident = next((i for i in reversed(self._incidents[-50:]) if _is_same(i, size_bytes, rounding, marks)), None)
        if current and current.requested_bytes is None and "driver" not in {*current.marks, *marks}:
            # The head of this report was missing, or its size comes only now.
            if incident and incident is not current:
                incident.buffers = max(incident.buffers, current.buffers, key=len)
                self._incidents.remove(current)
            incident = incident or current
        elif current and incident is None and current.marks == {"refused"}:
            incident, current.requested_bytes = current, None
            current.marks.clear()
        if incident is None:
            incident = Incident()
            if len(self._incidents) == MAX_FAILURES:
                self._incidents.pop()
                self._hint("too_many")
            self._incidents.append(incident)
        if size_bytes is not None and (incident.requested_bytes is None or rounding < incident.rounding_bytes):
            incident.requested_bytes, incident.rounding_bytes = size_bytes, rounding
        incident.marks.update(marks)
        if (reduced := self._hints.get("rematerialization")) and reduced.size_bytes:
            incident.sizes.setdefault("reduced_to", reduced.size_bytes)
        if self._follows("frame"):
            incident.frames = self._frames
        self._current, self._seen["failure"] = incident, self._position
        return incident

    @property
    def _incident(self) -> Incident:
        return self._current or self._open()

    def _on_request(self, size: str) -> None:
        self._open(_size(size))

    def _on_exact_request(self, rounded: str, exact: str | None) -> None:
        self._open(_size(exact or rounded))

    def _on_headline(self, size: str, in_chunks: str | None) -> None:
        self._open((int(in_chunks), 255) if in_chunks else _size(size))

    def _on_refused(self, _: str, exact: str) -> None:
        self._open(_size(exact), "refused")

    def _on_tensor(self, dimensions: str, dtype: str) -> None:
        bits = re.search(r"\d+", dtype)
        width = int(bits[0]) // 8 if bits else _TF_WIDTHS.get(dtype)
        size_bytes = math.prod(int(size) for size in dimensions.split(",") if size) * width if width else None
        incident = self._open((size_bytes, 0), "tensor")
        incident.buffers = [LogBuffer(size_bytes, f"{dtype}[{dimensions}]")] if size_bytes else []

    def _on_tpu_space(self, space: str, used: str | None, capacity: str | None) -> None:
        incident = self._open(_size(used) if used else (None, 0), "tpu_compile")
        incident.memory_space = space
        incident.sizes |= {"limit": _bytes(capacity)} if capacity else {}

    def _on_tpu_temporaries(self, needed: str, capacity: str) -> None:
        self._on_tpu_space("hbm", needed, capacity)

    def _on_tpu_allocation(self, size: str, capacity: str) -> None:
        self._on_tpu_space("", size, capacity)

    def _on_tpu_program(self, space: str, size: str) -> None:
        if not (self._current and self._current.requested_bytes and self._follows("failure")):
            known = next((i for i in self._incidents if i.sizes.get("total") == _bytes(size)), None)
            self._current = known or self._open(_size(size), "tpu_compile")
            self._current.memory_space = space
        self._incident.sizes["total"] = _bytes(size)

    def _on_tpu_run(self, size: str) -> None:
        self._open(_size(size), "tpu_run")
        if self._follows("module", 400):
            self._incident.module = self._last_module

    def _on_tpu_free(self, free: str, _: str | None, reservable: str | None) -> None:
        if self._follows("tpu_run"):
            self._incident.sizes |= {"free": _bytes(free)} | ({"reservable": _bytes(reservable)} if reservable else {})

    def _on_driver_free(self, free: str, total: str) -> None:
        if self._follows("failure") and int(total) >= int(free):
            self._incident.sizes |= {"limit": int(total), "in_use": int(total) - int(free)}

    def _on_driver(self) -> None:
        self._open((None, 0), "driver")

    def _on_cuda_error(self) -> None:
        if self._follows("driver_call"):
            self._on_driver()
        elif not self._follows("failure"):
            self._open((None, 0), "refused")

    def _on_autotuning(self) -> None:
        if self._follows("failure", 600):
            self._incident.marks.add("autotuning")

    def _on_cudnn_search(self) -> None:
        self._hint("cudnn_search")

    def _on_cudnn_fallback(self) -> None:
        """The compiler went on with a default algorithm, so the allocation that failed was no failure."""
        if self._current and "autotuning" in self._current.marks and self._follows("failure"):
            self._incidents.remove(self._current)
            self._current = None
        self._seen.pop("cudnn_search", None)

    def _on_module(self, name: str | None, tensorflow_name: str | None) -> None:
        self._last_module = name or f"a_inference_{tensorflow_name}__"
        if self._current and (self._follows("failure", 600) or (tensorflow_name and not self._current.module)):
            if self._current.module not in (None, self._last_module) and "tpu_run" not in self._current.marks:
                # Another program failed for the same size.
                self._current = Incident(self._current.requested_bytes, self._current.rounding_bytes)
                twin = next(
                    (
                        i
                        for i in self._incidents
                        if i.module == self._last_module and _is_same(i, self._current.requested_bytes, 0, ())
                    ),
                    None,
                )
                self._incidents += [self._current] * (twin is None and len(self._incidents) < MAX_FAILURES)
                self._current = twin or self._current
            self._current.module = self._current.module or self._last_module

    def _on_statistic(self, name: str, size: str) -> None:
        self._incident.sizes[_STATISTICS[name]] = _bytes(size)

    def _on_list(self) -> None:
        self._close_entry(is_whole=False)
        self._listing = []

    def _on_entry(self, gpu_heading: str | None) -> None:
        self._close_entry(is_whole=True)
        self._entry, self._ends_with_shape = LogBuffer(0, ""), bool(gpu_heading)

    def _on_entry_size(self, size: str | None, unpadded: str | None) -> None:
        if self._entry:
            self._entry = (
                replace(self._entry, bytes=_bytes(size))
                if size
                else replace(self._entry, unpadded_bytes=_bytes(unpadded))
            )

    def _on_entry_shape(self, label: str, shape: str) -> None:
        if self._entry:
            self._entry = replace(
                self._entry, shape=shape + ", ...)" * shape.startswith("("), is_argument=label != "Shape"
            )

        if self._ends_with_shape:  # JAX strips the rule under the last entry
            self._close_entry(is_whole=True)

    def _on_op_name(self, name: str) -> None:
        if self._entry and not self._entry.op_name:
            self._entry = replace(self._entry, op_name=name)

    def _on_source(self, file: str, line: str) -> None:
        if self._entry and not self._entry.source:
            self._entry = replace(self._entry, source=Source(file.replace(KEPT_SPACE, " "), int(line)))

    def _on_entry_end(self) -> None:
        self._close_entry(is_whole=True)

    def _close_entry(self, *, is_whole: bool) -> None:
        entry, self._entry = self._entry, None
        if entry is None:
            return
        if (is_whole or entry.unpadded_bytes) and entry.bytes > 0:
            incident = self._incident
            self._listing += [entry] * (len(self._listing) < _MAX_ENTRIES)
            if len(self._listing) >= len(incident.buffers):
                incident.buffers = self._listing
                incident.marks.discard("cut")
        elif self._current and (entry.bytes or self._listing or self._follows("list")):
            self._current.marks |= {"cut"} if len(self._listing) >= len(self._current.buffers) else set()

    def _on_pool(self, name: str, size: str) -> None:
        if name == "Limit" and not self._current:
            self._pending_limit = _bytes(size)  # a word too common to prove a failure by itself
        elif self._current or self._follows("pool", 200):
            sizes = self._incident.sizes
            sizes |= {"limit": self._pending_limit} if self._pending_limit and "limit" not in sizes else {}
            sizes["limit" if name == "Limit" else "in_use"] = _bytes(size)

    def _on_pool_limit(self, size: str) -> None:
        self._incident.sizes["limit"] = int(size)

    def _on_pool_dump(self) -> None:
        self._incident.holders.clear()
        self._incident.sizes.pop("largest_free", None)

    def _on_free_chunk(self, size: str) -> None:
        sizes = self._incident.sizes
        sizes["largest_free"] = max(sizes.get("largest_free", 0), int(size))

    def _on_held_chunk(self, size: str, executable: str) -> None:
        holders = self._incident.holders
        if executable in holders or len(holders) < _MAX_ENTRIES:
            holders[executable] = holders.get(executable, 0) + int(size)

    def _on_bar(self, bar: str) -> None:
        # A row of underscores or stars is also a common decoration.
        if self._current and (self._follows("headline") or self._follows("pool")) and not self._follows("bar", 200):
            self._current.bar = bar

    def _on_traceback(self) -> None:
        self._frames = []

    def _on_frame(self, file: str, line: str) -> None:
        self._frames = [*self._frames[-_MAX_ENTRIES:], Source(file.replace(KEPT_SPACE, " "), int(line))]


def _is_same(incident: Incident, size_bytes: int | None, rounding: int, marks: tuple[str, ...]) -> bool:
    # These fail again and again, for one size after another.
    if incident.marks & {"autotuning", "driver", "refused"} & set(marks):
        return True
    if size_bytes is None or incident.requested_bytes is None:
        return False
    return abs(incident.requested_bytes - size_bytes) <= rounding + incident.rounding_bytes
