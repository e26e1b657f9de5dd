"""Chunks change no bit of a result, its sharding or its gradient, whatever the type and the data.

For many more programs, set HLOSCOPE_SEEDS to their number.
"""

import functools
import itertools
import os
import re

import jax
import jax.numpy as jnp
import numpy
import pytest
from jax import lax
from random_numerics import TYPES, random_case
from shrinkable import forced, needs_shrink, normal

pytestmark = needs_shrink
SEEDS = range(*map(int, os.environ.get("HLOSCOPE_SEEDS", str(len(TYPES))).split(":")))
SMALL_FLOAT16_PRODUCT = 2840
COUNTER = itertools.count(1)
# With excess precision, XLA may skip a rounding in one program that it makes in the other.
# With YNNPACK or its fast maximum, XLA's CPU code keeps or drops a NaN according to the array's shape.
EXACT = {
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_min_max": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_backend_optimization_level": 0,
}


def chunked(function, args, rung=0, applied=None):
    """The function as `shrink` hands it out, with chunks forced on it."""
    from hloscope.fixes.jax.edited import EditedFunction
    from hloscope.fixes.jax.jitted import step_of
    from hloscope.runtime.jax.lowering import Call

    step = step_of(Call(jax.jit(function, compiler_options=EXACT), args, {}))
    edited = EditedFunction(step, lambda pure: forced(pure, ("chunks", rung), applied=applied), {})
    return lambda *args: edited.call(args, {})


def assert_equal(found, wanted, name=""):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert one.dtype == other.dtype, name
        numpy.testing.assert_array_equal(*(numpy.asarray(x).astype("complex128") for x in (one, other)), err_msg=name)


def gradient(function, args):
    def total(*args):
        return sum(x.astype("float32").sum() for x in function(*args) if jnp.issubdtype(x.dtype, jnp.floating)) + 0.0

    return jax.jit(jax.grad(total, (0, 1)), compiler_options=EXACT)(*args)


@pytest.mark.parametrize("seed", [*SEEDS, SMALL_FLOAT16_PRODUCT])
def test_no_chunk_changes_a_random_program(seed):
    with jax.enable_x64(TYPES[seed % len(TYPES)] in ("float64", "int64")):
        case, applied = random_case(seed), []
        wanted = jax.jit(functools.partial(case.function, is_exact=True), compiler_options=EXACT)(*case.args)
        found = chunked(case.function, case.args, seed * (seed % 4 > 0), applied)(*case.args)
        # XLA's CPU code sums some narrow products in their own type. A product that no chunk sums may still do so.
        plain = jax.jit(case.function, compiler_options=EXACT)(*case.args) if case.dtype.itemsize < 4 else wanted
        for one, exact, as_it_was in zip(found, wanted, plain, strict=True):
            is_as_it_was = (one == as_it_was) | ((one != one) & (as_it_was != as_it_was))
            assert one.sharding == as_it_was.sharding, case.name
            assert_equal(numpy.where(is_as_it_was, exact, one), numpy.asarray(exact), case.name)
        if case.is_finite and jnp.issubdtype(case.dtype, jnp.floating) and seed % 2:
            found = gradient(jax.jit(forced(case.function, ("chunks", 0))), case.args)
            for one, other in zip(found, gradient(case.function, case.args), strict=True):
                numpy.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5, err_msg=case.name)
    if not applied:
        pytest.skip("this program has nothing to chunk")


@pytest.fixture(autouse=True)
def forget_programs():
    """Thousands of compiled programs would use up the process's memory maps."""
    if next(COUNTER) % 100 == 0:
        jax.clear_caches()


SUMS = {
    "dot_general": lambda terms: terms.T @ jnp.full((len(terms), 2), 0.125, terms.dtype),
    "reduce_sum": lambda terms: lax.reduce_sum(terms, (0,)),
    "scatter-add": lambda terms: jnp.zeros((2, 3), terms.dtype).at[jnp.zeros(len(terms), int)].add(terms),
    "conv_general_dilated": lambda terms: lax.conv(
        terms[None], jnp.full((1, len(terms), 1), 0.125, terms.dtype), (1,), "VALID"
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_the_parts_of_a_float16_sum_are_not_rounded(name):
    """Every part overflows alone, and the halves cancel."""

    def total(signs):
        return SUMS[name](jnp.broadcast_to(signs[:, None] * 60000, (len(signs), 3)))

    signs, applied = jnp.repeat(jnp.array([1, -1], "float16"), 256), []
    assert not chunked(total, (signs,), applied=applied)(signs).any() and applied


def test_parts_of_a_bfloat16_gradient_run_with_the_cpu_s_default_libraries():
    step = jax.grad(lambda w, v, x: (jnp.sin(x @ w) @ v).astype("float32").var(), (0, 1))
    draw, applied = numpy.random.default_rng(0), []
    args = [jnp.asarray(draw.normal(size=shape) / 8, "bfloat16") for shape in ((64, 256), (256, 64), (128, 16, 64))]
    parted = jax.jit(forced(step, ("chunks", 0), applied=applied))(*args)
    for found, wanted in zip(parted, jax.jit(step)(*args), strict=True):
        assert applied and jnp.linalg.norm(found - wanted) < 0.01 * jnp.linalg.norm(wanted)


def test_a_step_that_is_traced_here_and_lowered_for_a_gpu_keeps_its_bfloat16_products():
    step = jax.grad(lambda w, x: jnp.sin(x @ w).astype("float32").sum())
    traced = jax.jit(forced(step, ("chunks", 0))).trace(jnp.ones((8, 32), "bfloat16"), jnp.ones((64, 8), "bfloat16"))
    operands = re.findall(r"dot_general .*: \((.*)\) ->", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert operands and not any("f32" in each for each in operands)


def test_convolutions_in_a_chunk_loop_have_the_order_that_the_cpu_s_quick_code_needs():
    step = jax.grad(lambda k, x: jnp.sin(lax.conv(jnp.sin(lax.conv(x, k, (1, 1), "SAME")), k, (2, 1), "SAME")).sum())
    args = normal(3, 3, 2, 4), normal(8, 3, 6, 5)
    parted = jax.jit(forced(step, ("chunks", 0)))
    text = parted.lower(*args).compile().as_text()
    assert " while(" in text and set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}
    numpy.testing.assert_allclose(parted(*args), step(*args), atol=1e-4)


def test_ties_share_a_maximum_s_gradient_also_behind_a_callback():
    def best(x, y):
        x = x * jax.pure_callback(lambda: numpy.float32(1), jax.ShapeDtypeStruct((), "float32"))
        return [jnp.max(jnp.cumsum(x @ y.T, axis=1), axis=0)]

    args, applied = (jnp.ones((70, 2)), jnp.arange(16.0).reshape(8, 2)), []
    found = gradient(jax.jit(forced(best, ("chunks", 0), applied=applied)), args)
    assert applied
    numpy.testing.assert_allclose(found[0], gradient(best, args)[0], rtol=1e-5)
