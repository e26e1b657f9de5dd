"""Advice never wraps a whole model, calls only attention attention, and names layers that exist."""

import re
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from test_block_remedies import analyze, f32, marked_line

import hloscope
from hloscope.frameworks.scope_counters import scopes_show_counters

DEPTH, WIDTH = 9, 64
X = f32(4096, WIDTH)


def in_groups(layers, size):
    return [layers[at : at + size] for at in range(0, len(layers), size)]


def plain(trips):
    def group(ws, x):
        for w in ws:  # change
            x = x @ w
            x = x * jnp.sin(x)
        return x

    def loss(ws, x):
        for some in in_groups(ws, trips or DEPTH):
            x = (jax.checkpoint(group) if trips else group)(some, x)
        return jnp.mean(x**2)

    return jax.grad(loss), [f32(WIDTH, WIDTH)] * DEPTH, X


def linen(trips):
    class Net(nn.Module):
        depth: int

        @nn.compact
        def __call__(self, x):
            for _ in range(self.depth):  # change
                x = nn.Dense(WIDTH)(x)
                x = x * jnp.sin(x)
            return x

    model = nn.Sequential([nn.remat(Net)(len(g)) for g in in_groups(range(DEPTH), trips)]) if trips else Net(DEPTH)
    params = jax.eval_shape(model.init, jax.random.key(0), X)
    return jax.grad(lambda params, x: jnp.mean(model.apply(params, x) ** 2)), params, X


def with_nnx(trips):
    class Net(nnx.Module):
        def __init__(self, depth):
            self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)) for _ in range(depth)])

        def __call__(self, x):
            for layer in self.layers:  # change
                x = layer(x)
                x = x * jnp.sin(x)
            return x

    parts = [nnx.split(Net(len(group))) for group in in_groups(range(DEPTH), trips or DEPTH)]

    def loss(states, x):
        for (graph, _), state in zip(parts, states, strict=True):
            x = (nnx.remat(Net.__call__) if trips else Net.__call__)(nnx.merge(graph, state), x)
        return jnp.mean(x**2)

    return jax.grad(loss), [state for _, state in parts], X


def equinox(trips):
    class Net(eqx.Module):
        layers: list

        def __call__(self, x):
            for layer in self.layers:  # change
                x = jax.vmap(layer)(x)
                x = x * jnp.sin(x)
            return x

    def loss(nets, x):
        for net in nets:
            x = (eqx.filter_checkpoint(net) if trips else net)(x)
        return jnp.mean(x**2)

    layers = [eqx.nn.Linear(WIDTH, WIDTH, key=jax.random.key(0))] * DEPTH
    return jax.grad(loss), [Net(group) for group in in_groups(layers, trips or DEPTH)], X


@pytest.mark.parametrize("program", [plain, linen, with_nnx, equinox])
def test_a_model_that_loops_over_its_layers_is_not_wrapped_whole(program):
    before = analyze(*program(None))
    (finding,) = [finding for finding in before.findings if finding.cause == "saved_activations"]
    advised = re.search(r"a new block for (?:each trip|every (\d+) trips) of the loop at", finding.remedy)
    assert advised and not re.search(r"Net|group", finding.remedy), finding.remedy
    assert finding.sources[0].line == marked_line(program)
    saved_bytes = before.peak_bytes - analyze(*program(int(advised[1] or 1))).peak_bytes
    assert saved_bytes > 0.25 * before.peak_bytes
    assert finding.saving_bytes == pytest.approx(saved_bytes, rel=0.35)


SCRIPT = """
import jax, jax.numpy as jnp
def net(ws, x):
    for w in ws:
        x = x @ w
        x = x * jnp.sin(x)
    return x
jax.jit(jax.grad(lambda ws, x: net(ws, x).sum()))([jnp.ones((64, 64))] * 8, jnp.ones((4096, 64)))
"""


@pytest.mark.slow
def test_the_loop_is_remembered_and_without_it_the_advice_allows_for_one(cli, tmp_path):
    script, dump = tmp_path / "train.py", tmp_path / "dump"
    script.write_text(SCRIPT)
    cli("run", "-o", dump, "--", sys.executable, script)
    script.unlink()
    assert "of the loop at train.py:4" in cli("explain", dump).flat
    (dump / "hloscope.json").unlink()
    assert "or each trip of its loop if it holds all the layers" in cli("explain", dump).flat


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


