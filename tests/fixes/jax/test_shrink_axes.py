"""Every axis that a rule offers must give, part by part, what the op gives whole."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxpr_in_numpy import evaluated

pytest.importorskip("jax", minversion="0.10")

from hloscope.fixes.jax.ir.running import run  # noqa: E402
from hloscope.fixes.jax.ir.tracing import block_of  # noqa: E402
from hloscope.fixes.jax.parts.axes import RULES  # noqa: E402
from hloscope.fixes.jax.parts.loops import in_chunks  # noqa: E402
from hloscope.fixes.jax.parts.nested_axes import axes_of, most_parts  # noqa: E402
from hloscope.fixes.jax.parts.regions import ChunkRegion  # noqa: E402
from hloscope.fixes.jax.parts.without_rule import REASONS  # noqa: E402

X = np.random.default_rng(0).standard_normal((5, 4, 4)).astype("float32")
OUTSIDE = np.array([3, -9, 0, 7, 3])


def keys(implementation="threefry2x32"):
    return jax.random.split(jax.random.key(0, impl=implementation), 5)


def rollout(x):
    def body(carry, row):
        count, state = carry
        return (count + 1, jnp.tanh(state @ X[0]) + row * X[:, 0]), state

    return lax.scan(body, (0, x[:, 0]), x.swapaxes(0, 1))


def layers(ws, x, shared=X[1]):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w @ shared), None), x, ws)[0]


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
    "while, under vmap": jax.vmap(lambda x: lax.while_loop(lambda c: c.max() < 9, lambda c: abs(c) * 2, x)),
    "scan, with sums": lambda x: jax.grad(lambda ws: layers(ws, x).sum())(x[:3]),
    "scan, with a shared weight": lambda x: jax.grad(lambda w: layers(x[:3], x, w).sum())(x[0]),
    "scan, in reverse": lambda x: lax.scan(lambda _, row: (None, row * 2), None, x, reverse=True),
    "cond, with sums": lambda x: lax.cond(x[0, 0, 0] > 0, lambda: (x, (x * x).sum(0)), lambda: (x + 1, X[0])),
    "reshape, transposing": lambda x: lax.reshape(x, (4, 20), (1, 0, 2)),
    "reshape, merging": lambda x: x.reshape(10, 8),
    "reduce": lambda x: lax.reduce((x, x + 1), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (1,)),
    "reduce_window": lambda x: lax.reduce_window(x, 1.0, lax.mul, (1, 2, 2), (1, 1, 1), "VALID"),
    "approx_top_k": lambda x: lax.approx_max_k(x, 2),
    "gather, out of bounds": lambda x: x.at[OUTSIDE, :, OUTSIDE].get(mode="fill", fill_value=7),
    "gather, clipped": lambda x: x.astype("float16").at[OUTSIDE].get(mode="clip"),
    "scatter-add, out of bounds": lambda x: x.at[OUTSIDE, 1].add(x[:, 0]),
    "cond, for a diagonal": lambda x: jnp.diagonal(x[0]),
    "scatter-max": lambda x: x.at[:, jnp.array([2, 0, 2])].max(x[:, :3]),
    "random_seed": lambda x: jax.vmap(jax.random.key)(jnp.arange(5)),
    "random_gamma": lambda x: jax.vmap(jax.random.gamma)(keys(), 1 + x[:, 0] ** 2),
    "threefry2x32": lambda x: jax.random.bits(jax.random.key(3), (5, 4), "uint16"),
    "lu_pivots_to_permutation": lambda x: lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(x)[1], 4),
    "triangular_solve": lambda x: jnp.linalg.solve(x, x),
    "tridiagonal_solve": lambda x: lax.linalg.tridiagonal_solve(x[:, 0], 9 + x[:, 1], x[:, 2], x),
    "hessenberg": lax.linalg.hessenberg,
    "polygamma": lambda x: lax.polygamma(1.0, 1 + x * x),
    "conv_general_dilated, plain": lambda x: lax.conv(x, x[:2], (1,), "SAME"),
    "conv_general_dilated, with batch groups": lambda x: lax.conv_general_dilated(
        x[:4], x[:4, :, :2], (1,), "SAME", batch_group_count=2
    ),
    "conv_general_dilated": lambda x: lax.conv_general_dilated(x, x[:2, :2], (1,), "SAME", feature_group_count=2),
}


def plain(array):
    return np.asarray(jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_parts_make_the_whole(name):
    wanted, block, checked = jax.tree.leaves(CASES[name](jnp.asarray(X))), block_of(jax.make_jaxpr(CASES[name])(X)), 0
    for op in block.ops:
        is_named = op.name == name.partition(",")[0]
        for axis in axes_of(op) if is_named or op.name.startswith("random") else ():
            pieces = most_parts(op, axis)
            for groups in (1, 2) if pieces % 4 == 0 and not axis.needs_neighbours else (1,):
                looped = in_chunks(ChunkRegion(block, {op: axis}, frozenset(), groups, pieces // groups), 2)
                for found, whole in zip(evaluated(lambda x: run(looped, x), X), wanted, strict=True):  # noqa: B023
                    np.testing.assert_allclose(plain(found), plain(whole), atol=1e-4, rtol=1e-4)
            checked += is_named and ("add" in axis.outputs or "with s" not in name)
    assert checked


@pytest.mark.slow
def test_every_primitive_has_a_rule_or_a_reason_for_none():
    """A new process has only JAX's own primitives, and none of another library's."""
    code = "import gc, jax, jax.nn, jax.scipy.special, jax.extend.core as core\n"
    code += "print(*(each.name for each in gc.get_objects() if isinstance(each, core.Primitive)))"
    names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert len(names) > 200 and RULES.keys().isdisjoint(REASONS)
    assert sorted(set(names) - RULES.keys() - REASONS.keys()) == []


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("scan", lambda x: lax.scan(lambda c, _: (c - c.mean(), None), x, length=2)),
        ("scan", lambda x: lax.scan(lambda c, _: (c + c.T, None), x[0], length=2)),
        ("scan", lambda x: lax.scan(lambda c, _: (c / c.sum(), None), x.ravel(), length=2)),
        ("scan", lambda x: lax.scan(lambda c, _: (c * 2, (c[0] @ c[0].T).sum() + c.sum() ** 2), x, length=2)),
        ("while", lambda x: lax.while_loop(lambda c: c.max() < 9, lambda c: c * 2, x)),
        ("random_bits", lambda x: jax.vmap(lambda key: jax.random.bits(key, (5,)))(keys("rbg"))),
        ("random_bits", lambda x: jax.random.bits(jax.random.key(0, impl="rbg"), (5, 4))),
    ],
)
def test_an_op_that_mixes_entries_has_no_axis(name, function):
    (op,) = [op for op in block_of(jax.make_jaxpr(function)(X)).ops if op.name == name]
    assert [axis for axis in axes_of(op) if "carry" not in axis.outputs] == []
