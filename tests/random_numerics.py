"""Small random programs for what float32 and smooth data cannot show: every type, ties, NaN, infinity and shardings.

Each makes a matrix of all pairs of rows, changes it entry by entry or row by row, and reduces it. The data are small
integers times a power of two, so a sum in float32 is exact in any order, and results must be equal to the last bit.
"""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

FLOATS = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
TYPES = [*FLOATS, "float16", "float64", "complex64", "bool", "int8", "int16", "int32", "int64", "uint8", "uint32"]


class Case(NamedTuple):
    function: object
    args: tuple
    dtype: numpy.dtype
    is_finite: bool
    name: str


def random_case(seed):
    rng, data = random.Random(seed), numpy.random.default_rng(seed)
    dtype = jnp.dtype(TYPES[seed % len(TYPES)])
    kind = "f" if jnp.issubdtype(dtype, jnp.floating) else dtype.kind.replace("u", "i")
    changes = [rng.choice(_allowed(_CHANGES, kind)) for _ in range(rng.randrange(3))]
    endings, axis = rng.sample(_allowed(_ENDINGS, kind), 2), rng.randrange(2)
    x, y = (data.integers(-2, 3, (rng.choice([36, 52, 68]), 2)).astype("float32") for _ in range(2))
    is_finite = kind != "f" or rng.random() < 0.7
    for _ in range(0 if is_finite else rng.choice([1, 3])):
        x[rng.randrange(len(x)), rng.randrange(2)] = rng.choice([numpy.nan, numpy.inf, -numpy.inf])
    # Products with these weights lie at the end of the type's range, where a part that is rounded alone is lost.
    limits = jnp.finfo(dtype if kind == "f" and dtype.itemsize < 4 and dtype != jnp.bfloat16 else "float16")
    extremes = [float(limits.smallest_subnormal), 2.0 ** (limits.maxexp - 3)] if kind == "f" else []
    weight = rng.choice([1.0, *extremes])

    def function(x, y, is_exact=False):
        pairs = lax.convert_element_type(x @ y.T / (4 if kind == "f" else 1), dtype)
        for name in changes:
            pairs = _CHANGES[name][1](pairs)
        weights = lax.convert_element_type(lax.stop_gradient(jnp.nan_to_num((x, y)[axis]).clip(-2, 2)) * weight, dtype)
        results = [_ENDINGS[name][1](pairs, axis, weights) for name in endings]
        if is_exact and kind == "f" and dtype.itemsize < 4:  # summed in float32, and rounded once
            wide = (_ENDINGS[name][1](pairs.astype("float32"), axis, weights.astype("float32")) for name in endings)
            return [exact.astype(result.dtype) for exact, result in zip(wide, results, strict=True)]
        return results

    is_sharded = rng.random() < 0.4 and is_finite  # on a CPU, XLA's maximum across devices drops a NaN
    args = tuple(_sharded(rng, each) if is_sharded else jnp.asarray(each) for each in (x, y))
    return Case(function, args, dtype, is_finite, f"seed {seed}: {dtype}, {changes}, {endings} along {axis}")


def _allowed(table, kind):
    return [name for name, (kinds, _) in table.items() if kind in kinds]


def _sharded(rng, array):
    mesh = Mesh(numpy.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    spec = rng.choice([(), ("a",), ("b",), (("a", "b"),), ("a", "b")])
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


_CHANGES = {
    "negate": ("fic", lax.neg),
    "relu": ("f", jax.nn.relu),
    "clip": ("fi", lambda p: lax.min(p, lax.full_like(p, 1))),
    "sort": ("fib", lambda p: lax.sort(p, dimension=1)),
    "cummax": ("fi", lambda p: lax.cummax(p, axis=1)),
    "reverse": ("ficb", lambda p: p[:, ::-1]),
    "mask": ("ficb", lambda p: lax.select(jnp.tri(*p.shape, dtype=bool), p, lax.full_like(p, 0))),
    "winners": ("fi", lambda p: lax.select(p == p.max(0), p, lax.full_like(p, 0))),
}
_ENDINGS = {
    "max": ("fib", lambda p, axis, w: p.max(axis)),
    "min": ("fib", lambda p, axis, w: p.min(axis)),
    "max of all": ("fib", lambda p, axis, w: p.max()),
    "argmax": ("fib", lambda p, axis, w: p.argmax(axis)),
    "any": ("ficb", lambda p, axis, w: p.any(axis)),
    "sum": ("ficb", lambda p, axis, w: p.astype("float32" if p.itemsize == 1 else p.dtype).sum(axis)),
    "product": ("ficb", lambda p, axis, w: lax.dot_general(p, w, (((axis,), (0,)), ((), ())))),
    "product of both": ("fic", lambda p, axis, w: lax.dot_general(p, p[:, :3], (((0,), (0,)), ((), ())))),
    "segments": ("ic", lambda p, axis, w: jax.ops.segment_sum(p, jnp.arange(len(p)) % 3, 3)),
    "picked": ("ficb", lambda p, axis, w: jnp.take_along_axis(p, jnp.arange(len(p))[:, None] * 7 % 30, 1)),
    "top": ("f", lambda p, axis, w: lax.top_k(p.astype("float32"), 2)[0]),
}
