"""JAX programs that are small enough to measure op by op on a CPU. Each returns a function and its arguments."""

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax

PROGRAMS = {}
KEY = jax.random.PRNGKey(0)


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def training(loss, params, *batch, tx=None):
    tx = tx or optax.sgd(0.1)

    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step, (params, jax.eval_shape(tx.init, params), *batch)


def initial(model, *inputs):
    return jax.eval_shape(model.init, KEY, *inputs)


def equinox(build):
    """Returns the shapes of a model's weights, and the function that makes a model of such weights."""
    shapes = eqx.filter_eval_shape(build)
    weights, rest = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return weights, lambda weights: eqx.combine(weights, rest)


def layers(*widths):
    return [(f32(a, b), f32(b)) for a, b in zip(widths, widths[1:], strict=False)]


def mlp(params, x, activation=jnp.tanh):
    for w, b in params[:-1]:
        x = activation(x @ w + b)
    w, b = params[-1]
    return x @ w + b


# Neural networks


@program
def linen_decoder():
    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(256, 64)(tokens)
            mask = nn.make_causal_mask(tokens)
            for _ in range(2):
                x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
                x = x + nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
            return nn.Dense(256)(x)

    def loss(params, tokens):
        return optax.softmax_cross_entropy_with_integer_labels(Decoder().apply(params, tokens), tokens).mean()

    return training(loss, initial(Decoder(), i32(8, 128)), i32(8, 128))


