"""Attention is found however it is spelled. Off a GPU, the kernel's plain form stands in for cuDNN."""

import functools
import random

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from shrinkable import forced
from training import seeds

import hloscope
from hloscope.fixes.jax.attention.constants import Scope
from hloscope.fixes.jax.attention.finding import Refused
from hloscope.fixes.jax.catalog import with_edits
from hloscope.fixes.jax.replay import rewriting
from hloscope.fixes.jax.rewrites.fused_attention import edits_for, every_attention

BATCH, LENGTH, HEADS, DEPTH = 4, 32, 6, 8
CAUSAL = np.tri(LENGTH, dtype=bool)


def by_einsum(q, k, v, change=lambda scores: scores, softmax=jax.nn.softmax):
    scores = change(jnp.einsum("btnh,bsnh->bnts", q, k).astype("float32") * 0.3)
    return jnp.einsum("bnts,bsnh->btnh", softmax(scores).astype(v.dtype), v)


def masked(mask, fill=-1e30):
    return functools.partial(by_einsum, change=lambda scores: jnp.where(mask, scores, fill))


def by_vmap(q, k, v):
    def head(q, k, v):
        return jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / jnp.sqrt(q.shape[-1]), -jnp.inf)) @ v

    return jax.vmap(jax.vmap(head, 1, 1))(q, k, v)


def keys_first(q, k, v):
    flat = [x.swapaxes(1, 2).reshape(-1, LENGTH, DEPTH) for x in (q, k, v)]
    scores = (flat[1] @ flat[0].mT).reshape(BATCH, HEADS, LENGTH, LENGTH).astype("float32")
    weights = jnp.exp(scores - scores.max(2, keepdims=True))
    weights = (weights / weights.sum(2, keepdims=True)).astype(v.dtype).reshape(-1, LENGTH, LENGTH)
    return (flat[2].mT @ weights).reshape(BATCH, HEADS, DEPTH, LENGTH).transpose(0, 3, 1, 2)


def padding(q):
    """The data decide it, and about half of the examples have no key at all."""
    first = lax.stop_gradient(q)[:, 0, 0, 0]
    return (jnp.arange(LENGTH) < jnp.where(first > 0, 9 + 9 * first, 0)[:, None])[:, None, None]


def adding(bias):
    return lambda q, k, v: by_einsum(q, k, v, lambda scores: scores + bias(q))


def turned(x):
    return jnp.stack([x[..., DEPTH // 2 :], -x[..., : DEPTH // 2]], -1).reshape(x.shape)


def scanned(layer):
    def stack(q, k, v):
        return lax.scan(lambda x, _: (layer(x, k, v), None), q, length=2)[0]

    return stack


def constrained(scores):
    return lax.with_sharding_constraint(scores, NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x")))


def equinox(q, k, v):
    attention = functools.partial(eqx.nn._attention.dot_product_attention, mask=jnp.asarray(CAUSAL))
    return jax.vmap(jax.vmap(attention, 1, 1))(q, k, v)


def slopes(dtype):
    return (-np.abs(np.arange(LENGTH)[:, None] - np.arange(LENGTH)) / 2.0 ** np.arange(HEADS)[:, None, None]).astype(
        dtype
    )


# Each spelling comes with the window that must be found, and with the number of masks that remain.
FUSED = {
    "einsum": (by_einsum, None, 0),
    "vmap": (by_vmap, LENGTH, 0),
    "keys first": (keys_first, None, 0),
    "logsumexp": (functools.partial(by_einsum, softmax=lambda x: jnp.exp(jax.nn.log_softmax(x))), None, 0),
    "grouped": (lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True), LENGTH, 0),
    "window": (functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(4, 0)), 5, 0),
    "linen": (lambda q, k, v: nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0])), LENGTH, 0),
    "nnx": (lambda q, k, v: nnx.dot_product_attention(q, k, v, mask=nnx.make_causal_mask(q[..., 0, 0])), LENGTH, 0),
    "equinox": (equinox, LENGTH, 0),
    "inverted mask": (functools.partial(by_einsum, change=lambda x: jnp.where(~CAUSAL, -1e9, x)), LENGTH, 0),
    "added mask": (functools.partial(by_einsum, change=lambda x: x + jnp.where(CAUSAL, 0, -1e9)), LENGTH, 0),
    "looking ahead": (masked(CAUSAL.T), None, 1),
    "padding": (lambda q, k, v: masked(padding(q))(q, k, v), None, 1),
    "padding and causal": (
        lambda q, k, v: jax.nn.dot_product_attention(q, k, v, mask=padding(q), is_causal=True),
        None,
        1,
    ),
    "zero for no key": (
        lambda q, k, v: by_einsum(q, k, v, softmax=lambda x: jax.nn.softmax(jnp.where(m := padding(q), x, -1e9)) * m),
        None,
        1,
    ),
    "bias": (lambda q, k, v: by_einsum(q, k, v, lambda x: x + jnp.asarray(slopes("float32"), q.dtype)), None, 0),
    "added padding": (adding(lambda q: jnp.where(padding(q), 0, -1e9)), None, 0),
    "added mild padding": (adding(lambda q: (1 - padding(q).astype("float32")) * -1e4), None, 0),
    "added band": (adding(lambda q: jnp.where(CAUSAL.T, 0, -1e9)), None, 0),
    "subtracted padding": (lambda q, k, v: by_einsum(q, k, v, lambda x: x - 1e30 * ~padding(q)), None, 0),
    "bias that masks": (adding(lambda q: jnp.sort(jnp.where(padding(q), 0, -1e9).astype(q.dtype))), None, 0),
    "bias that masks, and causal": (
        lambda q, k, v: jax.nn.dot_product_attention(
            q, k, v, bias=jnp.sort(jnp.where(padding(q), 0, -1e9).astype(q.dtype)), is_causal=True
        ),
        LENGTH,
        0,
    ),
    "scaled in float32": (lambda q, k, v: by_einsum(q.astype("float32") / 1.7, k.astype("float32"), v), None, 0),
    "depth in pieces": (lambda q, k, v: by_einsum(turned(q), turned(k), v), None, 0),
    "checkpoint": (jax.checkpoint(masked(CAUSAL)), LENGTH, 0),
    "scan": (scanned(jax.checkpoint(by_vmap)), LENGTH, 0),
    "constraint": (functools.partial(by_einsum, change=constrained), None, 0),
}


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (gradient / 2,))


