"""The remedies for activations and large intermediates, applied as printed, save about what was predicted."""

import inspect
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import hloscope

KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}
DEPTH, WIDTH, HIDDEN = 6, 32, 128


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


X = f32(4096, WIDTH)


def analyze(function, *args, options=KEEP_BARRIERS):
    return hloscope.analyze(jax.jit(function, compiler_options=options), *args)


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if line.rstrip().endswith("# change"))


def plain(fixed, **options):
    def layer(x, up, down):
        return x + jnp.sin(jnp.tanh(x @ up)) @ down

    def loss(ws, x):
        for up, down in ws:
            x = (jax.checkpoint(layer, **options) if fixed else layer)(x, up, down)  # change
        return jnp.mean(x**2)

    return jax.grad(loss), [(f32(WIDTH, HIDDEN), f32(HIDDEN, WIDTH))] * DEPTH, X


def linen(fixed):
    class Mixer(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.Dense(HIDDEN)(x)
            return x + nn.Dense(WIDTH)(jnp.sin(h))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for i in range(DEPTH):
                x = (nn.remat(Mixer) if fixed else Mixer)(name=f"mixer_{i}")(x)  # change
            return x

    params = jax.eval_shape(Model().init, jax.random.key(0), X)
    return jax.grad(lambda params, x: jnp.mean(Model().apply(params, x) ** 2)), params, X


def with_nnx(fixed):
    class Mixer(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(WIDTH, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, WIDTH, rngs=rngs)

        def __call__(self, x):
            return x + self.down(jnp.sin(self.up(x)))

    graph, params = nnx.split(nnx.eval_shape(lambda: Mixer(nnx.Rngs(0))))

    def loss(params, x):
        for block in [nnx.merge(graph, each) for each in params]:
            x = nnx.remat(Mixer.__call__)(block, x) if fixed else block(x)  # change
        return jnp.mean(x**2)

    return jax.grad(loss), [params] * DEPTH, X


def equinox(fixed):
    class Mixer(eqx.Module):
        up: eqx.nn.Linear
        down: eqx.nn.Linear

        def __call__(self, x):
            return x + self.down(jnp.sin(self.up(x)))

    def model(blocks, x):
        for block in blocks:
            x = (eqx.filter_checkpoint(block) if fixed else block)(x)  # change
        return x

    def make(key):
        return Mixer(eqx.nn.Linear(WIDTH, HIDDEN, key=key), eqx.nn.Linear(HIDDEN, WIDTH, key=key))

    blocks = [jax.eval_shape(make, jax.random.key(0))] * DEPTH
    return jax.grad(lambda blocks, x: jnp.mean(jax.vmap(model, (None, 0))(blocks, x) ** 2)), blocks, X


def logits(fixed):
    def loss(head, h, labels):
        def f(row):
            return -jnp.sum(jax.nn.log_softmax(row[0] @ head) * jax.nn.one_hot(row[1], 2048), -1)  # change

        return (lax.map(jax.checkpoint(f), (h, labels), batch_size=256) if fixed else f((h, labels))).mean()

    return jax.grad(loss), f32(WIDTH, 2048), X, jax.ShapeDtypeStruct((4096,), "int32")


def jacobians(fixed):
    def step(ws, xs):
        def f(x):
            return jnp.sort(jax.jacrev(lambda x: jnp.tanh(x @ ws[0]) @ ws[1])(x))[:, 0]

        return lax.map(f, xs, batch_size=8) if fixed else jax.vmap(f)(xs)  # change

    return step, [f32(128, 128)] * 2, f32(128, 128)


def one_jacobian(fixed):
    def step(ws, x):
        def f(x):
            return jnp.fft.fft(x[:, None] * ws[0]).real.max(0) @ ws[1]

        if fixed:
            y, pull = jax.vjp(f, x)
            return lax.map(pull, jnp.eye(y.size), batch_size=8)[0]
        return jax.jacrev(f)(x)  # change

    return step, [f32(128), f32(128, 128)], f32(256)


@pytest.mark.parametrize(
    ("program", "cause", "words"),
    [
        (plain, "saved_activations", "jax.checkpoint(layer)"),
        (linen, "saved_activations", "nn.remat(Mixer)"),
        (with_nnx, "saved_activations", "nnx.remat(Mixer.__call__)(block, x)"),
        (equinox, "saved_activations", "eqx.filter_checkpoint(block)(x)"),
        (logits, "large_intermediate", "lax.map(jax.checkpoint(f), rows, batch_size=...)"),
        (jacobians, "large_intermediate", "Replace the jax.vmap at test_block_remedies.py"),
        (one_jacobian, "large_intermediate", "Replace the jax.jacrev at test_block_remedies.py"),
    ],
)
def test_the_printed_remedy_saves_what_was_predicted(program, cause, words):
    before, after = analyze(*program(False)), analyze(*program(True))
    finding = max(before.findings, key=lambda finding: finding.saving_bytes)
    assert finding.cause == cause
    assert words in finding.remedy
    assert "attention" not in finding.remedy
    assert finding.sources[0].line == marked_line(program)
    assert finding.saving_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.25)


def test_a_checkpoint_without_its_barrier_is_merged_away():
    before, after = analyze(*plain(True, prevent_cse=False)), analyze(*plain(True))
    finding = before.findings[0]
    assert finding.cause == "merged_recompute"
    assert "prevent_cse=False" in finding.remedy
    assert finding.saving_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.25)
    assert "merged_recompute" not in [finding.cause for finding in after.findings]


def test_keras_blocks_are_named_and_recompute_saves():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")

    class Mixer(keras.layers.Layer):
        def build(self, shape):
            self.up, self.down = keras.layers.Dense(HIDDEN, activation="gelu"), keras.layers.Dense(WIDTH)

        def call(self, x):
            return x + self.down(self.up(x))

    class Model(keras.Model):
        def __init__(self, fixed):
            super().__init__()
            self.blocks = [Mixer(name=f"mixer{i}") for i in range(4)]
            for block in self.blocks:
                (hloscope.recompute(block) if fixed else block)(tf.ones((1, WIDTH)))

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    def analyze_step(model):
        def step(x):
            with tf.GradientTape() as tape, tf.name_scope("compile_loss"):
                loss = tf.reduce_mean(model(x) ** 2)
            return tape.gradient(loss, model.trainable_variables)

        return hloscope.analyze(tf.function(step, jit_compile=True), tf.ones((4096, WIDTH)))

    before, after = analyze_step(Model(False)), analyze_step(Model(True))
    finding = before.findings[0]
    assert re.match(r"Pass each block from mixer0 to mixer3 to hloscope\.recompute\(block\)", finding.remedy)
    assert "BatchNormalization" in finding.remedy
    assert "jax" not in finding.remedy
    assert finding.saving_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.25)
