"""Training steps in Flax and Equinox, for checking the eager estimate against a GPU allocator's peak.

usage: gpu_models.py MODEL FOLDER

Runs one step under `jax.disable_jit()`, and writes the peak and the step's unoptimised HLO into FOLDER. A process
has only one peak, so each model needs its own. Set XLA_PYTHON_CLIENT_PREALLOCATE=false to run several at once.
"""

import json
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


def linen(module, x, tx, loss=lambda y: jnp.mean(y**2)):
    return lambda p, x: loss(module.apply(p, x)), jax.eval_shape(module.init, jax.random.key(0), x), x, tx


def equinox(build, apply, x, tx):
    shapes = eqx.filter_eval_shape(build, jax.random.key(0))
    params, rest = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return lambda p, x: jnp.mean(jax.vmap(lambda row: apply(eqx.combine(p, rest), row))(x) ** 2), params, x, tx


def floats(*shape):
    return np.full(shape, 0.01, np.float32)


def encoder():
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(4)(x))
                x = nn.LayerNorm()(x + nn.Dense(256)(nn.relu(nn.Dense(1024)(x))))
            return x

    return linen(Encoder(), floats(32, 512, 256), optax.sgd(0.1))


def gated():
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(3):
                h = nn.RMSNorm()(x)
                x = x + nn.Dense(512)(nn.silu(nn.Dense(2048)(h)) * nn.Dense(2048)(h))
            return nn.Dense(8192)(x)

    return linen(Gated(), floats(16384, 512), optax.adam(0.1), lambda y: -jnp.mean(nn.log_softmax(y)[:, 0]))


def recurrent():
    return linen(nn.RNN(nn.OptimizedLSTMCell(512)), floats(2048, 24, 128), optax.adam(0.1))


def momentum():
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))
    return equinox(lambda key: eqx.nn.MLP(4096, 4096, 4096, 4, key=key), lambda f, x: f(x), floats(64, 4096), tx)


def adam():
    return equinox(
        lambda key: eqx.nn.MLP(2048, 2048, 2048, 7, key=key), lambda f, x: f(x), floats(64, 2048), optax.adam(0.1)
    )


def attention():
    def apply(layer, x):
        return layer(x, x, x, mask=jnp.tril(jnp.ones((len(x), len(x)), bool)))

    return equinox(lambda key: eqx.nn.MultiheadAttention(4, 256, key=key), apply, floats(16, 1024, 256), optax.sgd(0.1))


def main(model, folder):
    loss, params, x, tx = globals()[model]()

    def step(params, state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    shapes = (params, jax.eval_shape(tx.init, params), x)
    hlo = jax.jit(step).lower(*shapes).as_text("hlo", debug_info=True)
    Path(folder, f"{model}.before_optimizations.txt").write_text(hlo)
    arguments = jax.tree.map(lambda leaf: jax.device_put(np.full(leaf.shape, 0.01, leaf.dtype)), shapes)
    with jax.disable_jit():
        jax.block_until_ready(step(*arguments))
    peak_bytes = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    Path(folder, f"{model}.json").write_text(json.dumps({"jax": jax.__version__, "measured_eager_bytes": peak_bytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
