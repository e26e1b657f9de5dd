"""Each kind of step that `analyze` takes can be shrunk, and the result is called in its place."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from shrinkable import assert_close, kernel_loss, needs_shrink, normal, shrunk_once

import hloscope
from hloscope import HloscopeError

pytestmark = needs_shrink
W, X = normal(4, 4), normal(256, 4, seed=1)


def shapes(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


@jax.jit
def descend(w, x):
    return w - jax.grad(kernel_loss)(w, x)


@dataclasses.dataclass
class Settings:
    scale: float


def test_a_plain_function_keeps_its_python_values_and_compiles_once_for_each():
    traces = []

    def step(w, batch, mode, *, settings, rate):
        traces.append(mode)
        loss = kernel_loss(w, batch["x"]) * settings.scale * rate
        return {"loss": -loss if mode == "negated" else loss, "mode": mode}

    settings, batch, loss = Settings(2.0), {"x": numpy.asarray(X)}, kernel_loss(W, X)
    shrunk = shrunk_once(step, W, batch, "plain", settings=settings, rate=0.5)
    result = shrunk(W, batch, "negated", settings=settings, rate=0.5)
    assert result["mode"] == "negated"
    assert_close(result["loss"], -loss)
    traces.clear()
    assert_close(shrunk(W, batch, "negated", settings=Settings(2.0), rate=1.5)["loss"], -3 * loss)
    assert traces == []
    settings.scale = 4.0
    assert_close(shrunk(W, batch, "negated", settings=settings, rate=0.5)["loss"], -2 * loss)


def test_a_number_that_gives_a_shape_is_static_also_in_a_method():
    class Trainer:
        def loss(self, w, x, rows):
            return kernel_loss(w, x[:rows])

    shrunk = shrunk_once(functools.partial(Trainer().loss, W), X, 256)
    assert_close(shrunk(X, 201), kernel_loss(W, X[:201]))


def test_a_jit_keeps_its_static_and_donated_arguments_from_shapes_alone():
    @functools.partial(jax.jit, static_argnames="times", donate_argnums=0)
    def step(w, x, times):
        return descend(w, x) * len(times)

    shrunk = shrunk_once(step, *shapes((W, X)), times="ab")
    for function in (shrunk, jax.jit(shrunk.function, **shrunk.jit_options)):
        w, x = W.copy(), X.copy()
        assert_close(function(w, x, "abc"), 3 * descend(W, X))
        assert w.is_deleted() and not x.is_deleted()


def test_the_options_of_a_partial_jit_count_from_the_arguments_that_are_left():
    step = jax.jit(
        lambda name, x, w, times, mode: descend(w, x) * len(times), static_argnums=(0, 3, 4), donate_argnums=2
    )
    shrunk = shrunk_once(functools.partial(step, "name", X, mode="train"), W, "ab")
    for function in (shrunk, jax.jit(shrunk.function, **shrunk.jit_options)):
        w = W.copy()
        assert_close(function(w, "ab"), 2 * descend(W, X))
        assert w.is_deleted() and not X.is_deleted()


def test_a_transformation_around_a_jit_is_not_taken_off_with_it():
    shrunk = shrunk_once(jax.grad(jax.jit(kernel_loss)), W, X)
    assert_close(shrunk(W, X), jax.grad(kernel_loss)(W, X))


def test_other_shapes_are_rewritten_anew():
    shrunk, larger = shrunk_once(descend, W, X), normal(509, 4)
    assert_close(shrunk(W, larger), descend(W, larger))
    compiled = jax.jit(shrunk.function, **shrunk.jit_options).lower(W, larger).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 509 * 509 * 4 / 2


def test_keys_and_weak_types_come_back_as_they_would():
    def step(key, x, rate):
        key, own = jax.random.split(key)
        pairs = jax.lax.reduce_max(jnp.sin(jnp.full((256, 256), rate) * 2), (1,))
        return key, kernel_loss(W * (jax.random.bits(own) % 3), x), pairs, rate * 2

    key = jax.random.key(0)
    found, wanted = shrunk_once(step, shapes(key), X, 0.5)(key, X, 0.5), jax.jit(step)(key, X, 0.5)
    assert list(map(jax.typeof, found)) == list(map(jax.typeof, wanted))
    assert found[0] == wanted[0] and found[2].weak_type
    assert_close(found[1:], wanted[1:])


def test_a_function_that_jax_compiles_in_another_way_is_left_as_it_is():
    step, batch = jax.pmap(kernel_loss, in_axes=(None, 0)), jnp.stack([X, -X])
    shrunk = hloscope.shrink(step, W, batch)
    assert not shrunk.edits and "Nothing was changed" in shrunk.notes[0]
    assert_close(shrunk(W, batch), step(W, batch))


def batched(w, xs):
    return jax.vmap(kernel_loss, (None, 0))(w, xs), xs * 2


def sharded_step(devices):
    mesh = Mesh(numpy.array(devices), ("data",))
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    return jax.jit(batched, in_shardings=(whole, split), out_shardings=(whole, split), donate_argnums=1)


def test_shardings_survive():
    step, xs = sharded_step(jax.devices()[:4]), numpy.asarray(normal(4, 256, 4))
    shrunk, wanted = shrunk_once(step, W, xs), step(W, xs)
    for function in (shrunk, jax.jit(shrunk.function, **shrunk.jit_options)):
        found = function(W, xs)
        assert [each.sharding for each in found] == [each.sharding for each in wanted]
        assert_close(found, wanted)


@pytest.mark.slow
def test_explicit_sharding_survives_and_a_shard_map_stays_whole():
    def step(w, xs):
        xs = jax.shard_map(lambda x: x - jax.lax.pmean(x, "data"), out_specs=P("data"))(xs)
        return jax.value_and_grad(lambda w: batched(w, xs)[0].sum())(w), batched(w, xs)

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        w, xs = jax.device_put(W, P()), jax.device_put(normal(4, 256, 4), P("data"))
        found, wanted = shrunk_once(jax.jit(step), w, xs)(w, xs), jax.jit(step)(w, xs)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, wanted)
    assert_close(found, wanted)


@pytest.mark.slow
def test_a_step_on_a_target_s_devices_is_shrunk_but_cannot_be_verified():
    pytest.importorskip("jax_plugins")
    with hloscope.target("h100x8") as devices:
        step = sharded_step(devices)
        shrunk = shrunk_once(step, shapes(W), jax.ShapeDtypeStruct((8, 32768, 4), "float32"))
    assert shrunk.jit_options["in_shardings"][1].mesh.size == 8
    with pytest.raises(HloscopeError, match="sharded over a target's devices"):
        shrunk.verify(W, normal(8, 16, 4))


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_model(nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.calls = nnx.Param(W.copy()), nnx.Variable(jnp.zeros((), int))

        def step(self, x, mode="test"):
            x = x * (1 + self.calls[...] / 10)
            loss, gradient = nnx.value_and_grad(lambda w: kernel_loss(w[...], x))(self.w)
            self.w[...] -= jax.tree.leaves(gradient)[0] * len(mode) / 10
            self.calls[...] += 1
            return loss

    return Model()


NNX_STEPS = {
    "jit": lambda nnx, model: (nnx.jit(type(model).step, static_argnums=2, donate_argnums=0), (model, X, "test")),
    "tree mode": lambda nnx, model: (nnx.jit(type(model).step, graph=False), (model, X)),
    "method": lambda nnx, model: (model.step, (X, "test")),
    "cached partial": lambda nnx, model: (nnx.cached_partial(nnx.jit(type(model).step), model), (X,)),
}


@pytest.mark.parametrize("kind", NNX_STEPS)
def test_an_nnx_step_updates_its_state_when_called_and_only_then(nnx, kind):
    model, twin = nnx_model(nnx), nnx_model(nnx)
    step, args = NNX_STEPS[kind](nnx, model)
    shrunk = shrunk_once(step, *args)
    if kind == "jit":
        verified = shrunk.verify(*args)
        assert verified.difference < 1e-3  # the loss's terms cancel to 4e-4, so rounding shows in it
    assert model.calls[...] == 0
    for function in (shrunk, nnx.jit(shrunk.function, static_argnums=2) if kind == "jit" else shrunk):
        assert_close(function(*args), twin.step(X, "test"))
    assert model.calls[...] == twin.calls[...] == 2
    assert_close(model.w[...], twin.w[...])


@pytest.mark.parametrize("kind", ["plain", "donating", "module"])
def test_an_equinox_step_takes_and_returns_modules(kind):
    eqx = pytest.importorskip("equinox", exc_type=ImportError)

    class Model(eqx.Module):
        w: jax.Array
        finish: object

        def __call__(self, x):
            return Model(self.finish(descend(self.w, x)), self.finish)

    model, x = Model(W.copy(), jnp.tanh), X.copy()
    step, args = {
        "plain": (lambda x, model: model(x), (x, model)),
        "donating": (eqx.filter_jit(lambda x, model: model(x), donate="all-except-first"), (x, model)),
        "module": (eqx.filter_jit(model, donate="all"), (x,)),
    }[kind]
    shrunk = shrunk_once(step, *jax.tree.map(lambda leaf: shapes(leaf) if eqx.is_array(leaf) else leaf, args))
    if kind == "module":
        assert shrunk.verify(*args).difference < 1e-4
    assert not model.w.is_deleted()
    if kind == "plain":
        assert_close(eqx.filter_jit(shrunk.function, **shrunk.jit_options)(*args).w, jnp.tanh(descend(W, X)))
    result = shrunk(*args)
    assert result.finish is jnp.tanh and model.w.is_deleted() == (kind != "plain")
    assert_close(result.w, jnp.tanh(descend(W, X)))
