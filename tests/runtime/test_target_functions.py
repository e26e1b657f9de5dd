"""`hloscope.target` with functions, against XLA's real GPU compiler. The tests share one child for each target."""

import gc
import os
import subprocess
import sys
import threading
from dataclasses import replace
from importlib.util import find_spec

import numpy
import pytest
from samples import SAMPLES

import hloscope
from hloscope import HloscopeError
from hloscope.api.targets import current_target
from hloscope.runtime.targets.names import target_named
from hloscope.runtime.trials import _rematerialisation

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.skipif(not find_spec("jax_plugins"), reason="needs the gpu extra")
CARD = "h100"
SQUARE = jax.ShapeDtypeStruct((256, 256), "float32")


def step(w, x):
    return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)


def xla_total(lowered):
    memory = lowered.compile({"xla_gpu_enable_triton_gemm": False}).memory_analysis()
    boundary = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return boundary + memory.temp_size_in_bytes


def without_constants(analysis):
    return analysis.allocated_bytes - analysis.allocated_by_kind["constant"]


def test_targets_nest_and_hold_in_one_thread():
    seen = []
    with hloscope.target("l4"):
        with hloscope.target("h100x8") as devices:
            assert (current_target().name, len(devices)) == ("h100x8", 8)
        thread = threading.Thread(target=lambda: seen.append(current_target()))
        thread.start()
        thread.join()
        assert current_target().name == "l4"
    assert seen == [None]
    assert current_target() is None


def test_a_jitted_function_of_real_arrays_has_xlas_total():
    with hloscope.target(CARD) as devices:
        analysis = hloscope.analyze(jax.jit(step, donate_argnums=0), jnp.ones((256, 256)), numpy.ones((256, 256), "f"))
        on_card = jax.sharding.make_single_device_sharding(devices[0])
    assert (analysis.target, analysis.backend, analysis.framework) == (CARD, "gpu", "jax")
    lowered = jax.jit(step, donate_argnums=0, in_shardings=on_card).lower(SQUARE, SQUARE)
    assert without_constants(analysis) == xla_total(lowered)
    assert hloscope.analyze(step, SQUARE, SQUARE).backend == "cpu"


def test_eight_devices_have_xlas_total():
    with hloscope.target("h100x8") as devices:
        rows = jax.NamedSharding(jax.sharding.Mesh(numpy.array(devices), ("rows",)), jax.P("rows"))
        shape = SQUARE.update(sharding=rows)
        analysis = hloscope.analyze(step, shape, shape)
    assert analysis.allocated_by_kind["argument"] == 2 * 256 * 256 * 4 // 8
    assert without_constants(analysis) == xla_total(jax.jit(step).lower(shape, shape))
    with hloscope.target(CARD), pytest.raises(HloscopeError, match="sharded over 8 devices, and h100 has 1"):
        hloscope.analyze(step, shape, shape)
    with hloscope.target("h100x8"), pytest.raises(HloscopeError, match="nothing can run op by op"):
        hloscope.compare(lambda x: x, shape)


def test_local_arrays_go_where_the_jit_shards_them():
    local = jax.device_put(numpy.ones((256, 256), "f"), jax.devices()[0])
    with hloscope.target("h100x8") as devices:
        rows = jax.NamedSharding(jax.sharding.Mesh(devices, ("rows",)), jax.P("rows"))
        sharded, whole = hloscope.analyze(jax.jit(jnp.sin, in_shardings=rows), local), hloscope.analyze(jnp.sin, local)
    assert (sharded.allocated_by_kind["argument"], whole.allocated_by_kind["argument"]) == (32 << 10, 256 << 10)
    assert "This program uses 1 of h100x8's 8 devices." in whole.notes


def test_the_largest_sharded_batch_is_a_multiple_of_the_shards():
    with hloscope.target("h100x8") as devices:
        rows = jax.NamedSharding(jax.sharding.Mesh(devices, ("rows",)), jax.P("rows"))
        answer = hloscope.fit(jnp.sin, jax.ShapeDtypeStruct((16, 1 << 18), "float32", sharding=rows), budget="21MiB")
    assert (answer.batch, answer.max_batch) == (16, 80)


def test_linear_algebra_and_callbacks_are_lowered_for_the_gpu():
    def factor(x):
        jax.debug.print("{}", x[0, 0])
        return jnp.linalg.cholesky(x)

    with hloscope.target(CARD):
        analysis = hloscope.analyze(factor, SQUARE)
    assert analysis.allocated_by_kind["output"] == 256 * 256 * 4
    with open(analysis.path) as module:
        assert "lapack" not in module.read()


def test_a_function_lowered_for_the_cpu_is_refused():
    lowered = jax.jit(step).lower(SQUARE, SQUARE)
    with hloscope.target(CARD), pytest.raises(HloscopeError, match="lowered already, for cpu"):
        hloscope.analyze(lowered)


def test_nnx_and_equinox_models():
    nnx, equinox = pytest.importorskip("flax.nnx"), pytest.importorskip("equinox")
    for model in (nnx.Linear(64, 64, rngs=nnx.Rngs(0)), equinox.nn.Linear(64, 64, key=jax.random.key(0))):
        with hloscope.target(CARD):
            analysis = hloscope.analyze(model, jnp.ones(64))
        assert (analysis.backend, analysis.allocated_by_kind["argument"]) == ("gpu", (64 * 64 + 64 + 64) * 4)


