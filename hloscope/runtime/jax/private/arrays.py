"""Makes arrays from given memory, and watches what reads or copies an array."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from hloscope.runtime.agent.patching import patched
from hloscope.runtime.jax.private.missing import needed_for
from hloscope.runtime.jax.private.programs import WHOLE_SCRIPTS

_GET_BUFFER_SLOT = 1  # Py_bf_getbuffer, in Python's stable interface


def array_from(shard: Callable[[tuple[int, ...], Any], Any], aval: Any, sharding: Any, is_committed: bool) -> Any:
    """`shard` makes a NumPy array of a shape and a type, which serves for every device. A CPU does not copy it."""
    from jax._src import core, sharding_impls
    from jaxlib import xla_client

    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        placed = sharding_impls.physical_sharding(aval, sharding)
        return jax.random.wrap_key_data(
            array_from(shard, core.physical_aval(aval), placed, is_committed), impl=aval.dtype._impl
        )
    aval, devices = core.update_aval_with_sharding(aval, sharding), list(sharding._addressable_device_assignment)
    memory = shard(sharding.shard_shape(aval.shape), aval.dtype)
    return xla_client.batched_device_put(aval, sharding, [memory] * len(devices), devices, is_committed)


def stored_as(value: Any) -> Any:
    """Gives the abstract value of what holds an array in memory. It differs for random keys, which are integers."""
    from jax._src import core

    is_key = hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return core.physical_aval(core.ShapedArray(value.shape, value.dtype)) if is_key else value


def address_of(value: Any) -> int | None:
    """Gives the address of an array's first shard, or None for any other value."""
    from jax._src.array import ArrayImpl

    array = getattr(value, "_base_array", value)  # of a key
    if not isinstance(array, ArrayImpl) or array.is_deleted():
        return None
    return int(array._arrays[0].unsafe_buffer_pointer())


@contextlib.contextmanager
def before_reading(notice: Callable[[Any], None]) -> Iterator[None]:
    """Gives `notice` each array whose contents are about to go to NumPy or to another library."""
    with needed_for(*WHOLE_SCRIPTS):
        from jax._src.array import ArrayImpl

        value, export = ArrayImpl._value, ArrayImpl.__dlpack__

    def noticing(read: Any) -> Any:
        def wrapper(array: Any, *args: Any, **kwargs: Any) -> Any:
            notice(array)
            return read(array, *args, **kwargs)

        return wrapper

    with (
        patched(ArrayImpl, "_value", lambda _: property(noticing(value.__get__))),
        patched(ArrayImpl, "__dlpack__", lambda _: noticing(export)),
        _without_buffer_protocol(ArrayImpl),
    ):
        yield


@contextlib.contextmanager
def _without_buffer_protocol(kind: type) -> Iterator[None]:
    """NumPy reads a CPU's array through the buffer protocol, past all Python code. A GPU's array has no such thing.

    Python cannot remove a class's slot, so the pointer is looked up in the class's own memory, and cleared there.
    """
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    function = get_slot(kind, _GET_BUFFER_SLOT)
    words = (ctypes.c_void_p * (type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p))).from_address(id(kind))
    position = list(words).index(function)
    words[position] = None
    try:
        yield
    finally:
        words[position] = function


@contextlib.contextmanager
def before_copying(substitute: Callable[[Sequence[Any], Any, Any, bool], Any]) -> Iterator[None]:
    """Asks `substitute` before values go to devices. It gives the resulting array, or None to let the copy be made.

    It takes the values, and the result's abstract value, sharding, and whether that is committed.
    """
    with needed_for(*WHOLE_SCRIPTS):
        from jax._src import dispatch
        from jax._src.interpreters import pxla

        put, put_shards = dispatch._device_put_sharding_impl, pxla.batched_device_put

    def put_array(value: Any, aval: Any, place: Any, *args: Any, **kwargs: Any) -> Any:
        if address_of(value) is not None:  # anything else comes by way of `batched_device_put`
            is_device = isinstance(place, jax.Device)
            sharding = jax.device_put(0, place).sharding if is_device else place or value.sharding
            if (found := substitute([value], aval, sharding, place is not None or value.committed)) is not None:
                return found
        return put(value, aval, place, *args, **kwargs)

    def put_each(aval: Any, sharding: Any, xs: Any, devices: Any, committed: bool = True, **kwargs: Any) -> Any:
        found = substitute(xs, aval, sharding, committed)
        return put_shards(aval, sharding, xs, devices, committed, **kwargs) if found is None else found

    with (
        patched(dispatch, "_device_put_sharding_impl", lambda _: put_array),
        patched(pxla, "batched_device_put", lambda _: put_each),
    ):
        yield