def attend(q, k, v):  # a tied head and its loss
    return jax.nn.log_softmax(q @ k.mT).max(-1)


def attention_mlp(q, k, v):
    return jax.nn.silu(q @ k.mT) @ v


def attention_kernel(q, k, v):
    return jnp.exp(q @ k.mT) @ v


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("function", [attention, attend, attention_mlp, attention_kernel])
def test_only_a_softmax_between_two_products_is_called_attention(function, is_trained):
    pytest.importorskip("jax_plugins.xla_cuda13")

    def loss(*arrays):
        return jnp.sum(function(*arrays) ** 2)

    with hloscope.target("l4"):
        analysis = hloscope.analyze(jax.grad(loss, (0, 1, 2)) if is_trained else loss, *[f32(8, 2048, 64)] * 3)
    (finding,) = [finding for finding in analysis.findings if finding.cause == "large_intermediate"]
    assert ("This is attention" in finding.remedy) == (function is attention)


def test_a_tied_head_is_not_called_attention():
    pytest.importorskip("jax_plugins.xla_cuda13")

    def attend(table, x):
        return x @ table.T

    def loss(table, tokens):
        logits = attend(table, table[tokens])
        return jnp.mean(jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0])

    with hloscope.target("l4"):
        findings = hloscope.analyze(jax.grad(loss), f32(8192, 64), jax.ShapeDtypeStruct((16, 512), "int32")).findings
    assert findings[0].cause == "large_intermediate" and "attention" not in findings[0].remedy


KERAS = """
import sys, keras, numpy as np, hloscope
from keras import layers

class Block(layers.Layer):
    def build(self, shape):
        self.up, self.down = layers.Dense(256, "gelu", name="dense"), layers.Dense(16, name="dense_1")
        self.up.build(shape), self.down.build((None, 256))
    def call(self, x):
        return self.down(self.up(x))

shared, x = Block(name="block"), keras.Input((16,))
weightless = layers.Lambda(lambda x: keras.ops.sin(keras.ops.tile(x, (1, 16)))[:, :16], name="block_2")
model = keras.Model(x, weightless(Block(name="block_0_1")(shared(shared(x)))), name="net_1")
model.compile("sgd", "mse", jit_compile=True)
if sys.argv[1] == "twice":  # as Keras does up to 3.15
    call = layers.Layer.__call__
    def opened_first(layer, *args, **kwargs):
        with keras.name_scope(layer.name):
            pass
        return call(layer, *args, **kwargs)
    if keras.__version__ >= "3.16":
        layers.Layer.__call__ = opened_first
data = np.ones((2048, 16), "float32")
analysis = hloscope.analyze(model, data, data)
variables = {buffer.op_name for buffer in analysis.live_at_peak if "kernel" in buffer.op_name}
assert variables == {weight.value.name for weight in model.weights if weight.name == "kernel"}, variables
print(*set(analysis.buffers.layer), *(name for finding in analysis.findings for name in finding.op_names))
"""


@pytest.mark.slow
@pytest.mark.parametrize("opened", ["once", "twice"])
def test_keras_layers_have_their_own_names(monkeypatch, opened):
    pytest.importorskip("tensorflow")
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    shown = subprocess.check_output([sys.executable, "-c", KERAS, opened], text=True).split()
    named = {"/".join(re.findall(r"\b(?:net|block|dense)\w*", name)) for name in shown} - {"", "net_1"}
    inner = {f"net_1/{block}/{dense}" for block in ("block", "block_0_1") for dense in ("dense", "dense_1")}
    assert named == inner | {"net_1/block_2"}


@pytest.mark.parametrize(
    "scopes, are_counted",
    [
        ("net_1/dense_1 net_1/dense_1_2 net_1/dense_2_1", True),
        ("net_1/shared_1/up_1 net_1/shared_3/up_1", True),
        ("sequential_1/dense_1 sequential_1/dense_2", False),
        ("sequential_1/dense_2 sequential_1/conv_1", False),
        ("sequential_1/dense sequential_1/dense_1", False),
    ],
)
def test_without_variable_names_the_scopes_tell_whether_all_have_a_counter(scopes, are_counted):
    assert scopes_show_counters([tuple(path.split("/")) for path in scopes.split()]) == are_counted
