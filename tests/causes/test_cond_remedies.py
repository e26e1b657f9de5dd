"""The remedies for conditionals and donation, applied as printed in each library."""

import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import hloscope

WIDTH, ROWS, DEPTH = 32, 1024, 6


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


X, KEEP = f32(ROWS, WIDTH), jax.ShapeDtypeStruct((DEPTH,), "int32")


def leading(analysis):
    return max(analysis.findings, key=lambda finding: finding.saving_bytes)


def check(before, after, cause, words):
    finding = leading(before)
    assert finding.cause == cause and words in finding.remedy
    assert finding.saving_bytes == pytest.approx(before.allocated_bytes - after.allocated_bytes, rel=0.25)


def as_is(function):
    return function


def block(x, w):
    return x + jax.nn.gelu(x @ w) @ w.T


def experts_in_a_scan(wrap):
    def loss(ws, x, routes):
        def body(x, layer):
            experts = [wrap(lambda x, w, k=k: block(x, w[k])) for k in range(2)]
            return lax.switch(layer[1], experts, x, layer[0]), None

        return lax.scan(body, x, (ws, routes))[0].sum()

    return hloscope.analyze(jax.grad(loss), f32(DEPTH, 2, WIDTH, 4 * WIDTH), X, KEEP)


def conditionals_in_a_conditional(wrap):
    def inner(x, w, keep):
        for i in range(1, DEPTH):
            x = lax.cond(keep[i] > 0, wrap(block), lambda x, w: x, x, w)
        return x

    def loss(w, x, keep):
        return lax.cond(keep[0] > 0, inner, lambda x, w, keep: x, x, w, keep).sum()

    return hloscope.analyze(jax.grad(loss), f32(WIDTH, 4 * WIDTH), X, KEEP)


@pytest.mark.slow
@pytest.mark.parametrize("program", [experts_in_a_scan, conditionals_in_a_conditional])
def test_residuals_of_an_enclosed_conditional(program):
    after = program(jax.checkpoint)
    check(program(as_is), after, "cond_residuals", "jax.checkpoint(heavy)")
    assert not any("inside a loop" in finding.summary for finding in after.findings)


@pytest.mark.slow
def test_linen():
    nn = pytest.importorskip("flax.linen")

    def analyze(wrap):
        class Layer(nn.Module):
            def setup(self):
                self.up, self.down = nn.Dense(4 * WIDTH), nn.Dense(WIDTH)

            def __call__(self, x, keep):
                def heavy(layer, x):
                    return x + layer.down(nn.gelu(layer.up(x)))

                if self.is_initializing():
                    return heavy(self, x), None
                return nn.cond(keep > 0, wrap(heavy), lambda layer, x: x, self, x), None

        model = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True})()
        params = jax.eval_shape(model.init, jax.random.key(0), X, KEEP)
        return hloscope.analyze(jax.grad(lambda p, x, keep: model.apply(p, x, keep)[0].sum()), params, X, KEEP)

    check(analyze(as_is), analyze(nn.remat), "cond_residuals", "nn.cond(pred, nn.remat(heavy), light, self")


@pytest.mark.slow
def test_nnx():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.gelu, nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs))

    def analyze(wrap):
        def loss(model, x, keep):
            for i in range(DEPTH):
                x = nnx.cond(keep[i] > 0, wrap(lambda m, x: x + m(x)), lambda m, x: x, model, x)
            return x.sum()

        return hloscope.analyze(nnx.jit(nnx.grad(loss)), model, X, KEEP)

    check(analyze(as_is), analyze(nnx.remat), "cond_residuals", "nnx.cond(pred, nnx.remat(heavy), light, module")


@pytest.mark.slow
def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=jax.random.key(0))

    def analyze(wrap):
        def loss(model, x, keep):
            def body(x, keep):
                return lax.cond(keep > 0, lambda x: wrap(model)(x), lambda x: x, x), None

            return jax.vmap(lambda x: lax.scan(body, x, keep)[0])(x).sum()

        return hloscope.analyze(eqx.filter_jit(eqx.filter_grad(loss)), model, X, KEEP)

    check(analyze(as_is), analyze(eqx.filter_checkpoint), "cond_residuals", "eqx.filter_checkpoint(heavy)(x)")


def training(optax, optimizer):
    def loss(ws, x):
        for w in ws:
            x = jnp.tanh(x @ w)
        return x.sum()

    def step(ws, state, x):
        updates, state = optimizer.update(jax.grad(loss)(ws, x), state, ws)
        return optax.apply_updates(ws, updates), state

    ws = [f32(256, 256)] * 8
    return hloscope.analyze(jax.jit(step, donate_argnums=(0, 1)), ws, jax.eval_shape(optimizer.init, ws), f32(8, 256))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="frames have no qualified names")
def test_optax_options():
    optax = pytest.importorskip("optax")
    inner = optax.adam(0.1)
    plain, mended = training(optax, inner), training(optax, optax.chain(optax.zero_nans(), optax.clip(1.0), inner))
    assert not {"cond_passthrough", "donation_defeated"} & {finding.cause for finding in plain.findings}
    check(training(optax, optax.MultiSteps(inner, 4)), plain, "cond_passthrough", "without optax.MultiSteps")
    check(training(optax, optax.apply_if_finite(inner, 3)), mended, "cond_passthrough", "optax.zero_nans()")