@program
def linen_resnet():
    class ResNet(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(16, (3, 3))(x)
            for _ in range(2):
                y = nn.relu(nn.GroupNorm(4)(nn.Conv(16, (3, 3))(x)))
                x = nn.relu(x + nn.Conv(16, (3, 3))(y))
            return nn.Dense(10)(x.mean((1, 2)))

    def loss(params, x, y):
        return optax.softmax_cross_entropy(ResNet().apply(params, x), jax.nn.one_hot(y, 10)).mean()

    return training(loss, initial(ResNet(), f32(32, 32, 32, 3)), f32(32, 32, 32, 3), i32(32))


@program
def linen_autoencoder():
    class Autoencoder(nn.Module):
        @nn.compact
        def __call__(self, x, noise):
            h = nn.elu(nn.Dense(512)(x))
            mean, log_variance = nn.Dense(64)(h), nn.Dense(64)(h)
            z = mean + noise * jnp.exp(0.5 * log_variance)
            return nn.Dense(784)(nn.elu(nn.Dense(512)(z))), mean, log_variance

    def loss(params, x, noise):
        logits, mean, log_variance = Autoencoder().apply(params, x, noise)
        divergence = -0.5 * jnp.sum(1 + log_variance - mean**2 - jnp.exp(log_variance))
        return optax.sigmoid_binary_cross_entropy(logits, x).sum() + divergence

    batch = f32(1024, 784), f32(1024, 64)
    return training(loss, initial(Autoencoder(), *batch), *batch, tx=optax.adam(0.1))


@program
def linen_remat_stack():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x + nn.Dense(128)(nn.silu(nn.Dense(512)(nn.RMSNorm()(x))))

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(4):
                x = nn.remat(Block)()(x)
            return x

    return training(lambda p, x: jnp.mean(Stack().apply(p, x) ** 2), initial(Stack(), f32(2048, 128)), f32(2048, 128))


@program
def nnx_mixer():
    class Mixer(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.LayerNorm(128, rngs=rngs)
            self.tokens = nnx.Linear(64, 64, rngs=rngs)
            self.up, self.down = nnx.Linear(128, 512, rngs=rngs), nnx.Linear(512, 128, rngs=rngs)

        def __call__(self, x):
            x = x + self.tokens(self.norm(x).swapaxes(1, 2)).swapaxes(1, 2)
            return x + self.down(nnx.gelu(self.up(x)))

    graph, params = nnx.split(nnx.eval_shape(lambda: Mixer(nnx.Rngs(0))))
    return training(lambda p, x: jnp.mean(jnp.abs(nnx.merge(graph, p)(x))), params, f32(32, 64, 128))


@program
def nnx_wide_adamw():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(*[part for _ in range(3) for part in (nnx.Linear(768, 768, rngs=rngs), nnx.relu)])

    graph, params = nnx.split(nnx.eval_shape(build))
    return training(lambda p, x: jnp.mean(nnx.merge(graph, p)(x) ** 2), params, f32(32, 768), tx=optax.adamw(0.1))


@program
def nnx_convolution_inference():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Conv(3, 32, (3, 3), rngs=rngs), nnx.Conv(32, 32, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(32, use_running_average=True, rngs=rngs)

        def __call__(self, x):
            x = nnx.leaky_relu(self.norm(self.first(x)))
            x = nnx.avg_pool(x, (2, 2), (2, 2))
            return nnx.relu(self.second(x)).mean((1, 2))

    graph, state = nnx.split(nnx.eval_shape(lambda: Net(nnx.Rngs(0))))
    return lambda state, x: nnx.merge(graph, state)(x), (state, f32(16, 64, 64, 3))


@program
def equinox_classifier():
    weights, model = equinox(lambda: eqx.nn.MLP(128, 32, 512, 3, jax.nn.softplus, key=KEY))

    def loss(weights, x, y):
        log_probabilities = jax.nn.log_softmax(jax.vmap(model(weights))(x))
        return -jnp.mean(jnp.take_along_axis(log_probabilities, y[:, None], 1))

    return training(loss, weights, f32(2048, 128), i32(2048), tx=optax.rmsprop(0.1))


@program
def equinox_attention():
    weights, model = equinox(lambda: eqx.nn.MultiheadAttention(4, 64, key=KEY))

    def loss(weights, xs):
        return jnp.mean(jax.vmap(lambda x: model(weights)(x, x, x))(xs) ** 2)

    return training(loss, weights, f32(8, 256, 64))


@program
def graph_network():
    def loss(params, nodes, senders, receivers):
        for block in params:
            edges = jnp.concatenate([nodes[senders], nodes[receivers]], -1)
            messages = mlp(block, edges, jax.nn.silu)
            nodes = nodes + jax.ops.segment_sum(messages, receivers, len(nodes))
        return jnp.mean(nodes**2)

    return training(loss, [layers(64, 64, 32)] * 2, f32(1024, 32), i32(16384), i32(16384))


@program
def radiance_field():
    def loss(params, points, target):
        angles = (points[..., None] * 2.0 ** jnp.arange(8)).reshape(*points.shape[:2], -1)
        raw = mlp(params, jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1), jax.nn.relu)
        alpha = 1 - jnp.exp(-jax.nn.softplus(raw[..., 3]))
        weights = alpha * jnp.exp(jnp.cumsum(jnp.log(1 - alpha + 1e-6), -1))
        colour = jnp.sum(weights[..., None] * jax.nn.sigmoid(raw[..., :3]), 1)
        return jnp.mean((colour - target) ** 2)

    return training(loss, layers(48, 96, 96, 4), f32(256, 64, 3), f32(256, 3))


@program
def attention_inference():
    def attend(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8.0
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -1e9)
        weights = jax.nn.softmax(scores)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    return attend, (f32(2, 512, 4, 32),) * 3


# Recurrent cells


@program
def linen_lstm():
    model = nn.RNN(nn.LSTMCell(128))
    return training(lambda p, x: jnp.mean(model.apply(p, x) ** 2), initial(model, f32(512, 12, 32)), f32(512, 12, 32))


@program
def equinox_gru():
    weights, model = equinox(lambda: eqx.nn.GRUCell(32, 128, key=KEY))

    def loss(weights, sequences):
        def encode(xs):
            return lax.scan(lambda h, x: (model(weights)(x, h),) * 2, jnp.zeros(128), xs)[1]

        return jnp.mean(jax.vmap(encode)(sequences) ** 2)

    return training(loss, weights, f32(512, 12, 32))


@program
def plain_rnn():
    def loss(params, xs, ys):
        def cell(h, x):
            h = jnp.tanh(x @ params["in"] + h @ params["hidden"])
            return h, h @ params["out"]

        _, predictions = lax.scan(cell, jnp.zeros((xs.shape[1], 256)), xs)
        return jnp.mean((predictions - ys) ** 2)

    params = {"in": f32(64, 256), "hidden": f32(256, 256), "out": f32(256, 64)}
    return training(loss, params, f32(24, 512, 64), f32(24, 512, 64))


@program
def unrolled_lstm():
    def loss(w, xs):
        h = c = jnp.zeros((xs.shape[1], 128))
        for x in xs:
            i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ w, 4, -1)
            c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return jnp.sum(h)

    return jax.grad(loss), (f32(160, 512), f32(8, 1024, 32))


@program
def selective_state_space():
    def loss(params, x):
        step = jax.nn.softplus(x @ params["step"])
        decay = jnp.exp(-step[..., None] * params["rate"])
        drive = (step * x)[..., None] * (x @ params["in"])[:, :, None]

        def advance(state, inputs):
            state = inputs[0] * state + inputs[1]
            return state, state.sum(-1)

        return jnp.mean(lax.scan(advance, jnp.zeros(decay.shape[1:]), (decay, drive))[1] ** 2)

    return training(loss, {"step": f32(64, 64), "rate": f32(64, 16), "in": f32(64, 16)}, f32(16, 64, 64))


@program
def parallel_recurrence():
    def loss(w, x):
        gate = jax.nn.sigmoid(x @ w)
        _, h = lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (gate, (1 - gate) * x))
        return jnp.mean(h**2)

    return jax.grad(loss), (f32(128, 128), f32(8, 1024, 128))


