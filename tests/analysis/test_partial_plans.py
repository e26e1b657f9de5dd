"""Plans that cover less than the process does: TensorFlow's autoclustering and replicas."""

import json
import sys

import pytest
from samples import MIB

import hloscope
from hloscope.analysis.clusters import split_step_note
from hloscope.dumps.record import read_record

CLUSTERED = """\
import tensorflow as tf
tf.config.optimizer.set_jit("autoclustering")
w = tf.Variable(tf.ones([64, 64]))
@tf.function
def step(x):
    for _ in range(3):
        x = tf.sin(tf.cos(tf.tanh(x @ w) * 2) + 1)
        x = tf.ensure_shape(tf.numpy_function(lambda a: a, [x], tf.float32), [None, 64])  # XLA has no such op
    return x
for _ in range(3):
    step(tf.ones([4096, 64]))
"""
MIRRORED = """\
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
strategy = tf.distribute.MirroredStrategy([f"CPU:{n}" for n in range(4)])
@tf.function(jit_compile=True)
def step(x):
    return tf.sin(x @ tf.ones([64, 64]))  # on a CPU, XLA cannot reach a mirrored variable
@tf.function
def train(x):
    return strategy.run(STEP, (x,))
train(strategy.experimental_distribute_values_from_function(lambda _: tf.ones([4096, 64])))
"""


def compared(cli, tmp_path, script):
    (tmp_path / "train.py").write_text(script)
    result = cli("run", "-o", tmp_path / "d", "--compare-eager", "--json", "--", sys.executable, tmp_path / "train.py")
    assert result.status == 0 and "running the command again" not in result.err
    return json.loads(result.out)


@pytest.mark.slow
def test_a_cluster_is_not_compared_with_the_whole_step(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_cpu_global_jit")
    data = compared(cli, tmp_path, CLUSTERED)
    assert "a cluster is only part of a step" in " ".join(data["notes"]) and data["graph_mode_bytes"] is None
    names = [file.name.split(".", 1)[1] for file in tmp_path.rglob("*before_optimizations.txt")]
    assert "into 3 clusters" in split_step_note(data["module"], names)
    assert "into 3 clusters" in data["notes"][0] and data["verdict"] is None
    assert "healthy" not in cli("explain", data["path"]).out
    assert hloscope.fit(data["path"], budget="80GiB").fits is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "step, note, held, replicas",
    [("lambda x: step(x)", "the plan is one replica's", 1, 4), ("step", "the plan holds all 4 replicas", 4, 1)],
)
def test_replicas_are_not_compared_with_the_whole_process(cli, tmp_path, step, note, held, replicas):
    data = compared(cli, tmp_path, MIRRORED.replace("STEP", step))
    assert note in " ".join(data["notes"]) and data["graph_mode_bytes"] is None
    assert data["allocated_by_kind"]["argument"] == held * MIB  # a replica's x
    assert data["eager"]["kind"] == "estimated" and data["eager"]["peak_bytes"] < (2 * held + 1.1) * MIB
    assert read_record(str(tmp_path / "d" / "run-001")).replicas == replicas


def test_a_cluster_compiled_twice_counts_once():
    names = ["cluster_0__XlaCompiledKernel_true_.5", "cluster_0__XlaCompiledKernel_true_.9", "cluster_77_1.3", "jit_f"]
    assert "into 2 clusters" in split_step_note(names[0], names)
    assert "only one of them is here" in split_step_note(names[0], [])


@pytest.mark.parametrize("name", ["jit_cluster_0", "a_inference_cluster_1_46__.7", "cluster_points", "cluster_2d"])
def test_a_function_named_cluster_is_whole(name):
    assert split_step_note(name, ["cluster_0.1"]) is None