KERAS = """
import sys
sys.modules["tensorflow"] = None  # Keras would import it, which takes longer than all the rest
import json, keras, numpy, hloscope
from keras import layers, optimizers

class Sometimes(layers.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = layers.Dense(256, "gelu"), layers.Dense(32)
    def build(self, shape):
        self.up.build(shape), self.down.build((None, 256))
    def call(self, x):
        keep, heavy = x[0, 0] > 0, lambda x: x + self.down(self.up(x))
        return keras.ops.cond(keep, lambda: heavy(x), lambda: x)

def report(stack, optimizer, *shape):
    model = keras.Sequential([keras.Input(shape[1:]), *stack])
    model.compile(optimizer, "mse", jit_compile=True)
    analysis = hloscope.analyze(model, numpy.ones(shape, "f"), numpy.ones(shape, "f"))
    findings = [(f.saving_bytes, f.cause, f.remedy) for f in analysis.findings]
    print(json.dumps([analysis.allocated_bytes, *max(findings, default=(0, "", ""))]))

for wrap in (lambda f: f, hloscope.recompute):
    report([wrap(Sometimes()) for _ in range(4)], "sgd", 512, 32)
adam = optimizers.Adam
for optimizer in (adam(), optimizers.LossScaleOptimizer(adam()), adam(gradient_accumulation_steps=4)):
    report([layers.Dense(256, use_bias=False) for _ in range(4)], optimizer, 8, 256)
"""


@pytest.mark.slow
def test_keras_on_jax(tmp_path):
    (script := tmp_path / "model.py").write_text(KERAS)
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    branching, checkpointed, plain, scaled, accumulating = map(json.loads, done.stdout.splitlines())
    for (need, saving, cause, remedy), fixed, expected, words in [
        (branching, checkpointed, "cond_residuals", "hloscope.recompute(layer)"),
        (scaled, plain, "cond_passthrough", "LossScaleOptimizer"),
        (accumulating, plain, "cond_passthrough", "gradient_accumulation_steps"),
    ]:
        assert cause == expected and words in remedy
        assert saving == pytest.approx(need - fixed[0], rel=0.35), words
    assert plain[2] not in ("cond_passthrough", "donation_defeated")


def donate_as_printed(jitted, arguments, **names):
    """Returns the printed call, having checked that it saves what was predicted."""
    before = hloscope.analyze(jitted, *arguments)
    call = re.search(r"donate them: (.*?\))[.,] ?(?:That|which|$)", leading(before).remedy)[1]
    check(before, hloscope.analyze(eval(call, names), *arguments), "missing_donation", call)
    return call


def test_donation_names_the_arguments_although_a_position_is_missing_from_the_dump():
    def decode(unused, row, cache):
        return cache.at[3].set(row)

    call = donate_as_printed(jax.jit(decode), (f32(2), f32(256), f32(1024, 256)), jax=jax, decode=decode)
    assert call == "jax.jit(decode, donate_argnames=('cache',))"


def test_donation_in_nnx():
    nnx = pytest.importorskip("flax.nnx")

    def decay(rate, model):
        model.kernel[...] *= rate

    arguments = jnp.ones(()), nnx.Linear(256, 256, rngs=nnx.Rngs(0))
    assert donate_as_printed(nnx.jit(decay), arguments, nnx=nnx, decay=decay).startswith("nnx.jit(decay, donate_arg")


def test_donation_in_equinox():
    eqx = pytest.importorskip("equinox")

    def decode(row, cache):
        return cache.at[3].set(row)

    call = donate_as_printed(eqx.filter_jit(decode), (jnp.ones(256), jnp.ones((1024, 256))), eqx=eqx, decode=decode)
    assert call.endswith('donate="all-except-first")')


def test_a_cache_that_a_scan_rebuilds_defeats_its_donation():
    def attend(x, cache):
        return jnp.tanh((cache @ x) @ cache)

    def scanned(caches, x, at):
        def layer(x, cache):
            cache = cache.at[at].set(x)
            return attend(x, cache), cache

        return lax.scan(layer, x, caches)

    def carried(caches, x, at):
        def layer(i, state):
            caches = state[1].at[i, at].set(state[0])
            return attend(state[0], caches[i]), caches

        return lax.fori_loop(0, len(caches), layer, (x, caches))

    arguments = f32(16, 512, 64), f32(64), jax.ShapeDtypeStruct((), "int32")
    before, after = (hloscope.analyze(jax.jit(step, donate_argnums=0), *arguments) for step in (scanned, carried))
    check(before, after, "donation_defeated", "carry it and update its slices")


@pytest.mark.parametrize("update", [lambda u, w: u @ w, lambda u, w: u + jnp.roll(u, 1, 0) * w[0]])
def test_an_update_that_no_order_makes_in_place_is_not_blamed(update):
    analysis = hloscope.analyze(jax.jit(update, donate_argnums=0), f32(4096, 64), f32(64, 64))
    assert "donation_defeated" not in [finding.cause for finding in analysis.findings]
