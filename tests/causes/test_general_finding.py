"""A large value that no special cause fits is explained by its axis, and the remedy saves what was predicted."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from samples import file_of
from test_block_remedies import analyze, f32, marked_line

import hloscope

W = f32(64, 64)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, "int32")


def mapped(function, xs):
    return lax.map(function, xs, batch_size=len(xs) // 16)


def general(analysis):
    return [finding for finding in analysis.findings if finding.cause == "large_intermediate"]


def loop_state(fixed):
    def step(w, seeds):
        def settle(seed):
            return lax.while_loop(lambda x: abs(x).max() > 0.1, lambda x: jnp.tanh(x @ w) / 2, seed[:, None] * w).sum()

        return mapped(settle, seeds) if fixed else jax.vmap(settle)(seeds)  # change

    return step, W, f32(512, 64)


def inner_vmap(fixed):
    def step(w, seeds):
        def one(seed):
            return jnp.sort(seed[:, None] * w)[:, 0] @ seed

        def group(seeds):
            return (mapped(one, seeds) if fixed else jax.vmap(one)(seeds)).max()  # change

        return jax.vmap(group)(seeds * 2)

    return step, W, f32(2, 512, 64)


def energy(x):
    return abs(jnp.fft.fft(jnp.sin(x[:, None] * x))).sum()


def hessian(fixed):
    def step(x):
        if fixed:
            return mapped(lambda v: jax.jvp(jax.grad(energy), (x,), (v,))[1], jnp.eye(x.size))
        return jax.hessian(energy)(x)  # change

    return step, f32(128)


def forward_jacobian(fixed):
    def step(w, x):
        def f(x):
            return abs(jnp.fft.fft(jnp.sin(x[:, None] * w[0]) @ w)).sum(0)

        if fixed:
            return mapped(lambda v: jax.jvp(f, (x,), (v,))[1], jnp.eye(x.size)).T
        return jax.jacfwd(f)(x)  # change

    return step, W, f32(256)


def messages(fixed):
    def step(w, nodes, edges):
        def total(edges):
            return jax.ops.segment_sum(jnp.tanh(nodes[edges] @ w), edges, len(nodes))  # change

        if fixed:
            return lax.scan(lambda sums, part: (sums + total(part), None), 0 * nodes, edges.reshape(16, -1))[0]
        return total(edges)

    return step, W, f32(128, 64), i32(1 << 15)


def shifted_logits(fixed):
    def loss(params, tokens):
        def scores(h, tokens):
            logits = (h @ params["head"])[:, :-1].reshape(-1, 2048)  # change
            return (jax.nn.logsumexp(logits, 1) - logits[jnp.arange(len(logits)), tokens[:, 1:].ravel()]).mean()

        h = params["table"][tokens]
        for w in params["layers"]:
            h = jnp.tanh(h @ w)
        if fixed:
            return lax.map(jax.checkpoint(lambda row: scores(*row)), (h[:, None], tokens[:, None])).mean()
        return scores(h, tokens)

    return jax.grad(loss), {"table": f32(2048, 16), "head": f32(16, 2048), "layers": [f32(16, 16)] * 4}, i32(16, 256)


def checkpointed_model(fixed, normalise=lambda x: x):
    def loss(ws, x):
        for w in ws:
            x = jax.checkpoint(lambda x, w: x + jnp.sin(normalise(jnp.tanh(x @ w)) @ w))(x, w)  # change
        return jnp.sum(x**2)

    def in_parts(ws, x):
        def add(total, part):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(ws, part)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, ws), x.reshape(16, -1, 64))[0]

    return in_parts if fixed else jax.grad(loss), [W] * 3, f32(1 << 14, 64)


def diagonal(fixed):
    def step(a, b):
        return jnp.einsum("...ij,...ji->...i", a, b) if fixed else jnp.diagonal(a @ b)  # change

    return step, f32(2048, 8), f32(8, 2048)


@pytest.mark.parametrize(
    ("program", "summary", "remedy"),
    [
        (loop_state, "axis of 512", "Replace the jax.vmap at"),
        (inner_vmap, "is axis 1 of the argument `seeds`", "Replace the jax.vmap at"),
        (hessian, "Values of a second derivative", "Replace the jax.hessian at"),
        (forward_jacobian, "axis of 256", "Replace the jax.jacfwd at"),
        (messages, "is axis 0 of the argument `edges`", "all that has this axis"),
        (shifted_logits, "is axis 0 of the argument `tokens`", "lax.map(jax.checkpoint(f), rows"),
        (checkpointed_model, "is axis 0 of the argument `x`", "microbatches"),
        (diagonal, "only its diagonal is used", "jnp.einsum"),
    ],
)
def test_the_axis_is_named_and_the_remedy_saves_what_was_predicted(program, summary, remedy):
    before, after = analyze(*program(False)), analyze(*program(True))
    finding = max(before.findings, key=lambda finding: finding.saving_bytes)
    assert finding.cause == "large_intermediate"
    assert summary in finding.summary and remedy in finding.remedy
    assert ("second derivative" in finding.summary) == (program is hessian)
    assert finding.sources[0].line == marked_line(program)
    assert finding.saving_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.25)
    assert ("hloscope.shrink(" in str(before)) == (program is not diagonal)


def test_a_model_that_mixes_its_examples_is_not_told_to_use_microbatches():
    analysis = analyze(*checkpointed_model(False, lambda x: x / x.std(0)))
    assert general(analysis) and not any("microbatches" in finding.remedy for finding in analysis.findings)


def test_a_product_that_is_also_read_whole_is_not_called_a_diagonal():
    found = general(analyze(lambda a, b: jnp.diagonal(a @ b) + jnp.sort(a @ b)[:, 0], f32(1024, 8), f32(8, 1024)))
    assert found and not any("diagonal" in finding.summary for finding in found)


def test_a_vmap_over_an_identity_matrix_is_not_called_a_jacobian():
    def step(x):
        return jax.vmap(lambda v: jax.jvp(jax.grad(energy), (x,), (v,))[1])(jnp.eye(x.size))

    assert "Replace the jax.vmap at" in general(analyze(step, f32(128)))[0].remedy


def test_a_vmap_that_is_written_elsewhere_is_not_said_to_be_on_the_line():
    rows = jax.vmap(energy)

    def step(xs):
        return rows(xs * 2)

    assert "jax.vmap around" in analyze(step, f32(64, 128)).findings[0].summary


def test_an_axis_can_come_from_a_loop():
    def step(w, x):
        states = lax.scan(lambda h, _: (jnp.tanh(h @ w), h), x, None, length=256)[1]
        return jnp.sort(jnp.sin(states[:, :, None] * w[0]).reshape(256, -1))[:, 0]

    line = inspect.getsourcelines(step)[1] + 1
    assert f"each trip of the loop at test_general_finding.py:{line}" in analyze(step, W, f32(64)).findings[0].summary


@pytest.mark.parametrize("mixes_rows", [True, False])
def test_a_loop_that_joins_all_rows_on_every_trip_is_not_cut(mixes_rows):
    def step(x, y):
        def trip(_, h):
            return jnp.sort(h / h.sum(0 if mixes_rows else 1, keepdims=True))

        return lax.fori_loop(0, 9, trip, x[:, None] * y).max(1)

    analysis = analyze(step, f32(1024), f32(512))
    saves_most = max(finding.saving_bytes for finding in general(analysis)) > 0.8 * analysis.peak_bytes
    assert saves_most != mixes_rows


def test_a_value_that_cannot_be_cut_is_explained_and_shrink_is_not_offered():
    analysis = analyze(lambda x: jnp.fft.fft2(jnp.fft.fft2(x, (1024, 1024))).real.max(), f32(32, 32))
    assert all(finding.saving_bytes == 0 for finding in general(analysis))
    assert any("the fft at test_general_finding.py" in finding.summary for finding in general(analysis))
    assert not any(words in str(analysis) for words in ("hloscope.shrink(", "healthy", "would save much"))


@pytest.mark.parametrize("is_ragged", [True, False])
@pytest.mark.parametrize("target", [None, pytest.param("l4", marks=pytest.mark.slow)])
def test_a_densely_lowered_ragged_product_is_named(is_ragged, target):
    def step(x, ws, sizes):
        if is_ragged:
            return lax.ragged_dot(x, ws, sizes).sum(0)
        return jnp.einsum("grk,gkn->rn", jnp.where(sizes[:, None, None] > 0, x, 0), ws).sum(0)

    shapes = f32(4096, 256), f32(16, 256, 64), i32(16)
    if target:
        pytest.importorskip("jax_plugins.xla_cuda13")
        with hloscope.target(target):
            analysis = hloscope.analyze(step, *shapes)
    else:
        analysis = analyze(step, *shapes)
    assert any("ragged_dot is lowered densely" in finding.summary for finding in analysis.findings) == is_ragged


def test_the_axis_is_followed_without_the_unoptimised_module(tmp_path):
    whole = analyze(*inner_vmap(False))
    whole.save(tmp_path / "dump")
    file_of(tmp_path / "dump", "before_optimizations.txt").unlink()
    (finding,) = general(hloscope.load(tmp_path / "dump"))
    assert finding.saving_bytes == pytest.approx(general(whole)[0].saving_bytes, rel=0.1)


def test_a_sharded_axis_has_only_as_many_parts_as_one_device_has_rows():
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    step = jax.jit(lambda xs: jax.vmap(lambda x: jnp.sort((x[:, None] * x).ravel())[0])(xs), in_shardings=rows)
    assert "assumes 8 parts" in general(hloscope.analyze(step, f32(32, 256)))[0].remedy
