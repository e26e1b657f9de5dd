"""`analyze`, `compare` and `capture` with real JAX, in a process that has compiled before."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from samples import MIB

import hloscope


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def running_sum(x, ws):
    total = jnp.zeros_like(x)
    for w in ws:
        total = total + jnp.tanh(x @ w)
    return total


SUM_LINE = running_sum.__code__.co_firstlineno + 3


@pytest.fixture(autouse=True)
def has_compiled():
    jnp.ones(3).sum()


def test_a_program_far_too_large_to_run_agrees_with_jax_own_figures():
    """With twice the rows, the CPU compiler of JAX 0.12.1 crashes."""
    arguments, environment = (f32(1 << 25, 1024), [f32(1024, 1024)] * 16), dict(os.environ)
    analysis = hloscope.analyze(running_sum, *arguments)
    own = jax.jit(running_sum).lower(*arguments).compile().memory_analysis()
    assert analysis.allocated_by_kind["temporary"] == own.temp_size_in_bytes > 1 << 40
    assert analysis.allocated_by_kind["argument"] == own.argument_size_in_bytes
    assert (analysis.findings[0].cause, analysis.findings[0].sources[0]) == ("fusion_fan_in", (__file__, SUM_LINE))
    assert dict(os.environ) == environment


def causes(fn, *args):
    return [finding.cause for finding in hloscope.analyze(fn, *args).findings]


def test_no_advice_that_the_user_cannot_follow():
    assert "loop_copy" not in causes(lambda key: jax.random.bernoulli(key, 0.5, (1024, 1024)), jax.random.key(0))
    assert "sequential_loop" not in causes(lambda a, b: jnp.linalg.solve(a, b), f32(600, 600), f32(600))
    assert causes(lambda x, w: x @ w, f32(4096, 128), f32(128, 128)) == []  # donating x would save nothing


@pytest.mark.parametrize(
    ("conditionals", "advice", "lever"), [(1, "Split the batch", "chunk"), (3, "Checkpoint every branch", "recompute")]
)
def test_a_checkpoint_is_advised_only_where_it_helps(conditionals, advice, lever):
    def loss(w, x, use):
        for _ in range(conditionals):
            x = jax.lax.cond(use, lambda x: jnp.sin(jnp.sin(jnp.sin(x @ w) @ w) @ w), lambda x: x * 0.5, x)
        return jnp.mean(x**2)

    analysis = hloscope.analyze(jax.grad(loss), f32(128, 128), f32(4096, 128), True)
    first = analysis.findings[0]
    assert [each.lever for each in hloscope.fit(analysis, budget="4MiB").levers if each.how == first.remedy] == [lever]
    assert first.cause == "cond_residuals" and advice in first.remedy
    assert first.saving_bytes > first.bytes / 2


def test_saving_is_predicted_for_a_switch():
    def step(wrap):
        def loss(w, x, index):
            deep = [lambda x, n=n: functools.reduce(lambda h, _: jnp.sin(h @ w), range(n), x) for n in (4, 3)]
            for _ in range(3):
                x = jax.lax.switch(index, [*map(wrap, deep), lambda x: x * 0.5], x)
            return jnp.mean(x**2)

        return hloscope.analyze(jax.grad(loss), f32(128, 128), f32(4096, 128), 0)

    plain, fixed = step(lambda branch: branch), step(jax.checkpoint)
    assert plain.findings[0].cause == "cond_residuals"
    assert plain.findings[0].saving_bytes == pytest.approx(plain.allocated_bytes - fixed.allocated_bytes, rel=0.4)


def test_jit_options_and_lowered_functions_are_respected():
    jitted = jax.jit(lambda x, power: x**power, static_argnames="power", donate_argnums=0)
    assert hloscope.analyze(jitted, f32(1024), power=3).allocated_by_kind["output"] == 0
    assert hloscope.analyze(jitted.lower(f32(1024), power=3)).allocated_by_kind["argument"] == 4096


@pytest.mark.slow
def test_persistent_cache_does_not_hide_the_plan(tmp_path):
    script = (
        "import jax, hloscope\nf = lambda x: x @ x\nx = jax.numpy.ones((8, 8))\njax.jit(f)(x)\n"
        "assert hloscope.analyze(f, x).peak_bytes and jax.config.jax_enable_compilation_cache"
    )
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | cache).returncode == 0
    assert list(tmp_path.iterdir())


def test_compare_counts_only_the_functions_own_arrays(tmp_path):
    bystander, bind = jnp.ones((4096, 1024)), jax.extend.core.Primitive.bind
    analysis = hloscope.compare(running_sum, f32(4096, 64), [f32(64, 64)] * 8, steps=2)
    expected_bytes = 4 * MIB + 8 * 64 * 64 * 4  # x, the sum, a term and one more, and the weights
    assert [step.peak_bytes for step in analysis.eager.steps] == [pytest.approx(expected_bytes, abs=64)] * 2
    assert (analysis.eager.kind, analysis.verdict) == ("measured", "inflated")
    assert analysis.findings[0].excess_bytes >= 4 * MIB
    assert f"{__file__}:{SUM_LINE}" in set(analysis.eager_timeline.source)
    assert jax.extend.core.Primitive.bind is bind and bystander.size
    analysis.save(tmp_path / "kept")
    assert hloscope.load(tmp_path / "kept").eager == analysis.eager


def test_eager_running_out_of_memory_is_a_result():
    analysis = hloscope.compare(lambda x: jnp.broadcast_to(x, (1 << 40, 1024))[:4].sum(), jnp.ones(1024), steps=1)
    assert analysis.eager.out_of_memory and analysis.allocated_bytes < MIB
    assert "Eager mode ran out of memory" in " ".join(repr(analysis).split())


def test_capture_sees_a_function_that_was_compiled_before(tmp_path):
    step, arguments = jax.jit(running_sum), (jnp.ones((512, 64)), [jnp.ones((64, 64))] * 8)
    step(*arguments)
    with hloscope.capture(tmp_path) as captured:
        step(*arguments)
    assert captured.analysis.module == "jit_running_sum"
    files = set(tmp_path.rglob("*"))
    jax.jit(lambda x: x * 3)(1.0)
    assert set(tmp_path.rglob("*")) == files


def test_capture_is_never_silently_empty_and_keeps_the_dump_of_a_failure(tmp_path):
    with pytest.raises(hloscope.HloscopeError, match="compiled nothing"), hloscope.capture(tmp_path):
        pass
    with pytest.raises(ZeroDivisionError), hloscope.capture(tmp_path) as captured:
        jax.jit(jnp.sin)(jnp.ones(7)), 1 / 0
    assert captured.analysis.allocated_bytes > 0


def test_untraceable_function_gets_a_clear_error():
    with pytest.raises(hloscope.HloscopeError, match="cannot be compiled.*TracerBoolConversionError"):
        hloscope.analyze(lambda x: x if x.sum() > 0 else -x, jnp.ones(3))
    with pytest.raises(hloscope.HloscopeError, match="expected a function"):
        hloscope.analyze("dump/dir")


def test_missing_framework_names_its_install_command(monkeypatch):
    for name in ("jax", "tensorflow"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(hloscope.HloscopeError, match="pip install jax"):
        hloscope.analyze(lambda x: x, 1.0)


@pytest.mark.slow
def test_keras_on_jax_matches_fit_and_is_left_alone(tmp_path):
    script = f"""
import keras, numpy, hloscope
model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(256, "gelu"), keras.layers.Dense(1)])
model.compile("adam", "mse", metrics=["mae"])
x = numpy.ones((512, 32), "float32")
analysis = hloscope.compare(model, x, x[:, :1], steps=1)
assert not model.optimizer.built and analysis.eager.kind == "measured"
with hloscope.capture({str(tmp_path)!r}) as captured:
    model.fit(x, x[:, :1], batch_size=512, verbose=0)
assert captured.analysis.allocated_bytes == analysis.allocated_bytes
"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"KERAS_BACKEND": "jax"}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
