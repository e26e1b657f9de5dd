"""Each rewrite must come near the remedy that a person would write, by XLA's plan for a GPU."""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from shrinkable import needs_shrink

import hloscope

pytestmark = [
    pytest.mark.slow,
    needs_shrink,
    pytest.mark.skipif(not find_spec("jax_plugins"), reason="needs the gpu extra"),
]


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def block(x, w):
    """The mean over the batch rules out microbatches."""
    return x + jnp.sin((x - x.mean(0)) @ w) @ w.T


def checkpoint_if(fixed, function):
    return jax.checkpoint(function) if fixed else function


def layers(fixed):
    def loss(ws, x):
        for w in ws:
            x = checkpoint_if(fixed, block)(x, w)
        return jnp.mean(x**2)

    return jax.grad(loss), [f32(64, 2048)] * 5, f32(16384, 64)


def scanned(fixed):
    def trip(x, w):
        return block(x, w), None

    def loss(ws, x):
        return jnp.mean(lax.scan(checkpoint_if(fixed, trip), x, ws)[0] ** 2)

    return jax.grad(loss), f32(16, 64, 2048), f32(16384, 64)


def branches(fixed):
    def loss(ws, x):
        for w in ws:
            x = lax.cond(w[0, 0] > 0, checkpoint_if(fixed, block), lambda x, w: x, x, w)
        return jnp.mean(x**2)

    return jax.grad(loss), [f32(64, 2048)] * 3, f32(16384, 64)


def running_sum(fixed):
    def step(x, ws):
        total = 0
        for w in ws:
            total = total + jnp.tanh(x @ w)
            if fixed:
                total, x = lax.optimization_barrier((total, x))
        return total

    return step, f32(16384, 1024), [f32(1024, 1024)] * 10


def all_pairs(fixed):
    def step(x):
        def rows(part):
            return jax.nn.softmax(part @ x.T) @ x

        return lax.map(rows, x.reshape(16, -1, 1024)) if fixed else rows(x)

    return step, f32(16384, 1024)


def rollouts(fixed):
    def spread(x):
        path = lax.scan(lambda x, _: (jnp.tanh(x) + 1, x), x, length=200)[1]
        return jnp.abs(path - path.mean(0)).max()

    return (lambda xs: lax.map(spread, xs, batch_size=512) if fixed else jax.vmap(spread)(xs)), f32(8192, 256)


def wide_batch(fixed):
    def part(ws, x):
        for w in ws:
            x = jnp.sin(x @ w)
        return x.sum()

    def loss(ws, x):
        return lax.map(jax.checkpoint(lambda x: part(ws, x)), x.reshape(16, -1, 4)).sum() if fixed else part(ws, x)

    return jax.grad(loss), [f32(4, 256), *[f32(256, 256)] * 7], f32(1 << 19, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (layers, "recompute_values"),
        (scanned, "recompute_scan"),
        (branches, "recompute_branches"),
        (running_sum, "fence"),
        (wide_batch, "microbatch"),
        (all_pairs, "chunk"),
        (rollouts, "chunk"),
    ],
)
def test_it_comes_near_the_remedy_by_hand(case, kind):
    with hloscope.target("h100"):
        by_hand_bytes = hloscope.analyze(*case(True)).allocated_bytes
        shrunk = hloscope.shrink(*case(False), budget=int(1.2 * by_hand_bytes))
    assert shrunk.fits, str(shrunk)
    (edit,) = shrunk.edits
    assert (edit.kind, edit.sources[0].file) == (kind, __file__)
    assert edit.has_recipe == (case in (layers, scanned, branches, rollouts))
    assert len(shrunk.frontier) <= 6


def test_a_looser_budget_is_met_with_fewer_parts_and_less_added_work():
    with hloscope.target("h100"):
        plain_bytes = hloscope.analyze(*wide_batch(False)).allocated_bytes
        loose, tight = (hloscope.shrink(*wide_batch(False), budget=plain_bytes // share) for share in (3, 40))
    assert loose.fits and tight.fits and loose.after.allocated_bytes > plain_bytes / 6
    assert (
        loose.frontier[loose.frontier.chosen].added_work.item()
        < tight.frontier[tight.frontier.chosen].added_work.item()
    )


@pytest.mark.slow
def test_what_remains_has_its_reason_and_the_batch_that_would_fit():
    def step(x):
        return jnp.sort((x @ x.T).ravel())[:9]

    with hloscope.target("h100"):
        text = " ".join(str(hloscope.shrink(step, f32(4096, 8), budget="16MiB")).split())
        normalised = " ".join(str(hloscope.shrink(*layers(False), budget="12MiB")).split())
    line = step.__code__.co_firstlineno + 1
    assert f"sort at test_shrink_savings.py:{line} needs all entries at once" in text and "a batch of about" in text
    assert "needs a statistic of the whole axis" in normalised


def test_shifted_logits_of_one_sequence_run_in_parts_of_the_vocabulary():
    def loss(table, hidden, tokens):
        logits = (hidden @ table.T)[:, :-1].reshape(-1, len(table))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[0, 1:, None], 1).mean()

    with hloscope.target("h100"):
        shapes = f32(32768, 64), f32(1, 8192, 64), jax.ShapeDtypeStruct((1, 8192), "int32")
        shrunk = hloscope.shrink(jax.grad(loss, (0, 1)), *shapes, budget="256MiB")
    assert shrunk.fits and shrunk.before.allocated_bytes > 8 * shrunk.budget_bytes, str(shrunk)


@pytest.mark.slow
def test_a_sharded_batch_runs_in_parts_without_moving_data():
    with hloscope.target("h100x4") as devices:
        mesh, (step, ws, x) = jax.sharding.Mesh(devices, "data"), wide_batch(False)
        x = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P("data")))
        shrunk = hloscope.shrink(jax.jit(step), ws, x, budget="128MiB")
    opcodes = {node["opcode"] for _, node in shrunk.after.graph.nodes(data=True)}
    assert shrunk.fits and shrunk.edits[0].kind == "microbatch"
    assert not any(opcode.startswith(("all-gather", "all-to-all", "collective-permute")) for opcode in opcodes)
