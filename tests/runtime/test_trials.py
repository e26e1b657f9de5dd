"""A trial changes one thing, and keeps the user's own options."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import hloscope
from hloscope.causes.record import Trial
from hloscope.model.errors import HloscopeError
from hloscope.runtime.targets.hlo_text import CompilerProcess
from hloscope.runtime.trials import _causes_aimed_at

X = jax.ShapeDtypeStruct((512, 512), "float32")


def chain(x):
    return jnp.sin(x) * jnp.cos(x) + jnp.tanh(x) * jnp.exp(x)


def test_the_jits_own_disabled_passes_are_kept():
    options = {"xla_disable_hlo_passes": "fusion"}
    jitted = jax.jit(chain, compiler_options=options)
    table = hloscope.trials(jitted, X).set_index("trial")
    unfused_bytes = table.actual_bytes["as it is"]
    assert unfused_bytes > hloscope.analyze(chain, X).allocated_bytes
    assert table.actual_bytes["no merging of repeated work"] == unfused_bytes
    assert table.setting["no merging of repeated work"] == "--xla_disable_hlo_passes=fusion,cse"
    donating = jax.jit(chain, compiler_options=options, donate_argnums=0)
    assert table.actual_bytes["donation"] == hloscope.analyze(donating, X).allocated_bytes


@pytest.mark.slow
def test_passes_disabled_in_xla_flags_are_kept():
    script = """
import os, hloscope, test_trials
test_trials.jnp.ones(1)
del os.environ["XLA_FLAGS"]  # XLA has read it by now
actual = hloscope.trials(test_trials.chain, test_trials.X).set_index("trial").actual_bytes
assert actual["no merging of repeated work"] == actual["as it is"] > 3 << 20, actual
"""
    paths = [
        os.path.dirname(__file__),
        os.path.dirname(os.path.dirname(__file__)),
        os.path.dirname(os.path.dirname(hloscope.__file__)),
    ]
    changes = {"XLA_FLAGS": "--xla_disable_hlo_passes=fusion", "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | changes, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_fusion_is_not_predicted_to_undo_a_gpus_multi_output_fusion():
    assert _causes_aimed_at(Trial.NO_FUSION, "cpu") == {"fusion_fan_in", "fusion_fan_out"}
    assert _causes_aimed_at(Trial.NO_FUSION, "gpu") == {"fusion_fan_in"}


@pytest.mark.slow
def test_tensorflows_hlo_is_compiled_again_with_each_option():
    tf = pytest.importorskip("tensorflow")

    def step(x):
        return tf.sin(x) * tf.cos(x) + tf.tanh(x) * tf.exp(x)

    table = hloscope.trials(step, tf.TensorSpec(X.shape)).set_index("trial")
    assert table.actual_bytes["as it is"] == 2 << 20  # the argument and the result
    assert table.actual_bytes["no fusion"] >= 3 << 20
    assert table.status[table.status != "compiled"].to_dict() == {
        "donation": "skipped: only a JAX function's arguments can be donated from outside",
        "graph mode": "skipped: graph mode is measured by running it, which needs real tensors in place of shapes",
    }


@pytest.fixture
def calls(monkeypatch):
    """A variable that counts a step's runs, where JAX is missing and the allocator's peak grows with each run."""
    tf = pytest.importorskip("tensorflow")
    from hloscope.runtime.agent import tf_eager

    class Allocator:
        """The real one has statistics only in a process that was started with them."""

        has_statistics, reset = True, lambda self: None

        def read(self, figure):
            return {"current": 5000, "peak": 5000 + 100 * int(calls)}[figure]

    def no_jax(process):
        raise HloscopeError("JAX is not installed (pip install jax)")

    calls = tf.Variable(0.0)
    monkeypatch.setattr(tf_eager, "Allocator", Allocator)
    monkeypatch.setattr(CompilerProcess, "_check_installed", no_jax)
    return calls


def test_graph_mode_of_a_keras_model_is_measured_and_trains_nothing(calls):
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    table = hloscope.trials(model, keras.ops.ones((8, 4)), keras.ops.ones((8, 1))).set_index("trial")
    assert table.status["graph mode"] == "measured"
    assert (model.get_weights()[0] == 1).all()


def test_graph_mode_is_measured_without_jax_and_changes_no_variable(calls):
    tf = pytest.importorskip("tensorflow")
    table = hloscope.trials(lambda x: x * calls.assign_add(1.0), tf.ones(8)).set_index("trial")
    assert table.status["graph mode"] == "measured" and calls == 0
    assert table.actual_bytes["graph mode"] == 300 + 8 * 4 + 4  # the third step's, the argument and the variable
    assert table.status["no fusion"].endswith("but JAX is not installed (pip install jax)")
