"""Spells out the primitives whose entries depend on their own position, so that a part of them can be made alone.

Each becomes a vector of positions for each axis, and ops that work entry by entry. A loop then slices the vector.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy
from jax import lax
from jax.extend.random import threefry2x32_p


def expansion_of(equation: Any) -> Callable[..., Sequence[Any]] | None:
    params, aval = equation.params, equation.outvars[0].aval if equation.outvars else None
    if aval is None or equation.primitive.name not in ("iota", "random_bits") or any(aval.sharding.spec.partitions):
        return None
    if equation.primitive.name == "iota":
        return (lambda: [_positions(aval.shape, params["dimension"], aval.dtype)]) if aval.ndim > 1 else None
    key = equation.invars[0].aval
    is_plain = str(key.dtype) == "key<fry>" and not key.shape and params.get("num_streams", 1) == 1
    if (
        is_plain
        and aval.ndim
        and aval.size < 2**32
        and aval.dtype.itemsize <= 4
        and jax.config.jax_threefry_partitionable
    ):
        return (lambda key: [_bits(key, aval.shape, aval.dtype)]) if _draws_as_jax_does(aval.dtype) else None
    return None


def _positions(shape: tuple[int, ...], axis: int, dtype: Any) -> Any:
    return lax.broadcast_in_dim(lax.iota(dtype, shape[axis]), shape, (axis,))


def _bits(key: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """JAX's partitionable generator hashes the key with each entry's position in the flattened array."""
    terms = (_positions(shape, at, "uint32") * numpy.uint32(math.prod(shape[at + 1 :])) for at in range(len(shape)))
    low = functools.reduce(lax.add, terms)
    first, second = (lax.broadcast(word, shape) for word in jax.random.key_data(key))
    high_bits, low_bits = threefry2x32_p.bind(first, second, lax.full_like(first, 0), low + lax.full_like(first, 0))
    return lax.convert_element_type(high_bits ^ low_bits, dtype)


@functools.cache
def _draws_as_jax_does(dtype: Any) -> bool:
    """A JAX that changed its generator would otherwise get other draws in silence."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        key, shape = jax.random.key(1, impl="threefry2x32"), (2, 3)
        return bool(jax.jit(lambda key: (_bits(key, shape, dtype) == jax.random.bits(key, shape, dtype)).all())(key))
