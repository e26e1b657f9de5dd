"""`verify` notices a difference wherever it is, and leaves all state as it was."""

import math

import jax
import jax.numpy as jnp
import numpy
import pytest
from shrinkable import forced, needs_shrink, normal

import hloscope
from hloscope import HloscopeError
from hloscope.fixes.verification import largest_difference

ONES, X = numpy.ones(4, "float32"), normal(4)


@pytest.mark.parametrize(
    ("wanted", "found", "difference"),
    [
        (ONES, ONES, 0),
        (ONES, ONES * 1.5, 0.5),
        (ONES * 3e38, ONES * -3e38, 2),
        (ONES.astype(jnp.bfloat16), (ONES * 1.5).astype(jnp.bfloat16), 0.5),
        (ONES * 1j, ONES * -1j, 2),
        (ONES * 0, ONES, 1),
        (ONES * math.nan, ONES * math.nan, 0),
        (ONES, ONES * math.nan, math.inf),
        (ONES * math.inf, ONES * -math.inf, math.inf),
        (ONES, ONES[:2], math.inf),
        (ONES, ONES.astype("float16"), math.inf),
        (numpy.arange(9000), numpy.arange(9000).clip(1), math.inf),
    ],
)
def test_the_difference_of_two_arrays(wanted, found, difference):
    assert largest_difference({"a": wanted}, {"a": found}) == (pytest.approx(difference), "a" if difference else None)


def test_a_result_that_is_all_rounding_is_compared_with_the_largest():
    difference, where = largest_difference({"a": ONES, "b": ONES * 1e-9}, {"a": ONES, "b": ONES * -1e-9})
    assert (difference, where) == (pytest.approx(2e-6), "b")


def test_a_small_result_that_the_original_repeats_is_compared_with_itself():
    wanted, found = {"a": ONES, "b": ONES * 1e-9}, {"a": ONES, "b": ONES * -1e-9}
    assert largest_difference(wanted, found, lambda: wanted) == (pytest.approx(2), "b")
    assert largest_difference(wanted, found, lambda: {"a": ONES, "b": ONES * 3e-9})[0] < 1e-5


@pytest.mark.parametrize("mask", [-1e30, -1e9, -1e4, -math.inf])
def test_masked_entries_hide_no_difference(mask):
    masked = numpy.array([mask] * 9 + [1, 2], "float32")
    assert largest_difference({"a": masked, "b": ONES}, {"a": masked, "b": ONES * 2}) == (pytest.approx(1), "b")
    wrong = numpy.where(masked > 0, masked * 2, masked)
    wrong[0] *= 1 + 2**-23
    assert largest_difference({"a": masked}, {"a": wrong}) == (pytest.approx(1), "a")


def test_a_missing_result_is_an_infinite_difference():
    assert largest_difference({"a": ONES}, {"a": ONES, "b": ONES}) == (math.inf, "b")


def edited(function, *args, change=lambda pure: pure):
    """As if `change` were the edit that the search chose."""
    from hloscope.fixes.jax.edited import EditedFunction
    from hloscope.fixes.jax.jitted import step_of
    from hloscope.runtime.jax.lowering import Call

    return EditedFunction(step_of(Call(function, args, {})), change, {})


def doubling_last_argument(pure):
    return lambda *args, **kwargs: pure(*args[:-1], 2 * args[-1], **kwargs)


@needs_shrink
def test_donated_arrays_keys_and_python_values_are_left_as_they_were():
    def step(state, x):
        return {"w": state["w"] + x, "key": jax.random.fold_in(state["key"], 1)}

    state = {"w": jnp.zeros(4), "key": jax.random.key(0)}
    shrunk = hloscope.shrink(jax.jit(step, donate_argnums=0), state, X, budget="1GiB")
    verified = shrunk.verify(state, X)
    assert (verified.difference, verified.where) == (0, None)
    assert min(verified.before_seconds, verified.after_seconds) > 0
    assert not state["w"].any()
    with pytest.raises(HloscopeError, match="needs arrays, and found shapes"):
        shrunk.verify(state, jax.ShapeDtypeStruct((4,), "float32"))
    shrunk(state, X)
    with pytest.raises(HloscopeError, match="donated to an earlier call"):
        shrunk.verify(state, X)


