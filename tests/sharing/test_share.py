import json
import os
import re
import struct
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import pytest
from samples import EXPECTED, SAMPLES, replace_in

import hloscope

MARKER = "zqxsecret"


def gist(analysis):
    return (
        analysis.allocated_bytes,
        analysis.peak_bytes,
        analysis.backend,
        [finding.cause for finding in analysis.findings],
    )


def contents(bundle):
    with zipfile.ZipFile(bundle.path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_clean(bundle, *numbers):
    with open(bundle.path, "rb") as file:
        everything = file.read() + b"".join(name.encode() + data for name, data in contents(bundle).items())
    assert MARKER.encode() not in everything.lower()
    for number in numbers:
        assert number.encode() not in everything and struct.pack("f", float(number)) not in everything
    with open(bundle.names_path) as file:
        assert MARKER in file.read()


@pytest.mark.parametrize("name", EXPECTED)
def test_bundle_gives_the_same_diagnosis(tmp_path, name):
    bundle = hloscope.share(SAMPLES / name, tmp_path / "b.zip")
    assert gist(hloscope.load(bundle.path)) == gist(hloscope.load(SAMPLES / name))
    assert not any(word in data for data in contents(bundle).values() for word in (b"myapp", b"_cases"))


PRIVATE_JAX = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.experimental.xla_metadata import set_xla_metadata
def zqxsecret_helper(x): return jnp.sin(x) * 0.73519
def zqxsecret_step(zqxsecret_argument, zqxsecret_tree):
    scope = jax.named_scope("zqxsecret scope/[a=zqxsecret]\\"), (zqxsecret")
    with scope, set_xla_metadata(zqxsecret_key="zqxsecret value"):
        x = jax.jit(zqxsecret_helper)(zqxsecret_argument) + np.array([918273.0, 2, 3, 4], "float32")
    jax.debug.print("zqxsecret print {}", x[0, 0])
    x = jax.ad_checkpoint.checkpoint_name(x, "zqxsecret_name")
    x = jax.lax.while_loop(lambda x: x.sum() < 56473.0, lambda x: x * 1.31337, x)
    return {"zqxsecret_out": x * zqxsecret_tree["zqxsecret_leaf"] + jax.random.normal(jax.random.key(86753091), (4,))}
import jax.ad_checkpoint
rows = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("zqxsecret_axis",)), PartitionSpec("zqxsecret_axis"))
jax.jit(zqxsecret_step)(jax.device_put(np.ones((8, 4), "float32"), rows), {"zqxsecret_leaf": 2.0})
"""
PRIVATE_TF = """
import keras, tensorflow as tf
class ZqxsecretLayer(keras.layers.Layer):
    def call(self, zqxsecret_input):
        with tf.name_scope("zqxsecret_scope"):
            table = tf.constant([918273.0, 2, 3, 4], name="zqxsecret_constant")
            return tf.multiply(zqxsecret_input, table, name="zqxsecret_op")
layers = [keras.Input((4,), name="zqxsecret_in"), keras.layers.Dense(4, name="zqxsecret_dense"), ZqxsecretLayer()]
model, scale = keras.Sequential(layers, name="zqxsecret_model"), tf.Variable(1.0, name="zqxsecret_variable")
@tf.function(jit_compile=True)
def zqxsecret_step(zqxsecret_argument):
    def zqxsecret_branch(): return model(zqxsecret_argument) * scale * 0.73519
    tf.debugging.assert_positive(scale, message="zqxsecret message")
    with tf.GradientTape() as tape:
        y = tf.cond(scale > 0, zqxsecret_branch, lambda: zqxsecret_argument, name="zqxsecret_cond")
    return tape.gradient(y, model.trainable_weights), tf.random.stateless_normal([4], [86753091, 7])
