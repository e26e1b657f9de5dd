"""Small random steps to be run, with sizes that no number of chunks divides. The seed alone decides what one computes.

Each block maps x to an array of the same shape, so any can follow or hold any other.
"""

import functools
import random

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import io_callback
from shrinkable import normal

WIDTH, HIDDEN, WEIGHTS = 4, 19, 3


def random_step(seed, log, ending=None):
    """The step, and its arguments. Its effects append to `log`."""
    rng = random.Random(seed)
    ending = ending or rng.choice(_ENDINGS)
    may_order = ending not in (_per_example, _jacobian)
    maker = _Maker(rng, log, has_effects=rng.random() < 0.35, may_order=may_order)
    blocks = [maker.block(depth=0), maker.wrapped((_scan, _switch, _scan, _same_switch_twice)[seed % 4], depth=0)]
    forward, loss = _chained(rng.sample(blocks, 2)), rng.choice(_LOSSES)
    x, ws = normal(rng.choice([17, 71]), WIDTH, seed=seed), normal(WEIGHTS, WIDTH, HIDDEN, seed=seed + 1)

    def step(ws, x, number, key):
        return ending(lambda ws, x: loss(forward(x, (ws, number, key)), ws), ws, x)

    return step, (list(ws), x, jnp.int32(rng.randrange(3)), jax.random.key(seed))


def _chained(blocks):
    return lambda x, given: functools.reduce(lambda x, block: block(x, given), blocks, x)


class _Maker:
    def __init__(self, rng, log, has_effects, may_order):
        self.rng, self.log, self.has_effects, self.may_order = rng, log, has_effects, may_order

    def wrapped(self, wrapper, depth):
        return wrapper(self.rng, lambda: _chained([self.block(depth + 1) for _ in range(self.rng.choice([1, 1, 2]))]))

    def block(self, depth):
        rng = self.rng
        if self.has_effects and rng.random() < 0.25:
            return functools.partial(rng.choice(_EFFECTS), self.log, rng.randrange(1000), self.may_order)
        if depth < 2 and rng.random() < 0.3:
            return self.wrapped(rng.choice(_WRAPPERS + ([] if self.has_effects else _PURE_WRAPPERS)), depth)
        # Damped, since a chaotic program would blow rounding up into a difference.
        leaf, number, finish = rng.choice(_LEAVES), rng.randrange(WEIGHTS), rng.choice(_FINISHES)
        return lambda x, given: finish(leaf(x, given[0][number], given[2]) / 4) + x / 2


@jax.custom_vjp
def _halved_gradient(x):
    return jnp.sin(x)


_halved_gradient.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda cosine, cotangent: (cosine * cotangent / 2,))


def _causal(x, w, key):
    scores = jnp.where(jnp.tril(jnp.ones((len(x), len(x)), bool)), x @ x.T, -1e9)
    return jax.nn.softmax(scores) @ x


def _heads(x, w, key):
    heads = x.reshape(len(x), 2, -1)
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", heads, heads), axis=1)
    return jnp.einsum("hqk,khd->qhd", weights, heads).reshape(x.shape)


def _normalised(x, w, key):
    h = x @ w
    return ((h - h.mean(0)) * lax.rsqrt(h.var(0) + 1)) @ w.T


def _gated(x, w, key):
    one, other = jnp.split(jnp.pad(x @ w, ((0, 0), (0, 1))), 2, axis=1)
    return jnp.concatenate([one * jax.nn.sigmoid(other), other[:, ::-1]], 1)[:, 1:] @ w.T


def _convolved(x, w, key):
    h = lax.conv(x[:, None, :], w.T[:, None, :3], (1,), "SAME")
    return jnp.tanh(h).mean(1)