# Simulations


def laplacian(u):
    return jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u


@program
def wave_inversion():
    def misfit(speed, source, observed):
        def advance(state, _):
            previous, u = state
            following = 2 * u - previous + speed**2 * 0.1 * laplacian(u)
            return (u, following), following[0]

        _, recorded = lax.scan(advance, (source, source), length=24)
        return jnp.sum((recorded - observed) ** 2)

    return jax.grad(misfit), (f32(256, 256), f32(256, 256), f32(24, 256))


@program
def heat_history():
    def simulate(u):
        def advance(u, _):
            u = u + 0.1 * laplacian(u)
            return u, u

        return lax.scan(advance, u, length=24)[1]

    return simulate, (f32(512, 512),)


@program
def reaction_diffusion():
    def loss(feed, u, v):
        def advance(state, _):
            u, v = state
            reaction = u * v * v
            u = u + 0.2 * laplacian(u) - reaction + feed * (1 - u)
            v = v + 0.1 * laplacian(v) + reaction - (feed + 0.06) * v
            return (u, v), None

        (_, v), _ = lax.scan(advance, (u, v), length=12)
        return jnp.mean(v**2)

    return jax.value_and_grad(loss), (f32(256, 256),) * 3


@program
def gravity():
    def loss(velocity, position):
        def advance(state, _):
            x, v = state
            offset = x[:, None] - x[None]
            distance = jnp.sqrt(jnp.sum(offset**2, -1) + 0.1)
            v = v - 0.01 * jnp.sum(offset / distance[..., None] ** 3, 1)
            return (x + 0.01 * v, v), None

        return jnp.sum(lax.scan(advance, (position, velocity), length=8)[0][0] ** 2)

    return jax.grad(loss), (f32(256, 3), f32(256, 3))


@program
def pendulums():
    def loss(lengths, angle):
        def advance(_, state):
            angle, speed = state
            speed = speed - 0.01 * (9.8 / lengths * jnp.sin(angle) + 0.1 * speed * jnp.abs(speed))
            return angle + 0.01 * speed, speed

        return jnp.mean(jnp.cos(lax.fori_loop(0, 20, advance, (angle, jnp.zeros_like(angle)))[0]))

    return jax.grad(loss), (f32(65536), f32(65536))


@program
def option_greeks():
    def price(volatility, spot, noise):
        def advance(s, z):
            s = s * jnp.exp(-0.005 * volatility**2 + 0.1 * volatility * z)
            return s, s

        paths = lax.scan(advance, jnp.full(noise.shape[1], spot), noise)[1]
        return jnp.mean(jnp.maximum(paths.mean(0) - 1.0, 0.0))

    return jax.value_and_grad(price, (0, 1)), (f32(), f32(), f32(24, 65536))