zqxsecret_step(tf.ones([8, 4]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", [PRIVATE_JAX, PRIVATE_TF], ids=["jax", "tensorflow"])
def test_nothing_that_a_user_named_or_filled_is_in_the_bundle(cli, tmp_path, script):
    (folder := tmp_path / f"{MARKER}_project").mkdir()
    (folder / f"{MARKER}_file.py").write_text(script)
    assert cli("run", "-o", folder, "--module", "_step", "--", sys.executable, folder / f"{MARKER}_file.py").status == 0
    dumped = {file: file.read_bytes() for file in folder.rglob("*.txt")}
    assert all(any(word in data for data in dumped.values()) for word in (b"918273", b"0.73519", b"zqxsecret_file.py"))
    for reduce in (False, True):
        assert_clean(
            hloscope.share(folder, tmp_path / "b.zip", reduce=reduce), "918273", "0.73519", "86753091", "56473"
        )
    assert dumped == {file: file.read_bytes() for file in folder.rglob("*.txt")}


def test_attributes_never_seen_before_are_dropped(copy_of, tmp_path):
    folder = copy_of("gpu_fusion_fan_in")
    replace_in(folder, ", kind=kLoop", f", kind={MARKER}, {MARKER}=1, novel={{a, dimensions={MARKER}}}")
    replace_in(folder, '"__cublas$lt$matmul"', f'"__cublas${MARKER}"')
    replace_in(folder, ", page 0,", f", page 0, {MARKER},")
    assert_clean(hloscope.share(folder, tmp_path / "b.zip"))


def buried(culprit):
    """A training step of 2,000 instructions and more, with `culprit` in its middle."""

    def layer(x, w):
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x + jax.nn.gelu(x @ w)

    def loss(ws, wide, x, use):
        for at, w in enumerate(ws):
            x = layer(x, w)
            x = culprit(x, wide, use) if at == len(ws) // 2 else x
        return jnp.mean(x**2)

    def f32(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    return loss, [f32(16, 16)] * 50, [f32(16, 4096)] * 12, f32(1024, 16), jax.ShapeDtypeStruct((), bool)


def conditional(x, wide, use):
    def heavy(x):
        for w in wide[:4]:
            x = x + jax.nn.gelu(x @ w) @ w.T
        return x

    return jax.lax.cond(use, heavy, lambda x: x * 0.5, x)


def running_sum(x, wide, use):
    return x + sum(jnp.tanh(x @ w) for w in wide) @ wide[0].T


@pytest.mark.slow
@pytest.mark.parametrize(("culprit", "cause"), [(conditional, "cond_residuals"), (running_sum, "fusion_fan_in")])
def test_a_buried_culprit_is_reduced_and_reproduced(tmp_path, culprit, cause):
    loss, *args = buried(culprit)
    analysis = hloscope.analyze(jax.grad(loss, (0, 1)) if culprit is conditional else loss, *args)
    whole = hloscope.share(analysis, tmp_path / "whole.zip")
    assert analysis.findings[0].cause == cause and whole.instructions >= 2000
    bundle = hloscope.share(analysis, tmp_path / "b.zip", reduce=True, time_budget=900)
    files = contents(bundle)
    assert bundle.confirmed and len(re.findall(rb"(?m)^  \S.* = ", files["repro.hlo"])) == bundle.instructions <= 100
    assert cause.encode() in files["issue.md"] and jax.__version__.encode() in files["issue.md"]

    with zipfile.ZipFile(bundle.path) as archive:
        archive.extractall(tmp_path / "unpacked")
    only_jax = "import sys, runpy; sys.modules['hloscope'] = None; runpy.run_path('repro.py', run_name='__main__')"
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path / 'again'}"}
    done = subprocess.run(
        [sys.executable, "-c", only_jax],
        cwd=tmp_path / "unpacked",
        env=os.environ | flags,
        capture_output=True,
        text=True,
    )
    again = hloscope.load(tmp_path / "again")
    assert again.findings[0].cause == cause and 2 * again.findings[0].bytes >= again.peak_bytes
    assert f"{again.allocated_by_kind['temporary']:,} bytes" in done.stdout


@pytest.mark.slow
def test_a_tensorflow_dump_is_reduced_with_jax_alone(tmp_path):
    bundle = hloscope.share(SAMPLES / "tf2.13_fusion_fan_in", tmp_path / "b.zip", reduce=True)
    assert bundle.confirmed and bundle.instructions <= 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "budget", "missing"),
    [
        ("gpu_cond_residuals", 60, "no gpu is at hand"),
        ("gpu_healthy", 60, "no finding"),
        ("tf_cond_residuals", 0.01, "ran out of time"),
    ],
)
def test_the_best_bundle_so_far_says_what_is_missing(tmp_path, name, budget, missing):
    bundle = hloscope.share(SAMPLES / name, tmp_path / "b.zip", reduce=True, time_budget=budget)
    assert not bundle.confirmed and missing in " ".join(bundle.notes)
    assert missing.encode() in contents(bundle)["issue.md"] and "repro.hlo" in contents(bundle)


def test_command_says_what_is_revealed_and_spares_its_input(cli, tmp_path):
    shown = cli("share", SAMPLES / "gpu_healthy", "-o", tmp_path / "b.zip")
    assert shown.status == 0 and "shapes" in shown.out and "b.names.json" in shown.out
    assert "/myapp/src/jax_cases.py" in json.loads((tmp_path / "b.names.json").read_text())["files"].values()
    before = (tmp_path / "b.zip").read_bytes()
    assert cli("share", tmp_path / "b.zip", "-o", tmp_path / "b.zip").status == 2
    assert (tmp_path / "b.zip").read_bytes() == before