def _looked_up(x, w, key):
    pairs = jnp.cos(x @ x.T)
    picked = pairs[:, jnp.arange(WIDTH) * 3] + pairs.at[jnp.arange(3), 1].add(x[:3, 0])[:, :WIDTH]
    return picked + jnp.take_along_axis(pairs, jnp.arange(len(x))[:, None] // 2, 1)


def _rollout(row, w, key):
    def body(h, key):
        h = lax.cond(w[0, 0] > 0, jnp.sin, jnp.tanh, h + jax.random.uniform(key, h.shape))
        return h, h

    return w @ lax.scan(body, row @ w, jax.random.split(key, 4))[1].mean(0)


_LEAVES = [
    lambda x, w, key: jnp.tanh(x @ w) @ w.T,
    lambda x, w, key: jax.nn.softplus(x @ w) @ w.T / 4,
    lambda x, w, key: _halved_gradient(x @ w) @ w.T,
    lambda x, w, key: (jax.nn.relu(x @ w) * jax.random.bernoulli(key, 0.7, (len(x), HIDDEN))) @ w.T,
    lambda x, w, key: jnp.exp(-jnp.square(x[:, None] - x[None]).sum(2)) @ x / 4,
    lambda x, w, key: jnp.cumsum(jnp.sin(x @ x.T), 1).T @ x / len(x),
    lambda x, w, key: x * jax.nn.logsumexp(x @ x.T) + (x @ w).max(1, keepdims=True),
    lambda x, w, key: (lambda pairs: (pairs + pairs.T) @ x / 4)(jnp.sin(x @ w @ (x @ w[::-1]).T)),
    lambda x, w, key: jax.vmap(lambda row: jnp.sin(jnp.outer(row, w[0]) @ w.T).sum(0))(x),
    lambda x, w, key: (lambda pairs: x * pairs.max() + jnp.clip(pairs, -0.1, 0.2) @ x / 9)(jnp.sin(x @ w @ w.T @ x.T)),
    lambda x, w, key: jax.vmap(_rollout, (0, None, 0))(x, w, jax.random.split(key, len(x))),
    _causal,
    _heads,
    _normalised,
    _gated,
    _convolved,
    _looked_up,
]
_FINISHES = [jnp.tanh, jnp.sin, jax.nn.soft_sign]


def _scan(rng, chain):
    inner, length, reverse, unroll = chain(), rng.choice([1, 3, 4, 4, 6]), rng.random() < 0.3, rng.choice([1, 1, 2])
    uses_ys, scans_weights = rng.random() < 0.5, rng.random() < 0.5

    def block(x, given):
        ws, number, key = given

        def body(carry, own):
            x, count, key = carry
            key, drawn = jax.random.split(key)
            y = inner(x, ([own, *ws[1:]] if scans_weights else ws, number + count, drawn))
            return (y, count + 1, key), jnp.sin(y) * x

        stacked = ws[0] * jnp.linspace(0.5, 1, length)[:, None, None]
        (x, *_), ys = lax.scan(body, (x, 0, key), stacked, reverse=reverse, unroll=unroll)
        return x + jnp.tensordot(jnp.linspace(0, 0.5, length), ys, 1) if uses_ys else x

    return block


def _switch(rng, chain):
    branches = [chain(), rng.choice([chain, lambda: lambda x, given: x])(), chain()][: rng.choice([2, 3])]
    return lambda x, given: lax.switch(given[1] % len(branches), branches, x, given)


def _same_switch_twice(rng, chain):
    one, other = chain(), chain()

    def block(x, given):
        index = given[1] % 2
        first = lax.switch(index, [one, other], x, given)
        return lax.switch(index, [other, one], first, given) + first / 2

    return block


def _while(rng, chain):
    inner = chain()

    def block(x, given):
        still = lax.stop_gradient((x, given[0]))
        return x + lax.fori_loop(0, given[1] % 2 + 1, lambda _, y: inner(y, (still[1], *given[1:])), still[0]) / 2

    return block


def _vmap(rng, chain):
    inner = chain()

    def block(x, given):
        ws, number, key = given
        return jax.vmap(lambda x, n: inner(x, (ws, n, key)))(jnp.stack([x, -x]), number + jnp.arange(2)).mean(0)

    return block


def _inner_gradient(rng, chain):
    inner = chain()
    return lambda x, given: x - jnp.tanh(jax.grad(lambda x: jnp.sin(inner(x, given)).mean())(x))


_WRAPPERS = [_scan, _scan, _switch, _same_switch_twice, _while, lambda rng, chain: jax.jit(chain())]
_PURE_WRAPPERS = [_vmap, _inner_gradient, lambda rng, chain: jax.checkpoint(chain(), prevent_cse=rng.random() < 0.7)]


def _reported(log, number, may_order, x, given):
    jax.debug.callback(lambda _: log.append((may_order, number)), jnp.sin(x @ x.T).sum(), ordered=may_order)
    return x


def _from_the_host(log, number, may_order, x, given):
    def host(value):
        log.append((False, number))
        return value / 2

    still = lax.stop_gradient(x)
    return (
        jnp.sin(x * jax.pure_callback(host, jax.ShapeDtypeStruct(x.shape, x.dtype), still, vmap_method="expand_dims"))
        + x
    )


def _counted_on_the_host(log, number, may_order, x, given):
    def host(_):
        log.append((True, number))
        return jnp.float32(sum(is_ordered for is_ordered, _ in log) % 3 / 4)

    if not may_order:
        return x
    return jnp.sin(x * io_callback(host, jax.ShapeDtypeStruct((), "float32"), lax.stop_gradient(x), ordered=True)) + x


def _through_a_ref(log, number, may_order, x, given):
    ref = jax.new_ref(lax.stop_gradient(x))
    before = ref[...]
    ref[...] += 1
    return jnp.sin(x * before) * jnp.cos(x * ref[...])


_EFFECTS = [_reported, _reported, _from_the_host, _counted_on_the_host, _through_a_ref]


def _cross_entropy(x, ws):
    logits = jax.nn.log_softmax(x @ jnp.tile(jnp.concatenate(ws, 1), 2))
    return -jnp.take_along_axis(logits, jnp.arange(len(x))[:, None], 1).mean()


_LOSSES = [lambda x, ws: jnp.square(x).mean(), _cross_entropy]


def _gradient(loss, ws, x):
    return jax.value_and_grad(loss, (0, 1))(ws, x)


def _two_updates(loss, ws, x):
    for _ in range(2):
        ws = jax.tree.map(jnp.subtract, ws, jax.grad(loss)(ws, x))
    return ws


def _accumulated(loss, ws, x):
    return lax.map(lambda x: jax.value_and_grad(loss)(ws, x), jnp.stack([x, -x]))


def _per_example(loss, ws, x):
    return jax.vmap(jax.grad(loss), (None, 0))(ws, jnp.stack([x, x * x]))


def _jacobian(loss, ws, x):
    return jax.jacrev(lambda ws: jnp.sin(loss(ws, x) * jnp.arange(3.0)))(ws)


def _pulled_back_twice(loss, ws, x):
    value, pull_back = jax.vjp(loss, ws, x)
    first = pull_back(value)
    return first, pull_back(jnp.cos(first[1].sum()))


def _penalised(loss, ws, x):
    """As in a GAN's critic, one backward pass lies in the middle of another's forward pass."""

    def total(ws):
        return jnp.square(jax.grad(loss, 1)(ws, x)).sum() + loss(ws, x / 2) - loss(ws, -x)

    return jax.value_and_grad(total)(ws)


_ENDINGS = [
    *[_gradient] * 4,
    _two_updates,
    _accumulated,
    _per_example,
    _jacobian,
    _pulled_back_twice,
    _penalised,
    lambda loss, ws, x: loss(ws, x),
]
