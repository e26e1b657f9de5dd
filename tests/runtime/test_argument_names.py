"""Weights keep their names, also where the dump knows them only by position."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hloscope

WIDTH = 16
MATRIX_BYTES = WIDTH * WIDTH * 4


def names(analysis):
    return {buffer.op_name: buffer.shape for buffer in analysis.live_at_peak if buffer.kind == "argument"}


def layer_names(layer):
    return {layer.name}.union(*map(layer_names, layer.children))


def test_equinox_paths():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(4, 2, WIDTH, 2, key=jax.random.key(0))
    step = eqx.filter_jit(lambda model, power, x: jax.vmap(model)(x) ** power)
    analysis = hloscope.analyze(step, model, 2, jnp.ones((8, 4)))
    assert names(analysis).items() >= {"model.layers[1].weight": "f32[16,16]", "x": "f32[8,4]"}.items()
    assert analysis.roles["weights"] == sum(leaf.nbytes for leaf in jax.tree.leaves(eqx.filter(model, eqx.is_array)))
    assert {"layers[0]", "layers[1]", "layers[2]"} <= layer_names(analysis.layers)


def test_nnx_paths_with_frozen_layers(tmp_path):
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")
    options = {"use_bias": False, "kernel_init": lambda key, shape, dtype: np.ones(shape, dtype), "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(*(nnx.Linear(n + 1, n + 2, **options) for n in range(11)))
    last = nnx.PathContains(10)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).sum(), argnums=nnx.DiffState(0, last))(model))

    analysis = hloscope.analyze(step, model, nnx.Optimizer(model, optax.adam(0.1), wrt=last), jnp.ones((8, 1)))
    assert names(analysis)["model.layers[10].kernel"] == "f32[11,12]"
    assert analysis.roles["weights"] == pytest.approx(sum(4 * (n + 1) * (n + 2) for n in range(11)), abs=4)  # a counter
    assert "layers[2]" in layer_names(analysis.layers)
    analysis.save(tmp_path)
    assert names(hloscope.load(tmp_path)) == names(analysis)


def test_tensorflow_variables_beside_a_constant_argument(tmp_path):
    tf = pytest.importorskip("tensorflow")
    up, down = (tf.Variable(tf.ones((WIDTH, WIDTH)), name=name) for name in ("up", "down"))

    @tf.function(jit_compile=True)
    def step(x, shape):
        return tf.reshape(x @ down @ up, shape)

    arguments = tf.ones((WIDTH, WIDTH)), tf.constant([-1])
    analysis = hloscope.analyze(step, *arguments)
    assert analysis._explanation.record.argument_names == {1: "down:0", 2: "up:0"}
    assert (analysis.roles["weights"], analysis.roles["inputs"]) == (2 * MATRIX_BYTES, MATRIX_BYTES)
    with hloscope.capture(tmp_path):
        step(tf.ones((1, WIDTH)), arguments[1])
    assert {"up:0", "down:0"} <= names(hloscope.load(tmp_path)).keys()


KERAS = """
import sys, keras, numpy, hloscope
layers = [keras.layers.Dense(16, name="frozen", trainable=False), keras.layers.Dense(4, name="head")]
model = keras.Sequential([keras.Input((16,)), *layers], name="net")
model.compile("adam", "mse", jit_compile=True)
batch = numpy.ones((8, 16), "float32"), numpy.ones((8, 4), "float32")
if sys.argv[1:]:
    hloscope.analyze(model, *batch).save(sys.argv[1])
else:
    model.fit(*batch, verbose=0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_keras_variables(tmp_path, backend):
    """On JAX through `analyze`, and on TensorFlow through `run`."""
    pytest.importorskip("tensorflow")
    script, folder = [sys.executable, "-c", KERAS], str(tmp_path / "dump")
    run = [sys.executable, "-m", "hloscope", "run", "-o", folder, "--", *script]
    command = [*script, folder] if backend == "jax" else run
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, check=True, capture_output=True)
    analysis = hloscope.load(folder)
    found = {name.removesuffix(":0"): shape for name, shape in names(analysis).items()}
    assert found.items() >= {"net/frozen/kernel": "f32[16,16]", "net/head/bias": "f32[4]"}.items()
    assert analysis.roles["weights"] == pytest.approx(4 * (17 * 16 + 17 * 4), abs=16)
    assert {"frozen", "head"} <= layer_names(analysis.layers)


def test_names_are_for_their_own_module_only(tmp_path):
    for rows in (4, 8):
        jax.jit(jnp.cumsum).lower(jnp.ones(rows)).compile({"xla_dump_to": str(tmp_path)})
    first, second = sorted({int(name.split(".")[0].removeprefix("module_")) for name in os.listdir(tmp_path)})
    run = {"folder": ".", "argument_names": {"0": "table"}, "named_module": f"{tmp_path.name}/{first}"}
    (tmp_path / "hloscope.json").write_text(json.dumps({"format": 1, "runs": [run]}))
    assert "table" in names(hloscope.load(tmp_path, first))
    assert "table" not in names(hloscope.load(tmp_path, second))