def test_a_plan_lasts_as_long_as_its_analysis_unless_saved(tmp_path):
    with hloscope.target(CARD):
        analysis = hloscope.compare(jnp.sin, SQUARE, steps=1)
    analysis.save(tmp_path)
    path, allocated_bytes = analysis.path, analysis.allocated_bytes
    del analysis
    gc.collect()
    assert not os.path.exists(path)
    saved = hloscope.load(tmp_path)
    assert (saved.target, saved.allocated_bytes, saved.eager.kind) == (CARD, allocated_bytes, "measured")


def test_earlier_analyses_and_dumps_are_planned_again(tmp_path):
    local = hloscope.analyze(jnp.sin, SQUARE)
    local.save(tmp_path)
    with hloscope.target(CARD):
        difference = hloscope.diff(local, tmp_path)
        assert hloscope.fit(local).budget_bytes == current_target().pool_bytes
        assert hloscope.diff(difference.before, difference.after).before is difference.before
    assert [(side.target, side.backend) for side in (difference.before, difference.after)] == [(CARD, "gpu")] * 2
    with pytest.raises(HloscopeError, match="needs a budget"):
        hloscope.fit(local)


def test_a_capture_runs_here_and_is_planned(tmp_path):
    with hloscope.target(CARD), hloscope.capture(tmp_path) as captured:
        assert jax.jit(jnp.cos)(numpy.zeros(1024, "f"))[0] == 1
    assert (captured.analysis.backend, hloscope.load(tmp_path).backend) == ("gpu", "cpu")


def test_trials_make_xla_rematerialise(monkeypatch):
    def loss(weights, x):
        for w in weights:
            x = jax.nn.gelu(x @ w)
        return x.sum()

    monkeypatch.setattr("hloscope.runtime.trials._OPTIONS", ())
    with hloscope.target(CARD):
        table = hloscope.trials(jax.grad(loss), [SQUARE] * 6, jax.ShapeDtypeStruct((1 << 20, 256), "float32"))
    table = table.set_index("trial")
    assert table.saving_bytes["rematerialisation"] >= 1 << 30


def test_trials_aim_at_half_the_temporaries_of_what_the_whole_pool_has_left():
    baseline = hloscope.load(SAMPLES / "gpu_cond_residuals")._explanation
    temporary_bytes = baseline.dump.assignment.bytes_by_kind()["temporary"]
    pool_bytes = baseline.allocated_bytes + temporary_bytes  # which leaves room for twice the temporaries
    attempt = _rematerialisation(baseline, replace(target_named(CARD), pool_bytes=pool_bytes))
    assert attempt.setting == "--xla_gpu_memory_limit_slop_factor=25"


def test_trials_donate_on_the_target(monkeypatch):
    monkeypatch.setattr("hloscope.runtime.trials._OPTIONS", ())
    with hloscope.target(CARD):
        table = hloscope.trials(jnp.sin, jax.ShapeDtypeStruct((1 << 20,), "float32"))
    assert table.set_index("trial").saving_bytes["donation"] == 4 << 20


_KERAS = """
import sys, numpy, hloscope
if sys.argv[1] == "tensorflow":
    sys.modules["jax"] = None
import keras
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64)])
model.compile("sgd", "mse")
x = numpy.ones((512, 64), "float32")
with hloscope.target("h100"):
    analysis = hloscope.analyze(model, x, x)
assert analysis.allocated_by_kind["argument"] > 2 * x.nbytes
print(analysis.target, analysis.backend, analysis.framework)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_a_keras_model_is_planned_and_tensorflow_needs_no_jax_in_its_process(backend):
    if not (find_spec("keras") and find_spec(backend)):
        pytest.skip(f"needs Keras on {backend}")
    environment = {**os.environ, "KERAS_BACKEND": backend}
    done = subprocess.run([sys.executable, "-c", _KERAS, backend], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["h100", "gpu", backend], done.stderr


def test_cudnn_attention_is_traced_for_the_targets_card_and_for_no_other():
    def loss(q):
        return jax.nn.dot_product_attention(q, q, q, implementation="cudnn").sum()

    q = jax.ShapeDtypeStruct((1, 8192, 2, 256), "bfloat16")  # such wide heads need a Hopper card
    attend = jax.jit(jax.grad(loss))
    with hloscope.target(CARD):
        analysis = hloscope.analyze(attend, q)
    assert 4 * (8 << 20) < analysis.allocated_bytes < 10 * (8 << 20)  # the scores would take 256 MiB
    assert any("its workspace is left out" in note for note in analysis.notes)
    with hloscope.target("a100"), pytest.raises(Exception, match="head dim must be <= 128"):
        attend.trace(q)


@pytest.mark.slow
def test_the_users_own_dump_flags_hide_nothing_and_stop_no_compiler(tmp_path):
    code = (
        "import jax, hloscope\n"
        "size = lambda: print(hloscope.analyze(jax.numpy.sin, jax.ShapeDtypeStruct((1024,), 'f4')).allocated_bytes)\n"
        "size()\n"
        "with hloscope.target('l4'): size()"
    )
    environment = os.environ | {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=nothing"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == ["8192"] * 2
