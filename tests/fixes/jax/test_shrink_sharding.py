"""A shrunk step leaves its results on the devices where the original leaves them."""

import jax
import jax.numpy as jnp
import numpy
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from shrinkable import assert_close, forced, needs_shrink, normal, shrunk_once

import hloscope

pytestmark = needs_shrink
X, Y = normal(404, 8), normal(160, 8, seed=1)


def nearest(x, y):
    return {"best": jnp.sort(x @ y.T)[:, -2], "total": y.sum()}


def placed(array, *spec):
    return jax.device_put(array, NamedSharding(Mesh(numpy.reshape(jax.devices()[:4], (2, 2)), ("a", "b")), P(*spec)))


def assert_same(found, wanted):
    assert_close(found, wanted)
    assert jax.tree.map(lambda x: x.sharding, found) == jax.tree.map(lambda x: x.sharding, wanted)


@pytest.mark.parametrize("library", ["jit", "plain", "nnx", "equinox"])
def test_each_call_is_sharded_as_the_original_s_would_be(library):
    jit = {
        "jit": lambda: jax.jit,
        "plain": lambda: lambda function: function,
        "nnx": lambda: pytest.importorskip("flax.nnx", exc_type=ImportError).jit,
        "equinox": lambda: pytest.importorskip("equinox").filter_jit,
    }[library]()
    shrunk = shrunk_once(jit(nearest), placed(X, "a"), Y)
    for x in (placed(X, "a"), placed(X, ("a", "b")), X):
        assert_same(shrunk(x, Y), jax.jit(nearest)(x, Y))
    if library == "jit":
        x = placed(X, "a")
        assert_same(jax.jit(shrunk.function, **shrunk.jit_options)(x, Y), jax.jit(nearest)(x, Y))


def test_a_step_that_was_shrunk_on_one_device_is_sharded_too():
    x = placed(X, "b")
    assert_same(shrunk_once(jax.jit(nearest), X, Y)(x, Y), jax.jit(nearest)(x, Y))


def test_a_module_s_state_is_updated_once():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Nearest(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(len(X)))

    @nnx.jit
    def step(model, x):
        model.total[...] += nearest(x, Y)["best"]

    one, other, x = Nearest(), Nearest(), placed(X, "a")
    shrunk_once(step, one, x)(one, x)
    step(other, x)
    assert_same(one.total[...], other.total[...])


def test_a_target_s_plan_is_of_the_program_with_sharded_results():
    pytest.importorskip("jax_plugins")
    with hloscope.target("h100x4") as devices:
        rows = NamedSharding(Mesh(devices, "data"), P("data"))
        x, y = jax.ShapeDtypeStruct((4, 4096, 8), "float32", sharding=rows), jax.ShapeDtypeStruct((4096, 8), "float32")
        shrunk = shrunk_once(jax.jit(jax.vmap(nearest, (0, None))), x, y)
    assert shrunk.jit_options["out_shardings"]["best"].is_equivalent_to(rows, 2)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_shard_map_that_is_differentiated_from_outside_is_edited_in_both_passes(check_vma):
    def on_each_device(ws, x):
        for _ in range(2):
            x = x + jax.lax.psum(jnp.sin(jnp.tanh(x @ ws[0])) @ ws[1], "b") / 9
        return jnp.square(x).mean()[None]

    ws, x = [placed(normal(8, 512), None, "b"), placed(normal(512, 8), "b")], placed(normal(1024, 8), "a")
    specs = {"in_specs": ([P(None, "b"), P("b")], P("a")), "out_specs": P("a")}
    mapped = jax.shard_map(on_each_device, mesh=x.sharding.mesh, check_vma=check_vma, **specs)
    step = jax.jit(jax.value_and_grad(lambda ws, x: mapped(ws, x).mean()))
    shrunk = hloscope.shrink(step, ws, x, budget="600KiB")
    assert shrunk.fits and shrunk.before.allocated_bytes > 3 * shrunk.after.allocated_bytes
    assert_same(shrunk(ws, x), step(ws, x))
    applied = []
    assert_same(jax.jit(forced(step, ("segments", 1), ("fences", 0), applied=applied))(ws, x), step(ws, x))
    assert len(applied) == 2


def test_two_shard_maps_stay_apart_if_the_cotangent_depends_on_the_first():
    x = placed(X, "a")
    mapped = jax.shard_map(lambda x: jnp.sin(x @ x.T).sum(1), mesh=x.sharding.mesh, in_specs=P("a"), out_specs=P("a"))
    step = jax.grad(lambda x: jnp.square(mapped(x)).mean())
    assert_same(jax.jit(forced(step, ("chunks", 0)))(x), jax.jit(step)(x))
