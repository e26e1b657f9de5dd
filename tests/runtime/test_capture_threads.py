"""A capture holds what its own block compiled, whatever else the process does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax._src import compiler

import hloscope


def square(rows):
    return jax.ShapeDtypeStruct((rows, rows), "float32")


def build(rows):
    jax.jit(lambda x: jnp.sin(x)).lower(square(rows)).compile()


def rows_of(analysis):
    return round((analysis.allocated_by_kind["argument"] / 4) ** 0.5)


@pytest.fixture(autouse=True)
def leaves_no_patch_behind():
    before = compiler.get_compile_options, threading.Thread.start
    yield
    assert (compiler.get_compile_options, threading.Thread.start) == before


def overlapping(tmp_path, work, arguments):
    """Both blocks are open before either works, and until both have."""
    barrier = threading.Barrier(2, timeout=60)

    def run(turn):
        with hloscope.capture(tmp_path) as captured:
            for now in range(2):
                barrier.wait()
                if now == turn:
                    work(arguments[turn])
            barrier.wait()
        return rows_of(captured.analysis)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_two_threads_do_not_mix(tmp_path):
    assert overlapping(tmp_path, build, [64, 256]) == [64, 256]


def test_two_threads_both_see_a_function_that_they_share(tmp_path):
    x = jnp.ones((64, 64))
    assert overlapping(tmp_path, jax.jit(lambda x: x @ x), [x, x]) == [64, 64]


def test_only_threads_that_the_block_starts_are_included(tmp_path):
    with ThreadPoolExecutor(1) as unrelated:
        unrelated.submit(int).result()
        with hloscope.capture(tmp_path) as captured, ThreadPoolExecutor(1) as own:
            unrelated.submit(build, 256).result()
            own.submit(build, 64).result()
    assert rows_of(captured.analysis) == 64


@pytest.mark.parametrize(("outer_rows", "inner_rows"), [(64, 256), (256, 64)])
def test_an_enclosing_capture_includes_the_inner_one(tmp_path, outer_rows, inner_rows):
    with hloscope.capture(tmp_path / "outer") as outer:
        with hloscope.capture(tmp_path / "inner") as inner:
            build(inner_rows)
        build(outer_rows)
    assert (rows_of(outer.analysis), rows_of(inner.analysis)) == (256, inner_rows)


def test_analyses_inside_a_capture_stay_apart(tmp_path):
    with hloscope.capture(tmp_path) as captured:
        assert rows_of(hloscope.compare(jnp.sin, square(256), steps=1)) == 256
        assert hloscope.trials(jnp.sin, square(256)).actual_bytes[1] == 256 * 256 * 4
        build(64)
    assert rows_of(captured.analysis) == 64
