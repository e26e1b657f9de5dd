"""Programs of the kinds that the split left out of the known set. Rules may be made on them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax_programs import KEY, f32, i32, initial, layers, mlp, training

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


@program
def gradient_penalty():
    def loss(params, x):
        slopes = jax.grad(lambda x: mlp(params, x, jax.nn.silu).sum())(x)
        return jnp.mean((jnp.linalg.norm(slopes, axis=1) - 1) ** 2)

    return jax.grad(loss), (layers(64, 256, 256, 1), f32(2048, 64))


@program
def force_matching():
    def energy(params, x):
        distance = jnp.sqrt(jnp.sum((x[:, None] - x) ** 2, -1) + 1)
        return mlp(params, distance[..., None]).sum()

    def loss(params, xs, forces):
        return jnp.mean((jax.vmap(jax.grad(energy, 1), (None, 0))(params, xs) + forces) ** 2)

    return training(loss, layers(1, 32, 32, 1), f32(16, 32, 3), f32(16, 32, 3))


@program
def potential_hessian():
    def energy(x):
        squared = jnp.sum((x[:, None] - x) ** 2, -1) + 1
        return jnp.sum(squared**-6 - squared**-3)

    return jax.hessian(energy), (f32(64, 3),)


@program
def fisher_diagonal():
    model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(10)])

    def diagonal(params, xs, ys):
        def loss(params, x, y):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y)

        grads = jax.vmap(jax.grad(loss), (None, 0, 0))(params, xs, ys)
        return jax.tree.map(lambda g: jnp.mean((g - g.mean(0)) ** 2, 0), grads)

    return diagonal, (initial(model, f32(64)), f32(256, 64), i32(256))


@program
def linen_gru_tagger():
    class Tagger(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(16)(nn.RNN(nn.GRUCell(96))(x))

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(Tagger().apply(params, x), y).mean()

    return training(loss, initial(Tagger(), f32(512, 10, 48)), f32(512, 10, 48), i32(512, 10))


@program
def epidemic_rates():
    def loss(log_rates, infected):
        def advance(state, _):
            healthy, infected = state
            new = jnp.exp(log_rates[0]) * healthy * infected
            return (healthy - new, infected + new - jax.nn.sigmoid(log_rates[1]) * infected), new.sum()

        return jnp.sum(lax.scan(advance, (1 - infected, infected), length=20)[1] ** 2)

    return jax.grad(loss), (f32(2, 65536), f32(65536))


@program
def lorenz_orbits():
    def field(p):
        x, y, z = p
        return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def advance(p, _):
        first = field(p)
        second = field(p + 0.005 * first)
        return (p + 0.01 * second,) * 2

    return jax.vmap(lambda p: lax.scan(advance, p, length=40)[1]), (f32(32768, 3),)


@program
def scanned_layers():
    def loss(params, x):
        def layer(x, p):
            h = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * p["scale"]
            return x + jax.nn.relu(h @ p["up"]) @ p["down"], None

        return jnp.mean(lax.scan(layer, x, params)[0] ** 2)

    return training(loss, {"scale": f32(6, 256), "up": f32(6, 256, 1024), "down": f32(6, 1024, 256)}, f32(512, 256))


@program
def mixture_responsibilities():
    def update(x, means, scales):
        offset = x[:, None] - means
        standard = offset / scales
        log_density = -0.5 * jnp.sum(standard**2, -1) - jnp.log(scales).sum(-1)
        share = jax.nn.softmax(log_density)
        return jnp.sum(share[..., None] * offset**2, 0) / share.sum(0)[:, None]

    return update, (f32(4096, 16), f32(32, 16), f32(32, 16))


@program
def language_head():
    def loss(head, hidden, labels):
        logits = hidden @ head
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return training(loss, f32(32, 4096), f32(512, 32), i32(512))


@program
def dropout_inference():
    def predict(params, x):
        for number, (w, b) in enumerate(params):
            x = jax.nn.gelu(x @ w + b)
            x = x * jax.random.bernoulli(jax.random.fold_in(KEY, number), 0.9, x.shape)
        return x.mean(1)

    return predict, (layers(64, 512, 512, 512), f32(2048, 64))


@program
def mapped_rows():
    def loss(w, rows):
        return lax.map(lambda x: jnp.log1p(jnp.exp(x @ w)).sum(0), rows).std()

    return jax.value_and_grad(loss), (f32(64, 256), f32(12, 1024, 64))
