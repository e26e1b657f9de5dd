"""Equinox and plain functions are compiled as their library would, and their state is left alone."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax_figures import needs, own_figure

import hloscope

X = jax.ShapeDtypeStruct((512, 64), "float32")


def mlp():
    return eqx.nn.MLP(64, 64, 64, 2, key=jax.random.key(0))


def descend(model, x):
    grads = eqx.filter_grad(lambda m: jax.vmap(m)(x).sum())(model)
    return eqx.apply_updates(model, grads)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("donate", ["none", "all", "all-except-first"])
def test_equinox_needs_no_allocated_model(donate):
    jitted = eqx.filter_jit(descend, donate=donate)
    lowered = jitted.lower(mlp(), jnp.ones(X.shape))
    abstract = eqx.filter_eval_shape(mlp)
    assert needs(jitted, abstract, X) == needs(lowered) == own_figure(lowered)
    assert needs(eqx.Partial(jitted, abstract), x=X) == needs(lowered)


def test_plain_functions_and_models_go_through_filter_jit():
    model, abstract, x = mlp(), eqx.filter_eval_shape(mlp), jnp.ones(X.shape)
    right = own_figure(eqx.filter_jit(descend).lower(model, x))
    assert needs(descend, model, x) == needs(functools.partial(descend, abstract), X) == right
    assert needs(abstract, x[0]) == needs(eqx.filter_jit(abstract), x[0]) == needs(abstract.__call__, x[0])
    assert needs(abstract, x[0]) == own_figure(eqx.filter_jit(model).lower(x[0]))


@pytest.mark.slow
def test_trials_compare_and_fit_take_equinox():
    model, x = mlp(), jnp.ones(X.shape)
    donating = eqx.filter_jit(descend, donate="all")
    actual = hloscope.trials(descend, eqx.filter_eval_shape(mlp), X).set_index("trial").actual_bytes
    assert actual["donation"] == needs(donating, model, x) < actual["as it is"]
    assert hloscope.compare(donating, model, x, steps=1).eager.kind == "measured"
    assert not model.layers[0].weight.is_deleted()
    assert hloscope.fit(descend, model, x, budget="4MiB").max_batch > 512


def test_what_cannot_be_traced_is_static():
    def apply(x, config, rows):
        return config["activation"](x[:rows].astype(config["dtype"])), config["name"]

    config = {"activation": jnp.tanh, "dtype": jnp.float16, "name": "small"}
    assert hloscope.analyze(apply, X, config, rows=256).allocated_by_kind["output"] == 256 * 64 * 2


def test_a_jitted_method_keeps_its_options():
    class Doubler:
        @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
        def double(self, x):
            return 2 * x

    assert hloscope.analyze(Doubler().double, X).allocated_by_kind["output"] == 0


def test_compare_does_not_write_to_a_reference():
    def add(total, x):
        total[...] += x

    total = jax.new_ref(jnp.zeros(8))
    hloscope.compare(add, total, jnp.ones(8), steps=1)
    assert not total[...].any()
