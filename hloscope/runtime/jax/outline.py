"""What can be said of a program without compiling it, and of the arrays that lie beside it."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from hloscope.frameworks.base import JAX
from hloscope.frameworks.identify import framework_named
from hloscope.runtime.agent.resident.jax_arrays import devices_holding, local_bytes
from hloscope.runtime.jax.private.arrays import address_of, stored_as
from hloscope.runtime.jax.private.programs import Program


@dataclass(frozen=True)
class Outline:
    structure: str
    """A digest of the ops, their shapes and the donation. A second trace of the same step has the same one."""
    has_gradient: bool
    value_bytes: int
    """The sizes of all arguments and intermediate values together, as if none were ever freed."""


def outline_of(program: Program) -> Outline:
    digest, has_gradient = hashlib.blake2b(digest_size=8), False
    digest.update(repr((_local_shapes(program), program.donated)).encode())
    value_bytes = sum(size_of(each.aval) for each in (*program.jaxpr.jaxpr.constvars, *program.jaxpr.jaxpr.invars))
    is_backward = framework_named(JAX).is_backward
    for equation in _equations(program.jaxpr.jaxpr):
        avals = [result.aval for result in equation.outvars]
        digest.update(repr((equation.primitive.name, *map(_type_of, avals))).encode())
        value_bytes += sum(map(size_of, avals))
        has_gradient = has_gradient or is_backward(str(equation.source_info.name_stack))
    return Outline(digest.hexdigest(), has_gradient, value_bytes)


def _equations(jaxpr: Any) -> Iterator[Any]:
    waiting = [jaxpr]
    while waiting:
        for equation in waiting.pop().eqns:
            waiting += core.jaxprs_in_params(equation.params)
            yield equation


def size_of(value: Any) -> int:
    """Takes an array or an abstract value. A token has no size."""
    return int(math.prod(value.shape) * value.dtype.itemsize) if hasattr(value, "dtype") else 0


def _type_of(value: Any) -> tuple[tuple[int, ...], str]:
    return getattr(value, "shape", ()), str(getattr(value, "dtype", ""))


def _local_shapes(program: Program) -> list[tuple[tuple[int, ...], str]]:
    shapes = []
    for aval, sharding in zip(program.jaxpr.in_avals, program.in_shardings, strict=True):
        shape, dtype = _type_of(aval)
        shapes.append((sharding.shard_shape(shape) if isinstance(sharding, jax.sharding.Sharding) else shape, dtype))
    return shapes


def arrays_on(device: Any) -> list[Any]:
    """Gives one live array for each buffer in the device's own memory."""
    placed = (array for array in jax.live_arrays(device.platform) if device in devices_holding(array.sharding))
    # A whole array and its shard may both be listed, and then the whole one is kept.
    return list({address_of(array): array for array in sorted(placed, key=size_of)}.values())


def other_live_bytes(program: Program, device: Any) -> int:
    """The compiler is not told which arrays are the arguments, so each is taken to be a live array of its type."""
    arguments, total_bytes = Counter(_type_of(stored_as(aval)) for aval in program.jaxpr.in_avals), 0
    for array in sorted(arrays_on(device), key=local_bytes):
        if arguments[_type_of(array)]:
            arguments[_type_of(array)] -= 1
        else:
            total_bytes += local_bytes(array)
    return total_bytes
