"""What hloscope says of a sharded program, on four CPU devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hloscope
from hloscope.parse.attributes import AttributeText

WIDTH = 256
MATRIX_BYTES = WIDTH * WIDTH * 4


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))


@pytest.fixture(params=["shardy", "gspmd"])
def partitioner(request):
    earlier = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param == "shardy")
    yield request.param
    jax.config.update("jax_use_shardy_partitioner", earlier)


def placed(mesh, spec, rows=WIDTH):
    return jax.ShapeDtypeStruct((rows, WIDTH), "float32", sharding=NamedSharding(mesh, spec))


def training(mesh, weight_spec, state_spec):
    def step(params, opt_state, x):
        grads = jax.grad(lambda ws: jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1]).sum())(params)
        mu = [0.9 * m + g for m, g in zip(opt_state[0], grads, strict=True)]
        nu = [0.9 * n + g * g for n, g in zip(opt_state[1], grads, strict=True)]
        return [w - m / jnp.sqrt(n) for w, m, n in zip(params, mu, nu, strict=True)], [mu, nu]

    state = [placed(mesh, weight_spec)] * 2, [[placed(mesh, state_spec)] * 2] * 2
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=jax.tree.map(lambda a: a.sharding, state))
    return hloscope.analyze(jitted, *state, placed(mesh, P("data"), rows=8))


def about_the_state(analysis):
    return [f for f in analysis.findings if f.cause == "replicated" and "opt_state" in f.remedy]


@pytest.mark.parametrize("weight_spec", [P(), P(("data", "model"))], ids=["data parallel", "fully sharded"])
def test_the_printed_spec_saves_what_was_predicted(mesh, partitioner, weight_spec):
    before = training(mesh, weight_spec, P())
    (finding,) = about_the_state(before)
    printed = re.search(r"NamedSharding\(mesh, (P\(.*?\))\)\.", finding.remedy)[1]
    after = training(mesh, weight_spec, eval(printed, {"P": P, "mesh": mesh}))
    assert finding.bytes == 4 * MATRIX_BYTES
    assert before.allocated_bytes - after.allocated_bytes == pytest.approx(finding.saving_bytes, rel=0.25)
    assert not about_the_state(after)


def test_arguments_are_grouped_with_their_sharding(mesh, partitioner):
    analysis = training(mesh, P(None, "model"), P())
    state, weights, _ = analysis.sharding.arguments
    assert (state.name, state.count, state.spec, state.copies) == ("opt_state[0][0]", 4, "P()", 4)
    assert (weights.shard_shape, weights.copies, weights.bytes) == ("f32[256,128]", 2, MATRIX_BYTES)
    names_its_axes = partitioner == "shardy" or jax.__version_info__ >= (0, 12)
    assert weights.spec == ("P(None, 'model')" if names_its_axes else None)
    assert analysis.to_dict()["sharding"]["replicated_bytes"] == 4 * MATRIX_BYTES
    assert re.search(r"4 × f32\[256,256\] +replicated +opt_state", repr(analysis))


def test_a_partial_sum_is_not_yet_reduced(mesh):
    def product(x):
        return jax.lax.psum(x.T @ x, "data").sum(0)

    step = jax.shard_map(product, mesh=mesh, in_specs=P("data"), out_specs=P())
    sharding = hloscope.analyze(step, placed(mesh, P("data"), rows=8)).sharding
    assert (sharding.unreduced_bytes, sharding.gathered_bytes) == (MATRIX_BYTES, 0)


def test_one_device_has_no_sharding():
    analysis = hloscope.analyze(jnp.sin, jnp.ones(4))
    assert analysis.sharding is None
    assert analysis.to_dict()["sharding"] is None


def test_the_newer_spelling_names_the_axes():
    attributes = AttributeText(", sharding={mesh['a'=2,'b'=4], [{}, {'a', 'b'}]}")
    assert (attributes.sharding_axes, attributes.mesh) == (((), ("a", "b")), {"a": 2, "b": 4})
