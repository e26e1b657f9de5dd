"""Arrays of any size that take no memory, in place of the results of a computation that was skipped.

A stand-in is an ordinary JAX array on a read-only anonymous mapping. The system gives such a mapping no pages until
they are read, and nothing reads them: a program that takes a stand-in is skipped too, and a copy is another stand-in.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy

from hloscope.model.units import MIB
from hloscope.runtime.agent.recording import shape_text
from hloscope.runtime.jax.outline import size_of
from hloscope.runtime.jax.private import arrays

LARGE_ARRAY_BYTES = MIB
"""A smaller result of a skipped computation is made of real zeros, which the script may read."""
_MOST_REAL_BYTES = 512 * MIB
"""A model is made array by array, and each may be small enough to compute. This limits their total."""


class StandIns:
    def __init__(self, on_made_up: Callable[[], None], on_read: Callable[[str], None]) -> None:
        """`on_read` is given the shape of a stand-in that is about to be read, and must not return."""
        self._on_made_up, self._on_read = on_made_up, on_read
        self._mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._real_bytes = 0
        """This only grows until it reaches the limit, and is then counted anew."""
        self._is_full = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with arrays.before_reading(self._check_read), arrays.before_copying(self._copy):
            yield

    def __contains__(self, value: Any) -> bool:
        return bool(self._mappings) and arrays.address_of(value) in self._mappings

    def made_up(self, aval: Any, sharding: Any, is_committed: bool) -> Any:
        self._on_made_up()
        shard = self._mapped if size_of(aval) >= LARGE_ARRAY_BYTES else numpy.zeros
        return arrays.array_from(shard, aval, sharding, is_committed)

    def has_room_for(self, avals: Sequence[Any]) -> bool:
        """Says whether these arrays may be computed for real, and counts them if so."""
        added_bytes = sum(size for size in map(size_of, avals) if size >= LARGE_ARRAY_BYTES)
        if not added_bytes:
            return True
        if self._real_bytes + added_bytes > _MOST_REAL_BYTES and not self._is_full:
            self._real_bytes = sum(size_of(array) for array in jax.live_arrays() if array not in self)
            self._is_full = self._real_bytes > _MOST_REAL_BYTES / 2  # counting again and again would be slow
        has_room = self._real_bytes + added_bytes <= _MOST_REAL_BYTES
        self._real_bytes += added_bytes if has_room else 0
        return has_room

    def _mapped(self, shape: tuple[int, ...], dtype: Any) -> Any:
        mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE, mmap.PROT_READ)
        memory = numpy.ndarray(shape, dtype, mapping)
        self._mappings[memory.ctypes.data] = mapping
        return memory

    def _check_read(self, array: Any) -> None:
        if array in self:
            self._on_read(shape_text(str(array.dtype), array.shape))

    def _copy(self, values: Sequence[Any], aval: Any, sharding: Any, is_committed: bool) -> Any:
        if any(value in self for value in values) or not self.has_room_for([aval] * len(values)):
            return self.made_up(aval, sharding, is_committed)
        return None
