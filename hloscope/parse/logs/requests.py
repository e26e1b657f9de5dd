"""Reads the failed requests of the runtime, of TensorFlow's ops and of the GPU's driver."""

from __future__ import annotations

import math
import re

from hloscope.model.hlo import Source
from hloscope.model.log import Incident, LogBuffer
from hloscope.model.units import MIB
from hloscope.parse.logs.ledger import MAX_ENTRIES, NEXT_LINE, NO_SIZE, SAME_ERROR_LINE, Ledger, Size
from hloscope.parse.logs.phrases import rounded_size, size_bytes

_CHUNK_ROUNDING_BYTES = 255
"""The allocator rounds a request up to a multiple of 256."""
_LIBRARY_NEEDS_BYTES = 256 * MIB
"""cuDNN reports the free memory whenever it fails to start. With more than this, the cause lies elsewhere."""
_NAME_TO_HEADLINE = 40
"""The words "ran out of memory" follow "Allocator (xla_gpu_host_bfc)" within this distance."""
_TF_WIDTHS = {"float": 4, "double": 8, "half": 2, "bool": 1}


class RequestReader:
    def __init__(self, ledger: Ledger) -> None:
        self._log = ledger
        self._pinned: str | None = None

    def _request(self, size: Size, *marks: str, space: str = "") -> Incident:
        return self._log.open(size, "request", *marks, space=space)

    def on_request(self, size: str) -> None:
        self._request(rounded_size(size))

    on_async_request = on_request

    def on_exact_request(self, rounded: str, exact: str | None) -> None:
        self._request(rounded_size(exact or rounded))

    def on_pinned_request(self, size: str) -> None:
        self._request(rounded_size(size), "pinned", space="host")

    on_staging_request = on_pinned_request

    def on_cpu_request(self, size: str) -> None:
        self._request(rounded_size(size), space="host")

    def on_headline(self, size: str, in_chunks: str | None) -> None:
        self._request((int(in_chunks), _CHUNK_ROUNDING_BYTES) if in_chunks else rounded_size(size))
        if self._log.follows("host_headline", _NAME_TO_HEADLINE):
            self.on_host_allocator(self._pinned)

    def on_host_headline(self, pinned: str | None) -> None:
        self._pinned = pinned

    def on_host_allocator(self, pinned: str | None) -> None:
        if incident := self._log.recent(SAME_ERROR_LINE):
            incident.memory_space = "host"
            if pinned:
                incident.marks.add("pinned")

    def on_tensor(self, dimensions: str, dtype: str | None) -> None:
        bits = re.search(r"\d+", dtype or "")
        width = int(bits[0]) // 8 if bits else _TF_WIDTHS.get(dtype or "")
        if not width:
            self.on_sizeless()
            return
        whole_bytes = math.prod(int(size) for size in dimensions.split(",") if size) * width
        self._request((whole_bytes, 0), "tensor").buffers = [LogBuffer(whole_bytes, f"{dtype}[{dimensions}]")]

    def on_sizeless(self) -> None:
        """Nothing tells a failure without a size from the one before, so it is taken for another printing of that."""
        if self._log.current is None:
            self._log.open()

    on_tensorflow_sizeless = on_sizeless

    def on_host_copy(self) -> None:
        """The allocator gives the size of the copy earlier, and its report of the pool may lie between."""
        self._log.incident.marks.add("host_copy")
        if self._log.follows("frame") or self._log.follows("ipython_frame"):
            self._log.incident.frames = self._log.frames

    def on_fft(self) -> None:
        (self._log.recent() or self._log.open()).marks.add("fft")

    def on_scratch_limit(self, needed: str, limit: str) -> None:
        """cuDNN says the same of an algorithm that it then does without."""
        if self._log.follows("fft", SAME_ERROR_LINE):
            self._request(rounded_size(needed), "fft").sizes["scratch_limit"] = size_bytes(limit)

    def on_shared_memory(self, needed: str, capacity: str | None) -> None:
        incident = self._request(rounded_size(needed), "on_chip", space="shared memory")
        if capacity:
            incident.sizes["limit"] = int(capacity)

    on_mosaic_shared_memory = on_shared_memory

    def on_refused(self, _: str, exact: str) -> None:
        self._log.open(rounded_size(exact), "refused")

    def on_refused_unified(self, size: str) -> None:
        self._log.open(rounded_size(size), "refused", "unified")

    def on_refused_pinned(self, size: str) -> None:
        self._log.open(rounded_size(size), "refused", "pinned", space="host")

    on_refused_pinned_size = on_refused_pinned

    def on_driver_free(self, free: str, total: str) -> None:
        if (incident := self._log.recent()) and int(total) >= int(free):
            incident.sizes |= {"card": int(total), "card_free": int(free)}

    def on_library_free(self, free: str, total: str) -> None:
        if size_bytes(free) < _LIBRARY_NEEDS_BYTES:
            self._log.open(NO_SIZE, "driver").sizes.update(card=size_bytes(total), card_free=size_bytes(free))

    def on_driver(self) -> None:
        self._log.open(NO_SIZE, "driver")

    def on_cuda_error(self) -> None:
        if self._log.follows("driver_call") and not self._log.follows("refused", NEXT_LINE):
            self.on_driver()
        elif self._log.follows("driver_start", SAME_ERROR_LINE):
            self._log.open(NO_SIZE, "refused", "at_start")
        elif not self._log.follows("failure"):
            self._log.open(NO_SIZE, "refused")

    def on_autotuning(self) -> None:
        incident = self._log.recent(SAME_ERROR_LINE)
        if incident and not ("raised" in incident.marks and self._log.is_after("raised", "failure")):
            incident.marks.add("autotuning")

    def on_cudnn_search(self) -> None:
        self._log.hint("cudnn_search")

    def on_cudnn_fallback(self) -> None:
        """The compiler went on with a default algorithm, so the allocation that failed was no failure."""
        incident = self._log.recent()
        if incident and "autotuning" in incident.marks and "raised" not in incident.marks:
            self._log.remove(incident)
        self._log.seen.pop("cudnn_search", None)

    def on_module(self, name: str) -> None:
        if self._log.recent(SAME_ERROR_LINE):
            self._log.name_module(name)

    def on_tensorflow_module(self, name: str) -> None:
        # TensorFlow names the function only at the end of a long traceback.
        current = self._log.current
        if current and (not current.module or self._log.recent(SAME_ERROR_LINE)):
            self._log.name_module(f"a_inference_{name}__")

    def on_traceback(self) -> None:
        self._log.frames = []

    def on_frame(self, file: str, line: str) -> None:
        self._log.frames = [*self._log.frames[-MAX_ENTRIES:], Source(file, int(line))]

    on_ipython_frame = on_frame
