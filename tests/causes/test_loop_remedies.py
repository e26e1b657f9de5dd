"""Each library's remedy for a loop is applied as printed, and saves about what was predicted."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import hloscope

KEY = jax.random.key(0)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def linen_gradient(model, x):
    params = jax.eval_shape(model.init, KEY, x)
    return jax.grad(lambda params, x: jnp.sum(model.apply(params, x) ** 2)), params, x


def nnx_gradient(build, x):
    graph, params, rest = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    return jax.grad(lambda params, rest, x: jnp.sum(nnx.merge(graph, params, rest, copy=True)(x) ** 2)), params, rest, x


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(16)(nn.gelu(nn.Dense(64)(x))), None


def linen_layers(fixed):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            block = nn.remat(Mixer, prevent_cse=False) if fixed else Mixer
            return nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=12)()(x, None)[0]

    return linen_gradient(Model(), f32(512, 16))


def linen_rnn(fixed):
    cell = nn.remat(nn.GRUCell, prevent_cse=False) if fixed else nn.GRUCell
    return linen_gradient(nn.RNN(cell(32)), f32(32, 64, 8))


def own_scan_in_linen(fixed):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            w = self.param("w", nn.initializers.ones, (16, 16))

            def body(h, _):
                return nn.gelu(h @ w), None

            return lax.scan(jax.checkpoint(body) if fixed else body, x, None, length=16)[0]

    return linen_gradient(Model(), f32(512, 16))


def nnx_layers(fixed):
    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 12))

        def __call__(self, x):
            def body(x, layer):
                return x + nnx.gelu(layer(x))

            scan = nnx.scan(nnx.remat(body) if fixed else body, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return scan(x, self.layers)

    return nnx_gradient(Model, f32(512, 16))


def nnx_rnn(fixed):
    class Cell(nnx.GRUCell):
        def __call__(self, carry, inputs):
            return jax.checkpoint(super().__call__)(carry, inputs)

    cell = Cell if fixed else nnx.GRUCell
    return nnx_gradient(lambda: nnx.RNN(cell(8, 32, rngs=nnx.Rngs(0))), f32(32, 64, 8))


def equinox_rnn(fixed):
    def loss(cell, xs):
        def body(h, x):
            return jax.vmap(cell)(x, h), None

        return lax.scan(eqx.filter_checkpoint(body) if fixed else body, jnp.zeros((32, 32)), xs)[0].sum()

    return jax.grad(loss), eqx.filter_eval_shape(eqx.nn.GRUCell, 8, 32, key=KEY), f32(64, 32, 8)


def ode(fixed):
    diffrax = pytest.importorskip("diffrax")

    def loss(w, y):
        adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=6 if fixed else None)
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ w))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, y, adjoint=adjoint).ys.sum()

    return jax.grad(loss), f32(16, 16), f32(512, 16)


def trajectory(fixed):
    return lambda x: lax.scan(lambda h, _: (jnp.sin(h), None if fixed else h), x, None, length=32), f32(4096)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "cause", "words"),
    [
        (linen_layers, "loop_residuals", "nn.scan(nn.remat(Mixer, prevent_cse=False), ...)"),
        (linen_rnn, "loop_residuals", "nn.remat(GRUCell, prevent_cse=False)"),
        (own_scan_in_linen, "loop_residuals", "lax.scan(jax.checkpoint(body), ...)"),
        (nnx_layers, "loop_residuals", "nnx.scan(nnx.remat(body), ...)"),
        (nnx_rnn, "loop_residuals", "GRUCell whose __call__ returns jax.checkpoint(super().__call__)"),
        (equinox_rnn, "loop_residuals", "lax.scan(eqx.filter_checkpoint(body), ...)"),
        (ode, "loop_residuals", "RecursiveCheckpointAdjoint(checkpoints=6)"),
        (trajectory, "stacked_output", "Return None"),
    ],
)
def test_the_printed_remedy_saves_what_was_predicted(program, cause, words):
    before, after = (hloscope.analyze(*program(fixed)) for fixed in (False, True))
    finding = before.findings[0]
    assert (finding.cause, finding.sources[0].file) == (cause, __file__)
    assert words in finding.remedy
    assert finding.saving_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.25)


def test_the_results_of_a_map_are_no_history():
    assert not hloscope.analyze(lambda xs: lax.map(lambda x: jnp.outer(x, x), xs), f32(64, 64)).findings
