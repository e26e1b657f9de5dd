"""Measures JAX under `disable_jit`, after every primitive.

A device's peak statistic cannot be reset and includes autotuning, so the bytes in use are sampled instead, while the
op's operands and results are all still alive. Scratch that an op takes and returns within itself is not seen.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core, source_info_util

from .patching import is_users, patched, users_line
from .recording import Recorder, shape_text


def argument_shapes(arguments: Any) -> list[str]:
    leaves = [
        leaf for leaf in jax.tree_util.tree_leaves(arguments) if hasattr(leaf, "dtype") and hasattr(leaf, "shape")
    ]
    return [shape_text(str(leaf.dtype), leaf.shape) for leaf in leaves]


def is_tracing(arguments: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree_util.tree_leaves(arguments))


class JaxRecorder(Recorder):
    def __init__(self, whole_process: bool) -> None:
        """Unless `whole_process`, arrays that were there before a step count only if the step uses them."""
        self._whole_process = whole_process
        self._known: dict[int, tuple[Any, object]] = {}
        self._sizes: dict[object, list[int]] = {}
        """Each buffer has its bytes here, and the number of arrays that share it."""
        self._earlier: set[object] = set()
        self._counted_bytes = self._baseline_bytes = 0
        self._is_sampling = False
        super().__init__()

    def begin(self, arguments: list[Any]) -> None:
        super().begin(arguments)
        if arguments and not self._whole_process:
            self._refresh(())
            self._earlier, self._baseline_bytes = set(self._sizes), self._in_use()
            super().begin(arguments)
            self._use(jax.tree_util.tree_leaves(arguments))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        primitive = getattr(core, "Primitive", None) or jax.core.Primitive
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(primitive, "bind", self._sampling))
            stack.enter_context(patched(jax.lax, "cond", functools.partial(self._noting, bool)))
            stack.enter_context(patched(jax.lax, "switch", functools.partial(self._noting, int)))
            yield

    def _noting(self, kind: type, original: Any) -> Any:
        @functools.wraps(original)
        def branch(*args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(Exception):  # a batched predicate picks no one branch
                choice = kind(args[0])
                self.took(f"{str(choice).lower()} branch" if kind is bool else f"branch {choice}")
            return original(*args, **kwargs)

        return branch

    def _sampling(self, original: Any) -> Any:
        def bind(primitive: Any, *args: Any, **params: Any) -> Any:
            result = original(primitive, *args, **params)
            results = result if isinstance(result, (list, tuple)) else [result]
            if results and not self._is_sampling and not any(isinstance(r, jax.core.Tracer) for r in results):
                self._is_sampling = True
                try:
                    self._use(args)
                    self._refresh(results)
                    self.ran(*_origin(primitive.name), self._in_use() - self._baseline_bytes)
                finally:
                    self._is_sampling = False
            return result

        return bind

    def _use(self, arrays: Any) -> None:
        for array in arrays if self._earlier else ():
            key = self._known.get(id(array), (None, None))[1]
            if key in self._earlier and key in self._sizes:
                self._earlier.remove(key)
                self.resident_bytes += self._sizes[key][0]

    def _refresh(self, results: Any) -> None:
        jax.block_until_ready(results)
        live = {id(array): array for array in jax.live_arrays()}
        for identity, (reference, key) in list(self._known.items()):
            if live.get(identity, self) is not reference():
                del self._known[identity]
                self._sizes[key][1] -= 1
                if not self._sizes[key][1]:
                    self._counted_bytes -= self._sizes.pop(key)[0]
                    self._earlier.discard(key)
                    self.freed(key)
        for identity in live.keys() - self._known.keys():
            array = live[identity]
            # An array on several devices has no one pointer. Its shards are listed too, or made on demand.
            is_single = len(array.sharding.device_set) == 1
            key = array.unsafe_buffer_pointer() if is_single else array.addressable_data(0).unsafe_buffer_pointer()
            self._known[identity] = (weakref.ref(array), key)
            if key not in self._sizes:
                is_first = jax.local_devices()[0] in array.sharding.device_set
                size_bytes = (array if is_single else array.addressable_data(0)).nbytes if is_first else 0
                self._sizes[key] = [size_bytes, 0]
                self._counted_bytes += size_bytes
                self.made(key, size_bytes, shape_text(str(array.dtype), array.shape))
            self._sizes[key][1] += 1

    def _in_use(self) -> int:
        statistics = jax.local_devices()[0].memory_stats() or {}
        self.method = "allocator" if "bytes_in_use" in statistics else "live arrays"
        return int(statistics.get("bytes_in_use", self._counted_bytes))


def _origin(primitive: str) -> tuple[str, tuple[str, int] | None]:
    """Returns the running op's name and the user's line. A backward op runs under its forward op's traceback."""
    current = source_info_util.current()
    name = f"{current.name_stack}/{primitive}".lstrip("/")
    for frame in current.traceback.frames if current.traceback else ():
        if is_users(frame.file_name):
            return name, (frame.file_name, frame.line_num)
    return name, users_line()