def with_dropout(scores):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape), jax.nn.softmax(scores) / 0.9, 0)


def reading_weights(q, k, v):
    kept = []
    result = by_einsum(q, k, v, softmax=lambda x: kept.append(jax.nn.softmax(x)) or kept[0])
    return result + jnp.sort(kept[0])[0, 0, 0, 0].astype(q.dtype)


REFUSED = {
    "soft cap": (functools.partial(by_einsum, change=lambda x: 50 * jnp.tanh(x / 50)), "soft cap"),
    "clip": (functools.partial(by_einsum, change=lambda x: jnp.clip(x, -500, 500)), "soft cap"),
    "weak mask": (masked(CAUSAL, -100), "more than a softmax"),
    "dropout": (functools.partial(by_einsum, softmax=with_dropout), "dropout"),
    "own gradient": (functools.partial(by_einsum, change=halved_gradient), "more than a softmax"),
    "read elsewhere": (reading_weights, "also read by sort"),
    "two added masks": (adding(lambda q: jnp.where(padding(q), 0, -1e9) + jnp.where(CAUSAL, 0, -1e9)), "all masked"),
    "learnt bias": (lambda q, k, v: by_einsum(q, k, v, lambda x: x + q[0, :, 0, 0]), "gradient of a bias"),
    "wide bias": (functools.partial(by_einsum, change=lambda x: x + slopes("float32")), "round its bias"),
    "float32": (lambda q, k, v: by_einsum(q.astype("float32") + 0.1, k, v), "16-bit"),
}


def arrays(seed=0):
    return [
        jnp.asarray(each, "bfloat16")
        for each in np.random.default_rng(seed).normal(size=(4, BATCH, LENGTH, HEADS, DEPTH))
    ]


def with_gradient(attention):
    def step(q, k, v, cotangent):
        result, pull_back = jax.vjp(attention, q, k, v)
        return result, *pull_back(cotangent.astype(result.dtype))

    return step


def fused(function, found):
    def rewrite(block):
        found.extend(every_attention(Scope(block)))
        edited = with_edits(block, edits_for(block))
        has_scores = any(op.name == "exp" for each in edited.everywhere() for op in each.ops)
        assert has_scores == any(isinstance(each, Refused) for each in found)
        return edited

    return rewriting(function, rewrite)


