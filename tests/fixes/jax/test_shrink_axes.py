"""Every axis that a rule offers must give, part by part, what the op gives whole."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

pytest.importorskip("jax", minversion="0.10")

from hloscope.fixes.jax.nested_axes import apply_to_part, axes_of  # noqa: E402
from hloscope.fixes.jax.tracing import apply, block_of  # noqa: E402

X = np.random.default_rng(0).standard_normal((5, 4, 4)).astype("float32")
JOIN = {"add": np.add, "max": np.maximum, "min": np.minimum}


def keys(implementation="threefry2x32"):
    return jax.random.split(jax.random.key(0, impl=implementation), 5)


def rollout(x):
    def body(carry, row):
        count, state = carry
        return (count + 1, jnp.tanh(state @ X[0]) + row * X[:, 0]), state

    return lax.scan(body, (0, x[:, 0]), x.swapaxes(0, 1))


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2), (1, 1, 2), "VALID").sum()


def draw(key):
    return jax.random.bits(jax.random.fold_in(jax.random.split(key)[0], 1), (5,))


CASES = {
    "scan": rollout,
    "while": lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 2), (0, x)),
    "cond": lambda x: lax.cond(x[0, 0, 0] > 0, lambda x: x.sum(1), lambda x: jax.vmap(jnp.diag)(x), x),
    "random_bits": lambda x: jax.vmap(draw)(keys()),
    "random_wrap": lambda x: jax.vmap(draw)(jax.random.key_data(keys())),
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(x, jnp.uint8),
    "fft": jnp.fft.rfft,
    "lu": lax.linalg.lu,
    "eigh": lax.linalg.eigh,
    "qr": lax.linalg.qr,
    "svd": lax.linalg.svd,
    "reduce_window_max": pooled,
    "select_and_scatter_add": jax.grad(pooled),
    "stack": lambda x: lax.stack([x, x + 1], axis=1),
    "unstack": lambda x: lax.unstack(x, axis=1),
    "tile": lambda x: lax.tile(x, (1, 2, 1)),
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (3, 1, 0), (5, 2, 4)),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, x[:, :2] + 1, (3, 1, 0)),
    "scatter": lambda x: x.at[:, jnp.array([2, 0])].set(x[:, :2] + 1),
    "scatter-add": lambda x: x.at[jnp.array([2, 0, 2])].add(x[:3]),
    "gather": lambda x: jax.vmap(lambda x, rows: x[rows])(x, np.arange(10).reshape(5, 2) % 4),
    "reshape": lambda x: (x.reshape(5, 2, 2, 4), x.reshape(4, 5, 4)),
    "pad": lambda x: lax.pad(x, 1.0, ((0, 0, 0), (1, -1, 0), (0, 0, 1))),
    "top_k": lambda x: lax.top_k(x, 2),
    "iota": lambda x: lax.iota("bfloat16", 700),
    "conv_general_dilated": lambda x: lax.conv_general_dilated(x, x[:2, :2], (1,), "SAME", feature_group_count=2),
}


def ops_with_arguments(function):
    block = block_of(jax.make_jaxpr(function)(X))
    held = {block.inputs[0]: jnp.asarray(X)}
    for op in block.ops:
        arguments = [jnp.asarray(value.constant) if value.is_constant else held[value] for value in op.inputs]
        results = apply(op, arguments)
        held.update(zip(op.outputs, results, strict=True))
        yield op, arguments, results


def plain(array):
    return np.asarray(jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array)


def in_two_parts(op, axis, arguments):
    pairs = zip((*op.inputs, *op.outputs), (*axis.inputs, *axis.outputs), strict=True)
    length = next(value.shape[at] for value, at in pairs if at is not None)

    def part(start, size):
        given = zip(arguments, axis.inputs, strict=True)
        sliced = [x if at is None else lax.slice_in_dim(x, start, start + size, axis=at) for x, at in given]
        return map(plain, apply_to_part(op, axis, sliced, start, size))

    for first, second, at in zip(part(0, 1), part(1, length - 1), axis.outputs, strict=True):
        join = functools.partial(np.append, axis=at) if at is not None else JOIN.get(axis.combine, lambda a, b: b)
        yield join(first, second)


@pytest.mark.parametrize("name", CASES)
def test_parts_make_the_whole(name):
    checked = 0
    for op, arguments, results in ops_with_arguments(CASES[name]):
        for axis in axes_of(op) if op.name == name or op.name.startswith("random") else ():
            for joined, whole in zip(in_two_parts(op, axis, arguments), results, strict=True):
                np.testing.assert_allclose(joined, plain(whole), atol=1e-5, rtol=0)
            checked += op.name == name
    assert checked


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("scan", lambda x: lax.scan(lambda c, _: (c - c.mean(), None), x, length=2)),
        ("scan", lambda x: lax.scan(lambda c, _: (c + c.T, None), x[0], length=2)),
        ("while", lambda x: lax.while_loop(lambda c: c.max() < 9, lambda c: c * 2, x)),
        ("random_bits", lambda x: jax.vmap(lambda key: jax.random.bits(key, (5,)))(keys("rbg"))),
        ("random_bits", lambda x: jax.random.bits(jax.random.key(0), (5, 4))),
    ],
)
def test_an_op_that_mixes_entries_has_no_axis(name, function):
    (op,) = [op for op in block_of(jax.make_jaxpr(function)(X)).ops if op.name == name]
    assert axes_of(op) == []
