"""Reads the errors of the TPU's compiler and runtime."""

from __future__ import annotations

from dataclasses import replace

from hloscope.model.errors import HloscopeError
from hloscope.model.log import Incident, LogBuffer
from hloscope.model.units import GIB, MIB
from hloscope.parse.logs.ledger import NEXT_LINE, NO_SIZE, SAME_ERROR_LINE, Ledger, Size
from hloscope.parse.logs.phrases import rounded_size, size_bytes
from hloscope.parse.shapes import parse_shape

_SAME_SENTENCE = 400
"""The request follows "Error loading program 'jit_step'" within this distance."""
_LEAST_FAILING_BYTES = {"hbm": GIB, "vmem": 16 * MIB}
"""The compiler also logs the summary of a program that fits. With no error above it, one below this size did fit."""
_PARTS = {"program": "temp", "HLOtemp": "temp", "arguments": "parameter"}
_WORD_BYTES = 4
_SPARSE_CORE_HBM = "203"


class TpuReader:
    def __init__(self, ledger: Ledger) -> None:
        self._log = ledger
        self._loading = ""
        self._summarised: Incident | None = None
        """This is the failure that the summary being read is about."""

    def _compile_error(self, size: Size, capacity: str | None, space: str, *marks: str) -> Incident:
        incident = self._log.open(size, "tpu_compile", *marks, space=space)
        if capacity:
            incident.sizes["limit"] = size_bytes(capacity)
        return incident

    def on_tpu_space(self, space: str) -> None:
        self._compile_error(NO_SIZE, None, space.lower())

    def on_tpu_used(self, used: str, capacity: str, space: str | None) -> None:
        if self._log.follows("tpu_space", SAME_ERROR_LINE) or (space and size_bytes(used) >= size_bytes(capacity)):
            self._compile_error(rounded_size(used), capacity, space or "")

    def on_tpu_abort(self, needed: str | None, capacity: str | None) -> None:
        self._compile_error(rounded_size(needed) if needed else NO_SIZE, capacity, "hbm", "estimated")

    def on_tpu_scoped(self, needed: str, capacity: str | None) -> None:
        self._compile_error(rounded_size(needed), capacity, "vmem", "scoped")

    def on_tpu_temporaries(self, needed: str, capacity: str | None) -> None:
        self._compile_error(rounded_size(needed), capacity, "hbm").sizes["temp"] = size_bytes(needed)

    def on_tpu_cores(self, dense: str, sparse: str, capacity: str | None) -> None:
        (dense_bytes, dense_rounding), (sparse_bytes, sparse_rounding) = rounded_size(dense), rounded_size(sparse)
        incident = self._compile_error((dense_bytes + sparse_bytes, dense_rounding + sparse_rounding), capacity, "hbm")
        incident.sizes |= {"tensor_core": dense_bytes, "sparse_core": sparse_bytes}

    def on_sparse_core(self, needed_words: str, capacity_words: str, space: str) -> None:
        name = "hbm" if space == _SPARSE_CORE_HBM else "SparseCore scratch memory"
        incident = self._compile_error((int(needed_words) * _WORD_BYTES, 0), None, name)
        incident.sizes["limit"] = int(capacity_words) * _WORD_BYTES
        incident.sizes["sparse_core"] = int(needed_words) * _WORD_BYTES

    def on_tpu_total(self, space: str, size: str) -> None:
        self._summary(space, size, "usage")

    def on_tpu_program(self, space: str, size: str) -> None:
        incident = self._summary(space, size, "total")
        if incident and "summary" in incident.marks:
            incident.requested_bytes, incident.rounding_bytes = rounded_size(size)

    def _summary(self, space: str, size: str, name: str) -> Incident | None:
        incident = self._log.recent()
        if not (incident and "tpu_compile" in incident.marks):
            incident = self._headless(space, size, name)
        elif incident.memory_space not in ("", space):
            incident = None
        elif incident.requested_bytes is None:
            incident = self._compile_error(rounded_size(size), None, space, "summary")
        if incident:
            incident.sizes[name] = size_bytes(size)
        self._summarised = incident
        return incident

    def _headless(self, space: str, size: str, name: str) -> Incident | None:
        if known := next((i for i in self._log.incidents if i.sizes.get(name) == size_bytes(size)), None):
            self._log.current, self._log.seen["failure"] = known, self._log.position
            return known
        if self._log.follows("tpu_fits") or size_bytes(size) < _LEAST_FAILING_BYTES.get(space, float("inf")):
            return None
        return self._compile_error(rounded_size(size), None, space, "summary")

    def on_tpu_usage(self, used: str, capacity: str) -> None:
        if size_bytes(used) <= size_bytes(capacity):
            self._log.seen["tpu_fits"] = self._log.position
            if (incident := self._log.recent()) and "summary" in incident.marks:
                self._log.remove(incident)

    def _in_summary(self, **sizes: int) -> None:
        if self._summarised and any(self._log.follows(kind, SAME_ERROR_LINE) for kind in ("tpu_total", "tpu_program")):
            self._summarised.sizes |= sizes

    def on_tpu_part(self, name: str, size: str) -> None:
        self._in_summary(**{_PARTS[name]: size_bytes(size)})

    def on_tpu_padding(self, unpadded: str, padded: str) -> None:
        self._in_summary(unpadded=size_bytes(unpadded), padded=size_bytes(padded))

    def on_tpu_output(self, size: str, shared: str) -> None:
        self._in_summary(output=size_bytes(size), donated=size_bytes(shared))

    def on_tpu_allocation(self, size: str, capacity: str) -> None:
        # The space is named further on. Where that is cut off, the capacity tells.
        space = "vmem" if int(capacity) < _LEAST_FAILING_BYTES["hbm"] else "hbm"
        self._compile_error(rounded_size(size), capacity, space, "one_allocation")

    def _allocation(self) -> Incident | None:
        return self._log.current if self._log.follows("tpu_allocation", SAME_ERROR_LINE) else None

    def on_allocation_shape(self, shape: str) -> None:
        if (incident := self._allocation()) and incident.requested_bytes and not incident.buffers:
            incident.buffers = [LogBuffer(incident.requested_bytes, shape, unpadded_bytes=_logical_bytes(shape))]

    def on_allocation_space(self, space: str) -> None:
        if incident := self._allocation():
            incident.memory_space = space

    def on_window_shape(self, shape: str) -> None:
        if (incident := self._allocation()) and incident.buffers:
            incident.marks.add("window")
            incident.buffers = [replace(incident.buffers[0], shape=shape, unpadded_bytes=None)]

    def on_tpu_loading(self, module: str) -> None:
        self._loading = module

    def on_tpu_run(self, size: str) -> None:
        self._log.open(rounded_size(size), "tpu_run")
        if self._log.follows("tpu_loading", _SAME_SENTENCE) and self._log.is_after("tpu_loading", "tpu_run"):
            self._log.incident.module = self._loading

    def on_tpu_free(self, free: str, _: str | None, reservable: str | None) -> None:
        if self._log.follows("tpu_run"):
            self._log.incident.sizes["free"] = size_bytes(free)
            if reservable:
                self._log.incident.sizes["largest_free"] = size_bytes(reservable)

    def on_tpu_largest_free(self, size: str) -> None:
        if self._log.follows("tpu_free", NEXT_LINE):
            self._log.incident.sizes["largest_free"] = size_bytes(size)


def _logical_bytes(shape: str) -> int | None:
    try:
        return parse_shape(shape).logical_bytes
    except HloscopeError:
        return None
