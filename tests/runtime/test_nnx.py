"""A Flax NNX step is compiled with its update, and its state is left alone."""

import functools

import jax
import jax.numpy as jnp
import numpy
import optax
import pytest
from jax_figures import needs, own_figure

import hloscope

# A release of Flax can lag behind the newest JAX, and then fails to import.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

X = jax.ShapeDtypeStruct((512, 64), "float32")


class Net(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(64, 64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(jnp.tanh(self.up(x))))

    def train(self, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(self)
        optimizer.update(self, grads)
        return loss


def step(model, optimizer, x):
    return model.train(optimizer, x)


def training_state():
    model = Net(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


@pytest.fixture(scope="module")
def state():
    return training_state()


@pytest.fixture(scope="module")
def right(state):
    return own_figure(nnx.jit(step).lower(*state, X))


NNX_CALLS = {
    "plain": lambda m, o: needs(step, m, o, X),
    "keywords": lambda m, o: needs(step, x=X, optimizer=o, model=m),
    "nested": lambda m, o: needs(lambda x, both, name: step(*both[name], x), X, {"a": [m, o]}, "a"),
    "abstract": lambda m, o: needs(step, *nnx.eval_shape(training_state), X),
    "partial": lambda m, o: needs(functools.partial(step, m, o), X),
    "method": lambda m, o: needs(m.train, o, X),
    "cached partial": lambda m, o: needs(nnx.cached_partial(nnx.jit(step), m, o), X),
    "lowered": lambda m, o: needs(nnx.jit(step).lower(m, o, X)),
}


@pytest.mark.parametrize("way", NNX_CALLS)
def test_an_nnx_step_keeps_its_update(way, state, right):
    assert NNX_CALLS[way](*state) == right


def test_an_nnx_model_as_the_function_has_its_weights_as_arguments(state):
    assert needs(state[0], X) == own_figure(nnx.jit(Net.__call__).lower(state[0], X))


def test_the_options_of_nnx_jit_survive_a_partial(state):
    jitted = nnx.jit(lambda m, o, n, x: step(m, o, x[:n]), donate_argnums=(0, 1), static_argnums=2)
    assert needs(functools.partial(jitted, *state, 256), X) == own_figure(jitted.lower(*state, 256, X))


@pytest.mark.slow
def test_trials_donate_nnx_state_and_keep_the_update(state, right):
    actual = hloscope.trials(step, *state, X).set_index("trial").actual_bytes
    assert actual["as it is"] == right
    assert actual["donation"] == own_figure(nnx.jit(step, donate_argnums=(0, 1)).lower(*state, X))
    assert needs(step, *state, X) == right


@pytest.mark.slow
def test_nnx_state_is_left_alone(state):
    def values():
        leaves = jax.tree.leaves(nnx.state(state))
        return [numpy.array(jax.random.key_data(x) if "key" in str(x.dtype) else x).tolist() for x in leaves]

    before, x = values(), jnp.ones((64, 64))
    jitted = nnx.jit(step, donate_argnums=(0, 1))
    assert hloscope.compare(functools.partial(jitted, *state), x, steps=2).eager.kind == "measured"
    assert values() == before and not x.is_deleted()


def test_compare_fills_an_abstract_nnx_model():
    abstract = nnx.eval_shape(lambda: Net(nnx.Rngs(0)))
    assert hloscope.compare(abstract, X, steps=1).eager.peak_bytes > 2 * 512 * 64 * 4


def test_weights_are_not_taken_for_the_batch():
    answer = hloscope.fit(lambda m, x: m(x), nnx.Linear(64, 64, rngs=nnx.Rngs(0)), jnp.ones((64, 64)), budget="1MiB")
    assert answer.max_batch > 64 and "positions 1." in answer.notes[-1]