def assert_as_exact(function, edited, given):
    """Against a run in float32, the error may be at most twice the original's."""
    exact = jax.jit(function)(*(each.astype("float32") for each in given))
    for wanted, old, new in zip(
        *map(jax.tree.leaves, (exact, jax.jit(function)(*given), jax.jit(edited)(*given))), strict=True
    ):
        errors = [float(jnp.linalg.norm(each.astype("float32") - wanted)) for each in (old, new)]
        assert old.dtype == new.dtype and errors[1] <= 2 * errors[0], errors


@pytest.mark.parametrize(
    "name", [name if name == "einsum" else pytest.param(name, marks=pytest.mark.slow) for name in FUSED]
)
def test_attention_is_fused_with_its_gradient_however_it_is_spelled(name):
    (attention, window, masks), found = FUSED[name], []
    assert_as_exact(with_gradient(attention), fused(with_gradient(attention), found), arrays())
    assert found and [getattr(each, "reason", None) or (each.window, len(each.masks)) for each in found] == [
        (window, masks)
    ] * len(found)


@pytest.mark.parametrize(
    "name",
    ["vmap", *(pytest.param(name, marks=pytest.mark.slow) for name in ("padding", "added padding", "bias that masks"))],
)
def test_it_is_fused_inside_shard_map(name):
    rows, found = PartitionSpec("rows"), []
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    step = jax.shard_map(with_gradient(FUSED[name][0]), mesh=mesh, in_specs=rows, out_specs=rows)
    assert_as_exact(step, fused(step, found), arrays())
    assert [each.window for each in found] == [FUSED[name][1]]


def test_it_is_fused_without_a_gradient_and_with_that_of_one_array_alone():
    for function in (by_vmap, *(jax.grad(lambda *x: by_vmap(*x).astype("float32").var(), at) for at in (0, 2))):
        found = []
        assert_as_exact(function, fused(function, found), arrays()[:3])
        assert [each.formula.scale for each in found] == [pytest.approx(DEPTH**-0.5, rel=1e-2)]


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_kernel_would_not_match_is_left_alone_with_the_reason(name):
    (attention, reason), found = REFUSED[name], []
    jax.eval_shape(fused(with_gradient(attention), found), *arrays())
    assert len(found) == 1 and reason in found[0].reason


def test_without_the_kernel_its_plain_form_holds_only_some_rows_of_the_scores():
    step = with_gradient(masked(np.tri(509, dtype=bool)))
    given = [jnp.asarray(each, "bfloat16") for each in np.random.default_rng(0).normal(size=(4, 2, 509, 2, DEPTH))]
    assert_as_exact(step, fused(step, []), given)
    assert jax.jit(fused(step, [])).lower(*given).compile().memory_analysis().temp_size_in_bytes < 2 * 2 * 509 * 509


def test_a_loss_over_logits_is_no_attention():
    found, step = [], jax.grad(lambda x, w: jax.nn.log_softmax(x @ w)[:, 0].sum(), (0, 1))
    jax.eval_shape(
        rewriting(step, lambda block: found.extend(every_attention(Scope(block))) or block), *[jnp.ones((8, 8))] * 2
    )
    assert found == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4))
def test_later_edits_keep_the_results_of_fused_layers(seed):
    rng, applied = random.Random(seed), []
    layers = [FUSED[name][0] for name in rng.choices([name for name in FUSED if name != "constraint"], k=3)]
    step = with_gradient(
        lambda q, k, v: functools.reduce(lambda x, layer: x + layer(x, k, v).astype(x.dtype), layers, q)
    )
    steps = [
        ("fused_attention", 1),
        *((name, rng.randrange(8)) for name in ("chunks", "segments") if rng.random() < 0.8),
    ]
    assert_as_exact(step, forced(step, *steps, applied=applied), arrays(seed))
    assert ("fused_attention", 1) in applied


@pytest.mark.slow
def test_for_a_gpu_the_planner_takes_the_kernel_first_and_says_what_half_precision_would_gain():
    step, shape = with_gradient(masked(np.tri(2048, dtype=bool))), (4, 2048, 8, 64)
    with hloscope.target("h100"):
        half, wide = (
            hloscope.shrink(step, *[jax.ShapeDtypeStruct(shape, t)] * 4, budget="600MiB")
            for t in ("bfloat16", "float32")
        )
    assert half.fits and [edit.kind for edit in half.edits] == ["fused_attention"]
    assert half.frontier.added_work.iloc[-1] < 0
    assert "In bfloat16, the kernel would never store its 512 MiB of scores" in " ".join(wide.notes)