@program
def burgers_checkpointed():
    def loss(u):
        @jax.checkpoint
        def advance(u, _):
            flux = 0.5 * u**2
            return u - 0.1 * (flux - jnp.roll(flux, 1)) + 0.01 * jnp.tanh(jnp.roll(u, -1) - u), None

        return jnp.sum(lax.scan(advance, u, length=16)[0] ** 2)

    return jax.grad(loss), (f32(262144),)


@program
def particle_filter():
    def likelihood(particles, noises, observations):
        def advance(x, inputs):
            noise, y = inputs
            x = 0.9 * x + jnp.sin(x) + noise
            log_weights = -0.5 * jnp.sum((x - y) ** 2, -1)
            weights = jax.nn.softmax(log_weights)
            chosen = jnp.argsort(weights)
            return x[chosen], jax.nn.logsumexp(log_weights)

        return lax.scan(advance, particles, (noises, observations))[1].sum()

    return likelihood, (f32(16384, 32), f32(8, 16384, 32), f32(8, 32))


# vmap of grad, and second derivatives


@program
def clipped_example_gradients():
    def step(params, xs, ys):
        grads = jax.vmap(jax.grad(lambda p, x, y: jnp.sum((mlp(p, x) - y) ** 2)), (None, 0, 0))(params, xs, ys)
        norms = jnp.sqrt(sum(jnp.sum(g.reshape(len(g), -1) ** 2, 1) for g in jax.tree.leaves(grads)))
        scale = 1 / jnp.maximum(norms, 1)
        clipped = jax.tree.map(lambda g: g * scale.reshape(-1, *[1] * (g.ndim - 1)), grads)
        return jax.tree.map(lambda g: g.mean(0), clipped)

    return step, (layers(64, 128, 128, 8), f32(192, 64), f32(192, 8))


@program
def meta_learning():
    def error(params, x, y):
        return jnp.mean((mlp(params, x, jax.nn.relu) - y) ** 2)

    def adapted_error(params, x, y):
        grads = jax.grad(error)(params, x, y)
        return error(jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), x, y)

    def loss(params, xs, ys):
        return jax.vmap(adapted_error, (None, 0, 0))(params, xs, ys).mean()

    return jax.grad(loss), (layers(16, 128, 128, 1), f32(64, 64, 16), f32(64, 64, 1))


