"""Steps of the size and kind that fill a real card, each beside the remedy that a practitioner would write.

They are cases for shrink.py. The remedies keep the precision and the results, and use no vendor kernel.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax

BF16 = jnp.bfloat16


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def training(loss, params, *batch, tx=optax.adamw(1e-3)):
    def step(params, opt_state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    return step, (params, jax.eval_shape(tx.init, params), *batch), {"donate_argnums": (0, 1)}


def initial(model, *inputs):
    return jax.eval_shape(lambda *xs: model.init(jax.random.key(0), *xs), *inputs)


def dense(features, name):
    return nn.Dense(features, use_bias=False, dtype=BF16, name=name)


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def causal_attention(q, k, v, in_parts):
    def one_head(q, k, v):
        scores = (q @ k.T).astype(jnp.float32) / q.shape[-1] ** 0.5
        scores = jnp.where(jnp.tri(len(q), dtype=bool), scores, -1e30)
        return jax.nn.softmax(scores).astype(v.dtype) @ v

    heads = [x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in (q, k, v)]
    out = (
        lax.map(jax.checkpoint(lambda x: one_head(*x)), heads, batch_size=4) if in_parts else jax.vmap(one_head)(*heads)
    )
    return out.reshape(q.shape[0], q.shape[2], q.shape[1], -1).swapaxes(1, 2)


class Decoder(nn.Module):
    in_parts: bool = False

    @nn.compact
    def __call__(self, x, _=None):
        batch, length, width = x.shape
        h = nn.RMSNorm(dtype=BF16)(x)
        q = rotated(dense(width, "q")(h).reshape(batch, length, -1, 128))
        k, v = (dense(width // 4, name)(h).reshape(batch, length, -1, 128).repeat(4, 2) for name in "kv")
        x = x + dense(width, "o")(causal_attention(q, rotated(k), v, self.in_parts).reshape(x.shape))
        h = nn.RMSNorm(dtype=BF16)(x)
        return x + dense(width, "down")(nn.silu(dense(4 * width, "gate")(h)) * dense(4 * width, "up")(h)), None


def next_token_loss(hidden, table, tokens, in_parts):
    def rows(hidden, labels):
        logits = (hidden @ table.T.astype(BF16)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()

    hidden, labels = hidden.reshape(16, -1, hidden.shape[-1]), jnp.roll(tokens, -1, 1).reshape(16, -1)
    total = lax.map(jax.checkpoint(lambda x: rows(*x)), (hidden, labels)).sum() if in_parts else rows(hidden, labels)
    return total / tokens.size


class Language(nn.Module):
    layers: int
    width: int
    vocabulary: int
    scanned: bool = False
    remat: bool = False
    in_parts: bool = False

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocabulary, self.width, dtype=BF16)
        x, block = embed(tokens), nn.remat(Decoder, prevent_cse=not self.scanned) if self.remat else Decoder
        if self.scanned:
            stack = nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers)
            x, _ = stack(self.in_parts, name="layers")(x, None)
        else:
            for i in range(self.layers):
                x, _ = block(self.in_parts, name=f"layer_{i}")(x)
        return next_token_loss(nn.RMSNorm(dtype=BF16)(x), embed.embedding, tokens, self.in_parts)


def llama(fixed):
    """Three causes at once: activations, attention scores and logits. Mixed precision, unrolled layers."""
    model, tokens = Language(12, 1024, 65536, remat=fixed, in_parts=fixed), i32(8, 2048)
    return training(model.apply, initial(model, tokens), tokens)


def already_checkpointed(fixed):
    """The author has scanned and checkpointed the layers, and it still does not fit. The remedy accumulates gradients."""
    model, tokens = Language(24, 1024, 32768, scanned=True, remat=True), i32(64, 1024)
    params, tx = initial(model, tokens), optax.adamw(1e-3)
    if not fixed:
        return training(model.apply, params, tokens, tx=tx)

    def step(params, opt_state, tokens):
        add = lambda total, part: (optax.tree.add(total, jax.value_and_grad(model.apply)(params, part)), None)
        totals, _ = lax.scan(add, (0.0, optax.tree.zeros_like(params)), tokens.reshape(16, -1, tokens.shape[1]))
        value, grads = optax.tree.scale(1 / 16, totals)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    return step, (params, jax.eval_shape(tx.init, params), tokens), {"donate_argnums": (0, 1)}


def triangle_attention(fixed):
    """Inference on a pair representation, as in protein folding: memory grows with the cube of the length."""

    def rows(pair, bias, w):
        q, k, v = ((pair @ w[name]).reshape(*pair.shape[:-1], 4, 32) for name in "qkv")
        scores = jnp.einsum("...qhc,...khc->...hqk", q, k) / 32**0.5 + bias
        mixed = jnp.einsum("...hqk,...khc->...qhc", jax.nn.softmax(scores), v)
        return (jax.nn.sigmoid(pair @ w["gate"]) * mixed.reshape(pair.shape)) @ w["out"]

    def block(pair, w):
        for _ in range(2):
            h = jax.nn.standardize(pair)
            bias = (h @ w["bias"]).transpose(2, 0, 1)
            update = lax.map(lambda row: rows(row, bias, w), h, batch_size=32) if fixed else rows(h, bias, w)
            pair = (pair + update).swapaxes(0, 1)
        return pair, None

    weights = {name: f32(4, 128, 128) for name in ("q", "k", "v", "gate", "out")} | {"bias": f32(4, 128, 4)}
    return lambda weights, pair: lax.scan(block, pair, weights)[0], (weights, f32(768, 768, 128)), {}


def selective_scan(fixed):
    """State-space layers with an associative scan."""

    def mix(x, w):
        step = jax.nn.softplus(x @ w["step"])
        decay = jnp.exp(-step[..., None] * jnp.exp(w["rates"]))
        drive = (step * x)[..., None] * (x @ w["in"])[..., None, :]
        _, states = lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, drive))
        return x + jnp.einsum("ldn,ln->ld", states, x @ w["out"])

    def loss(layers, x):
        for w in layers:
            x = (
                lax.map(jax.checkpoint(lambda x: mix(x, w)), x, batch_size=2)
                if fixed
                else jax.vmap(mix, (0, None))(x, w)
            )
        return jnp.mean(x**2)

    layer = {"step": f32(512, 512), "rates": f32(512, 16), "in": f32(512, 16), "out": f32(512, 16)}
    return training(loss, [layer] * 4, f32(16, 1024, 512))


def physics_residual(fixed):
    """A loss on a network's Laplacian, so the gradient is a third derivative."""

    def field(layers, point):
        for w in layers[:-1]:
            point = jnp.tanh(point @ w)
        return (point @ layers[-1])[0]

    def loss(layers, points):
        residual = lambda point: jnp.trace(jax.hessian(field, 1)(layers, point)) - jnp.sin(point).prod()
        errors = lax.map(jax.checkpoint(residual), points, batch_size=8192) if fixed else jax.vmap(residual)(points)
        return jnp.mean(errors**2)

    return training(loss, [f32(3, 256), *[f32(256, 256)] * 4, f32(256, 1)], f32(131072, 3))
