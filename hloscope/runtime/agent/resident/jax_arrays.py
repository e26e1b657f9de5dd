"""JAX's arrays. JAX lists them itself and keeps the stack that made each, so nothing is recorded as they are made."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .. import jax_private
from ..patching import is_users
from .census import Call, Piece


def devices_holding(sharding: Any) -> list[Any]:
    """Lists this process's devices that have a part of an array in their own memory, as opposed to the host's."""
    kind = getattr(sharding, "memory_kind", None)
    return [device for device in sharding.addressable_devices if kind is None or kind == device.default_memory().kind]


def local_bytes(array: Any) -> int:
    return int(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize)


def _address(shard: Any) -> int | None:
    """An array that is not computed yet has none, since asking could wait for it."""
    try:
        return int(shard.unsafe_buffer_pointer()) if not shard.is_deleted() and shard.is_ready() else None
    except Exception:  # the computation has failed, or the back end tells no addresses
        return None


class Arrays:
    def __init__(self) -> None:
        self.types = (jax_private.array_class(),)
        self._lines: dict[int, tuple[str, int] | None] = {}

    def pieces(self, held: list[Any], call: Call) -> Iterator[tuple[Any, Piece, bool]]:
        """Yields the held arrays first, since a shard may be listed beside its whole array."""
        if not jax_private.has_started():  # TensorFlow imports JAX, and asking for arrays would claim the GPU
            return
        arguments, results = (self._ids(each) for each in call)
        platform = jax.default_backend()
        layouts: dict[Any, Any] = {}
        buffers: dict[int, int] = {}
        for key, array in {id(array): array for array in (*held, *jax.live_arrays())}.items():
            # A donated argument is deleted by now, but was there before the call.
            if key not in arguments and (key in results or array.is_deleted()):
                continue
            sharding, dtype = array.sharding, array.dtype
            layout = (id(sharding), array.shape)
            if layout not in layouts:
                names = {d: f"{platform}:{d.id}" for d in devices_holding(sharding) if d.platform == platform}
                layouts[layout] = names, sharding.shard_shape(array.shape)
            names, dimensions = layouts[layout]
            size_bytes, line = math.prod(dimensions) * dtype.itemsize, self._line(array.traceback)
            shards = {device: shard for shard in jax_private.shards_of(array) for device in shard.sharding.device_set}
            for device, name in names.items():
                shard = shards[device]
                buffer = buffers.setdefault(id(shard), _address(shard) or id(shard))
                piece = Piece(name, buffer, size_bytes, dtype, dimensions, line)
                yield array, piece, key in arguments

    def _ids(self, tree: Any) -> set[int]:
        return {id(jax_private.without_key_type(leaf)) for leaf in jax.tree_util.tree_leaves(tree)}

    def _line(self, traceback: Any) -> tuple[str, int] | None:
        if traceback is None:
            return None
        key = hash(traceback)
        if key not in self._lines:
            lines = ((frame.file_name, frame.line_num) for frame in traceback.frames if is_users(frame.file_name))
            self._lines[key] = next(lines, None)
        return self._lines[key]


@contextlib.contextmanager
def noticing_calls(notice: Callable[..., None]) -> Iterator[None]:
    """Gives `notice` the name, arguments and results of each call of a jitted function that is not JAX's own."""
    users: set[str] = set()

    def after_fast_call(function: Any, args: Any, kwargs: Any, results: Any) -> None:
        if not str(getattr(function, "__module__", "")).startswith("jax."):
            name = getattr(function, "__name__", None) or _partials_name(function)
            users.add(name)
            notice(name, (args, kwargs), results)

    def before_slow_call(module_name: str, args: Any) -> None:
        name = module_name[4:].rstrip(")") if module_name.startswith(("jit_", "jit(")) else module_name
        if name in users or not _is_jaxs_own(name):
            notice(name, args)

    with contextlib.ExitStack() as stack:
        jax_private.on_each_call(stack, after_fast_call, before_slow_call)
        yield


def _partials_name(function: Any) -> str:
    return str(getattr(getattr(getattr(function, "__wrapped__", None), "func", None), "__name__", "compiled"))


@functools.lru_cache(maxsize=4096)
def _is_jaxs_own(name: str) -> bool:
    """An executable does not know its function, so an operation outside `jit` is told by its name."""
    spaces = map(vars, (jax.numpy, jax.lax, jax.random, jax.nn))
    return name.startswith("_") or any(name in space or f"{name}_p" in space for space in spaces)