@program
def ensemble_step():
    def step(params, x):
        grads = jax.grad(lambda p: jnp.mean(mlp(p, x, jax.nn.gelu) ** 2))(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    members = jax.tree.map(lambda leaf: f32(8, *leaf.shape), layers(32, 128, 128, 4))
    return jax.vmap(step, (0, None)), (members, f32(512, 32))


@program
def langevin_chains():
    def log_density(w, x, y):
        logits = x @ w
        return jnp.sum(y * logits - jnp.logaddexp(0, logits)) - 0.5 * jnp.sum(w**2)

    def step(chains, noise, x, y):
        return chains + 0.01 * jax.vmap(jax.grad(log_density), (0, None, None))(chains, x, y) + noise

    return step, (f32(256, 32), f32(256, 32), f32(4096, 32), f32(4096))


@program
def physics_informed():
    def loss(params, points):
        def residual(x):
            return jnp.trace(jax.hessian(lambda x: mlp(params, x)[0])(x)) - jnp.sin(x).prod()

        return jnp.mean(jax.vmap(residual)(points) ** 2)

    return jax.grad(loss), (layers(2, 64, 64, 1), f32(4096, 2))


@program
def newton_step():
    def step(w, x, y):
        def loss(w):
            return jnp.mean(jnp.exp(x @ w) - y * (x @ w))

        return w - jnp.linalg.solve(jax.hessian(loss)(w), jax.grad(loss)(w))

    return step, (f32(128), f32(8192, 128), f32(8192))


@program
def curvature_product():
    def product(params, direction, x):
        gradient = jax.grad(lambda p: jnp.mean(mlp(p, x, jax.nn.sigmoid) ** 2))
        return jax.jvp(gradient, (params,), (direction,))[1]

    return product, (layers(64, 256, 256, 8), layers(64, 256, 256, 8), f32(2048, 64))


@program
def tangent_kernel():
    def kernel(params, x):
        jacobian = jax.jacrev(lambda p: mlp(p, x)[:, 0])(params)
        rows = jnp.concatenate([j.reshape(len(x), -1) for j in jax.tree.leaves(jacobian)], 1)
        return rows @ rows.T

    return kernel, (layers(32, 128, 128, 1), f32(128, 32))


# Losses over large matrices


@program
def contrastive_loss():
    def loss(images, texts):
        images = images / jnp.linalg.norm(images, axis=1, keepdims=True)
        texts = texts / jnp.linalg.norm(texts, axis=1, keepdims=True)
        logits = images @ texts.T / 0.07
        labels = jnp.arange(len(logits))
        by_row = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        by_column = optax.softmax_cross_entropy_with_integer_labels(logits.T, labels)
        return jnp.mean(by_row + by_column)

    return jax.value_and_grad(loss, (0, 1)), (f32(1024, 64), f32(1024, 64))


@program
def distillation():
    def loss(head, hidden, teacher):
        student = jax.nn.log_softmax(hidden @ head / 2)
        target = jax.nn.softmax(teacher / 2)
        return jnp.sum(target * (jnp.log(target) - student))

    return jax.grad(loss), (f32(32, 4096), f32(512, 32), f32(512, 4096))


@program
def matrix_factorisation():
    def loss(factors, ratings, seen):
        error = jnp.where(seen > 0, factors[0] @ factors[1].T - ratings, 0)
        return optax.huber_loss(error).sum() + 0.1 * sum(jnp.sum(f**2) for f in factors)

    return training(loss, (f32(1024, 16), f32(1536, 16)), f32(1024, 1536), f32(1024, 1536))


@program
def kernel_discrepancy():
    def kernel(a, b):
        return jnp.exp(-jnp.sum((a[:, None] - b[None]) ** 2, -1) / 2)

    def loss(x, y):
        return kernel(x, x).mean() + kernel(y, y).mean() - 2 * kernel(x, y).mean()

    return jax.grad(loss), (f32(512, 8), f32(512, 8))


# Solvers and conditionals


@program
def sinkhorn():
    def distance(x, y):
        cost = jnp.sum(x**2, 1)[:, None] + jnp.sum(y**2, 1) - 2 * x @ y.T

        def update(g, _):
            f = -jax.nn.logsumexp(g - cost, 1)
            return -jax.nn.logsumexp(f[:, None] - cost, 0), None

        return lax.scan(update, jnp.zeros(len(y)), length=6)[0].mean()

    return jax.grad(distance), (f32(640, 4), f32(640, 4))


@program
def gaussian_process():
    def likelihood(scale, x, y):
        distance = jnp.sum((x[:, None] / scale - x[None] / scale) ** 2, -1)
        factor = jnp.linalg.cholesky(jnp.exp(-0.5 * distance) + jnp.eye(len(x)))
        return 0.5 * y @ jax.scipy.linalg.cho_solve((factor, True), y) + jnp.log(jnp.diag(factor)).sum()

    return jax.value_and_grad(likelihood), (f32(3), f32(640, 3), f32(640))


@program
def conjugate_gradients():
    def solve(b):
        return jax.scipy.sparse.linalg.cg(lambda u: u - 0.2 * laplacian(u), b + jnp.eye(len(b)), maxiter=6)[0]

    return solve, (f32(1024, 1024),)


@program
def diffrax_trajectories():
    def solve(w, y0):
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ w))
        saved = diffrax.SaveAt(steps=True)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.125, y0, saveat=saved, max_steps=16).ys

    return solve, (f32(32, 32), f32(4096, 32))


@program
def gated_experts():
    def loss(params, x, choices):
        for block, choice in zip(params, choices, strict=True):
            x = lax.cond(choice > 0, lambda p, x: x + mlp(p, x, jax.nn.gelu), lambda p, x: x + jnp.tanh(x), block, x)
        return jnp.mean(x**2)

    return jax.grad(loss), ([layers(128, 512, 128)] * 3, f32(8192, 128), [i32()] * 3)


@program
def piecewise_under_vmap():
    def response(kind, x):
        return lax.switch(kind, [lambda x: jnp.sin(x) * x, lambda x: jnp.exp(-(x**2)), jax.nn.softplus], x).sum()

    return jax.grad(lambda x, kinds: jax.vmap(response)(kinds, x).sum()), (f32(512, 1024), i32(512))