@needs_shrink
def test_a_wrong_result_is_named():
    verified = edited(lambda x: {"mode": "train", "y": x}, X, change=doubling_last_argument).verify((X,), {})
    assert (verified.difference, verified.where) == (pytest.approx(1), "result['y']")


@needs_shrink
def test_a_wrong_update_shows_however_small_it_is_beside_the_weights():
    def step(weights, x):
        return [w - 1e-4 * x for w in weights]

    args = ([normal(4, seed=1), normal(4, seed=2)], X)
    verified = edited(step, *args, change=doubling_last_argument).verify(args, {})
    assert verified.difference == pytest.approx(1, rel=0.01) and verified.where.startswith("the update of result[")


@needs_shrink
def test_adam_s_step_on_a_gradient_that_is_zero_in_theory_raises_no_alarm():
    optax = pytest.importorskip("optax")

    def loss(weights, x):
        return jnp.sum((jax.nn.softmax(x @ weights["w"] @ (x + weights["bias"]).T) @ x) ** 2) / 1000

    def step(weights, state, x):
        change, state = optax.adam(1e-4).update(jax.grad(loss)(weights, x), state)
        return optax.apply_updates(weights, change), state

    weights = {"w": 3 * normal(8, 8), "bias": jnp.zeros(8)}
    args = (weights, optax.adam(1e-4).init(weights), normal(256, 8, seed=1))
    verified = edited(step, *args, change=lambda pure: forced(pure, ("chunks", 0))).verify(args, {})
    assert 0 < verified.difference < 1e-2


@needs_shrink
def test_a_repeated_callback_is_a_difference():
    def step(x):
        return jax.pure_callback(numpy.sin, jax.typeof(x), x)

    def twice(pure):
        return lambda x: (pure(x) + pure(x)) / 2

    verified = edited(jax.jit(step), X, change=twice).verify((X,), {})
    assert (verified.difference, verified.where) == (math.inf, "the number of callbacks and other effects")


@needs_shrink
def test_another_sharding_is_a_difference(monkeypatch):
    monkeypatch.setattr("hloscope.fixes.jax.placement._result_shardings", lambda *_: None)
    mesh = jax.sharding.Mesh(jax.devices()[:4], "data")
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))

    def gathered(pure):
        return lambda x: jax.lax.with_sharding_constraint(pure(x), jax.NamedSharding(mesh, jax.P()))

    verified = edited(jax.jit(lambda x: x + 1), x, change=gathered).verify((x,), {})
    assert (verified.difference, verified.where) == (math.inf, "the sharding of result")


@needs_shrink
def test_a_value_that_a_plain_function_read_before_it_changed_is_a_difference():
    scale = [1.0]
    function = edited(lambda x: x * scale[0], X)
    function.call((X,), {})
    scale[0] = 2.0
    assert function.verify((X,), {}).difference == pytest.approx(0.5)


@needs_shrink
@pytest.mark.parametrize("where", ["args[0]", "captured_refs[0]"])
def test_refs_are_compared_and_left_as_they_were(where):
    total = jax.new_ref(jnp.zeros(4))

    def add(ref, x):
        ref[...] += x

    function, args = {
        "args[0]": (add, (total, X)),
        "captured_refs[0]": (lambda x: add(total, x), (X,)),
    }[where]
    verified = edited(function, *args, change=doubling_last_argument).verify(args, {})
    assert (verified.difference, verified.where) == (pytest.approx(1), where)
    assert not total[...].any()


@needs_shrink
@pytest.mark.parametrize("where", ["args[0].total", "bound[0]"])
def test_nnx_state_is_compared_and_left_as_it_was(where):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Total(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(4))

        def add(self, x):
            self.total[...] += x

    model = Total()
    step = nnx.jit_partial(Total.add, model, graph=False) if where == "bound[0]" else model.add
    verified = edited(step, X, change=doubling_last_argument).verify((X,), {})
    assert (verified.difference, verified.where) == (pytest.approx(1), where)
    assert not model.total[...].any()
