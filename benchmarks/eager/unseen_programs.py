"""Programs that were written after the last rule of the eager estimate. No rule may be made on them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import tensorflow as tf
import tensorflow_programs
from flax import nnx
from jax import lax
from jax_programs import KEY, equinox, f32, i32, initial, layers, mlp, training

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


@program
def linen_gated_feedforward():
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                h = nn.RMSNorm()(x)
                x = x + nn.Dense(96)(nn.silu(nn.Dense(384)(h)) * nn.Dense(384)(h))
            return x

    return training(lambda p, x: jnp.mean(Gated().apply(p, x) ** 2), initial(Gated(), f32(2048, 96)), f32(2048, 96))


@program
def nnx_cross_attention():
    def build():
        return nnx.MultiHeadAttention(4, 64, decode=False, rngs=nnx.Rngs(0))

    graph, params = nnx.split(nnx.eval_shape(build))

    def loss(params, queries, memory):
        return jnp.mean(jnp.square(nnx.merge(graph, params)(queries, memory)))

    return training(loss, params, f32(8, 128, 64), f32(8, 384, 64))


@program
def equinox_convolutions():
    def build():
        first, second = eqx.nn.Conv1d(8, 64, 5, key=KEY), eqx.nn.Conv1d(64, 64, 5, key=KEY)
        return eqx.nn.Sequential([first, eqx.nn.Lambda(jax.nn.elu), second, eqx.nn.Lambda(jnp.tanh)])

    weights, model = equinox(build)
    return training(lambda w, x: jax.vmap(model(w))(x).var(), weights, f32(32, 8, 512))


@program
def coupling_flow():
    def loss(params, x):
        log_volume = 0.0
        for block in params:
            left, right = jnp.split(x, 2, 1)
            shift, log_scale = jnp.split(mlp(block, left), 2, 1)
            x = jnp.concatenate([right * jnp.exp(log_scale) + shift, left], 1)
            log_volume += log_scale.sum(1)
        return jnp.mean(0.5 * jnp.sum(x**2, 1) - log_volume)

    return training(loss, [layers(32, 128, 64)] * 4, f32(4096, 64))


@program
def clipped_policy():
    def loss(params, states, actions, old, advantage):
        log_policy = jax.nn.log_softmax(mlp(params, states))
        ratio = jnp.exp(jnp.take_along_axis(log_policy, actions[:, None], 1)[:, 0] - old)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        entropy = -jnp.sum(jnp.exp(log_policy) * log_policy, 1)
        return -jnp.mean(gain + 0.01 * entropy)

    return training(loss, layers(32, 128, 256), f32(4096, 32), i32(4096), f32(4096), f32(4096))


@program
def spiking_neurons():
    def loss(params, inputs):
        def cell(voltage, x):
            voltage = params["leak"] * voltage + x @ params["in"]
            spikes = jax.nn.sigmoid(4 * (voltage - 1))
            return voltage * (1 - spikes), spikes

        return lax.scan(cell, jnp.zeros((inputs.shape[1], 256)), inputs)[1].mean()

    return jax.grad(loss), ({"leak": f32(256), "in": f32(32, 256)}, f32(16, 512, 32))


@program
def equinox_lstm_forecast():
    weights, model = equinox(lambda: eqx.nn.LSTMCell(16, 96, key=KEY))

    def loss(weights, sequences):
        def last(xs):
            return lax.scan(lambda state, x: (model(weights)(x, state), None), (jnp.zeros(96),) * 2, xs)[0][0]

        return jnp.mean(jnp.abs(jax.vmap(last)(sequences)))

    return training(loss, weights, f32(1024, 10, 16))


@program
def maxwell_design():
    def loss(density, source):
        permittivity = 1 + 11 * jax.nn.sigmoid(density)

        def advance(fields, amplitude):
            e, hx, hy = fields
            hx = hx - 0.5 * (jnp.roll(e, -1, 1) - e)
            hy = hy + 0.5 * (jnp.roll(e, -1, 0) - e)
            curl = hy - jnp.roll(hy, 1, 0) - hx + jnp.roll(hx, 1, 1)
            return ((e + 0.5 * curl / permittivity).at[8, 8].add(amplitude), hx, hy), None

        (e, _, _), _ = lax.scan(advance, (jnp.zeros_like(density),) * 3, source)
        return jnp.sum(e[-32:] ** 2)

    return jax.value_and_grad(loss), (f32(320, 320), f32(20))


@program
def spring_chain():
    def loss(stiffness, x):
        def energy(x):
            return jnp.sum(stiffness * (jnp.sqrt(jnp.diff(x) ** 2 + 0.01) - 1) ** 2)

        def advance(state, _):
            x, v = state
            v = v - 0.01 * jax.grad(energy)(x)
            return (x + 0.01 * v, v), None

        return jnp.std(lax.scan(advance, (x, jnp.zeros_like(x)), length=10)[0][0])

    return jax.grad(loss), (f32(65535), f32(65536))


@program
def cellular_automaton():
    def run(grid):
        def advance(_, grid):
            around = sum(jnp.roll(grid, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
            growth = 2 * jnp.exp(-((around - 3) ** 2) / 2) - 1
            return jnp.clip(grid + 0.1 * growth, 0, 1)

        return lax.fori_loop(0, 4, advance, grid)

    return run, (f32(1024, 1024),)


@program
def influence_scores():
    def scores(params, direction, xs, ys):
        def score(x, y):
            grads = jax.grad(lambda p: optax.l2_loss(mlp(p, x, jax.nn.swish), y).sum())(params)
            return sum(jnp.vdot(g, d) for g, d in zip(*map(jax.tree.leaves, (grads, direction)), strict=True))

        return jax.vmap(score)(xs, ys)

    return scores, (layers(48, 160, 160, 4), layers(48, 160, 160, 4), f32(160, 48), f32(160, 4))


@program
def saliency_maps():
    def attribute(params, x):
        path = jnp.linspace(0, 1, 32)[:, None, None] * x
        slopes = jax.vmap(jax.vmap(jax.grad(lambda x: mlp(params, x, jax.nn.relu)[0])))(path)
        return x * slopes.mean(0)

    return attribute, (layers(256, 384, 384, 4), f32(96, 256))


@program
def gauss_newton():
    def step(theta, t, y):
        def residual(theta):
            size, rate, phase = theta.reshape(3, -1, 1)
            return jnp.sum(size * jnp.exp(-rate * t) * jnp.cos(t + phase), 0) - y

        jacobian = jax.jacfwd(residual)(theta)
        return theta - jnp.linalg.solve(jacobian.T @ jacobian + jnp.eye(len(theta)), jacobian.T @ residual(theta))

    return step, (f32(48), f32(2048), f32(2048))


@program
def neighbour_embedding():
    def loss(y, affinity):
        norms = jnp.sum(y**2, 1)
        similarity = 1 / (1 + norms[:, None] + norms - 2 * y @ y.T)
        q = similarity / similarity.sum()
        return jnp.sum(affinity * jnp.log(affinity / q))

    return jax.value_and_grad(loss), (f32(1024, 2), f32(1024, 1024))


@program
def focal_loss():
    def loss(head, features, targets):
        p = jax.nn.sigmoid(features @ head)
        right = targets * p + (1 - targets) * (1 - p)
        return jnp.mean(-((1 - right) ** 2) * jnp.log(right + 1e-6))

    return training(loss, f32(32, 1024), f32(1024, 32), f32(1024, 1024))


@program
def hidden_markov():
    def likelihood(transitions, emissions):
        def advance(belief, emitted):
            return jax.nn.logsumexp(belief[:, :, None] + jax.nn.log_softmax(transitions), 1) + emitted, None

        return jax.nn.logsumexp(lax.scan(advance, emissions[0], emissions[1:])[0], 1).sum()

    return jax.grad(likelihood), (f32(64, 64), f32(13, 128, 64))


@program
def jacobi_solver():
    def solve(b):
        def improve(state):
            count, u = state
            return count + 1, u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4) + b

        return lax.while_loop(lambda state: (state[0] < 5) & (state[1].max() < 1e6), improve, (0, b))[1]

    return solve, (f32(1024, 1024),)


@program
def early_exit():
    def loss(params, x, go_on):
        def deeper(h):
            for block in params[1:]:
                h = h + mlp(block, h, jax.nn.relu)
            return h

        return jnp.mean(lax.cond(go_on > 0, deeper, lambda h: h, mlp(params[0], x)) ** 2)

    return training(loss, [layers(64, 512, 64)] * 5, f32(4096, 64), i32())


@program
def tf_image_classifier():
    shapes = (3, 3, 3, 16), (3, 3, 16, 32), (32, 10)
    first, second, head = weights = [tensorflow_programs.weight(*shape) for shape in shapes]

    def loss(x):
        x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, first, 1, "SAME")), 2, 2, "VALID")
        x = tf.nn.relu(tf.nn.conv2d(x, second, 1, "SAME"))
        return -tf.reduce_mean(tf.nn.log_softmax(tf.reduce_mean(x, (1, 2)) @ head)[:, 0])

    return tensorflow_programs.training(loss, weights, tensorflow_programs.f32(32, 64, 64, 3))


@program
def tf_normalised_residuals():
    weights = [tensorflow_programs.weight(256, 256) for _ in range(3)]

    def loss(x):
        for w in weights:
            centred = x - tf.reduce_mean(x, 1, keepdims=True)
            x = x + tf.tanh(centred * tf.math.rsqrt(tf.reduce_mean(centred**2, 1, keepdims=True) + 1e-5) @ w)
        return tf.reduce_mean(x * x)

    return tensorflow_programs.training(loss, weights, tensorflow_programs.f32(2048, 256))
