"""What a rewrite must not change, and what happens when one goes wrong."""

import itertools

import jax
import jax.numpy as jnp
import numpy
import pytest
from jax import lax
from jax.experimental import io_callback
from jaxpr_in_numpy import evaluated
from shrinkable import assert_close, forced, kernel_loss, needs_shrink, normal, shrunk_once

import hloscope
from hloscope import HloscopeError

pytestmark = needs_shrink
W, X = normal(4, 4), normal(256, 4, seed=1)


def layers(x, w, between=lambda number, x: x):
    for number in range(4):
        x = jnp.sin(between(number, jnp.tanh(x @ w)))
    return x


def test_compiled_effects_happen_once_and_in_order(capfd):
    log, calls = [], jax.new_ref(jnp.zeros(()))

    def noted(name):
        return lambda x: log.append(name) or x

    def between(number, x):
        still = lax.stop_gradient(x)
        jax.debug.print("layer {}", number, ordered=True)
        jax.debug.callback(noted("debug"), still)
        calls[...] = calls[...] * 2 + number
        x = x * jax.pure_callback(noted("pure"), jax.typeof(x), still)
        return x * io_callback(noted(number), jax.typeof(x), still, ordered=True) * calls[...]

    def step(w, x):
        return jax.grad(lambda w: kernel_loss(w, layers(x, w, between)))(w)

    def observed(function):
        log.clear()
        calls[...] = 0.0
        result = jax.block_until_ready(jax.jit(function, compiler_options=options)(W, X))
        jax.effects_barrier()
        return result, capfd.readouterr().out, list(log), float(calls[...])

    applied, options = [], {"xla_disable_hlo_passes": "cse_barrier_expander", "xla_backend_optimization_level": 0}
    result, printed, names, count = observed(
        forced(step, ("chunks", 0), ("segments", 1), ("fences", 0), applied=applied)
    )
    assert {"segments", "chunks", "fences"} <= dict(applied).keys()
    assert printed == "layer 0\nlayer 1\nlayer 2\nlayer 3\n"
    assert [name for name in names if isinstance(name, int)] == [0, 1, 2, 3]
    assert (names.count("debug"), names.count("pure"), count) == (4, 4, 11)
    assert_close(result, observed(step)[0])


def count_of(name, function, *args):
    return str(jax.make_jaxpr(function)(*args)).count(f"= {name}[")


def test_a_draw_without_a_key_is_not_repeated():
    def noisy(number, x):
        return x * lax.rng_uniform(0.0, 1.0, x.shape)

    def step(w, x):
        return jax.grad(lambda w: layers(x, w, noisy).sum())(w)

    assert count_of("dot_general", forced(step, ("segments", 1)), W, X) > count_of("dot_general", step, W, X)
    assert count_of("rng_uniform", forced(step, ("segments", 1)), W, X) == 4


def test_a_primitive_without_a_rule_gets_its_whole_input():
    def step(x):
        return jnp.sin(lax.reduce_window(x @ x.T, 0.0, lax.add, (3, 3), (1, 1), "SAME")[:, :, None] * x[0]).sum((1, 2))

    applied = []
    assert_close(evaluated(forced(step, ("chunks", 0), applied=applied), X[:35]), evaluated(step, X[:35]))
    assert applied


def test_a_loop_in_a_context_of_its_own_keeps_it():
    def draws(key):
        with jax.threefry_partitionable(False):
            return lax.map(lambda key: jax.random.bits(key, (3,)), jax.random.split(key))

    def contexts(function):
        equations = jax.make_jaxpr(function)(jax.random.key(0)).eqns
        equations = equations[0].params["call_jaxpr"].eqns if "call_jaxpr" in equations[0].params else equations
        return [equation.ctx for equation in equations if equation.primitive.name == "scan"]

    assert contexts(forced(draws)) == contexts(draws) != []


def rounding_otherwise_each_time(monkeypatch):
    """As XLA may, when it fuses a repeated op with other neighbours."""
    from hloscope.fixes.jax.ir import running

    apply, counts = running._apply, itertools.count()

    def perturbed(op, arguments):
        results = apply(op, arguments)
        return [results[0] * (1 + next(counts) * 2.0**-22)] if op.name == "sin" else results

    monkeypatch.setattr(running, "_apply", perturbed)


def cuts_after_each_pick(forward):
    return [0, *(at for at, op in enumerate(forward.ops) if op.name == "square"), len(forward.ops)]


PICKS = {
    "all": lambda h: h.min() + h.max(0),
    "mapped": lambda h: jax.vmap(jnp.max, 1)(h),
    "clipped": lambda h: jnp.maximum(h, 0.1),
}


@pytest.mark.parametrize("pick", PICKS)
def test_a_maximum_keeps_its_gradient_when_repeated_values_round_otherwise(monkeypatch, pick):
    def loss(w, x):
        for _ in range(2):
            x = x * jnp.log1p(jnp.square(PICKS[pick](jnp.sin(x @ w @ x.T))).mean(-1, keepdims=True))
        return x.sum()

    step, x = jax.jit(jax.grad(loss)), X[:71]
    wanted = evaluated(step, W, x)
    rounding_otherwise_each_time(monkeypatch)
    monkeypatch.setattr("hloscope.fixes.jax.rewrites.forward_pass.ForwardPass.best_cuts", cuts_after_each_pick)
    for plan in (("chunks", 0), ("segments", 1)):
        assert_close(evaluated(forced(step, plan), W, x), wanted, tolerance=1e-3, note=plan[0])


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


@pytest.mark.parametrize("effect", ["none", "unread", "read"])
def test_derivative_rules_survive_chunks(effect):
    log = []

    def loss(w, x):
        if effect == "unread":
            jax.debug.callback(log.append, 1)
        if effect == "read":
            x = x * io_callback(lambda: log.append(1) or numpy.float32(1), jax.ShapeDtypeStruct((), "float32"))
        pairs = jax.nn.relu(reversed_gradient(x @ w) @ x.T)
        return pairs.sum() + jnp.sin(x @ w @ x.T).sum()

    # At zero, relu's own rule gives 0, and the maximum inside it gives a half.
    applied, w, x = [], W.at[:, :2].set(0).at[:2].set(0), X[:96].at[:9, 2:].set(0)
    edited = forced(loss, ("chunks", 0), applied=applied)
    if effect == "read":
        with pytest.raises(HloscopeError, match="Differentiate it directly"):
            evaluated(jax.grad(jax.jit(edited)), w, x)
    found = evaluated(jax.grad(edited if effect == "read" else jax.jit(edited)), w, x)
    assert applied and len(log) == (effect != "none")
    assert_close(found, evaluated(jax.grad(loss), w, x))


def an_option_for_any_edit(problem, edits):
    return {"xla_disable_hlo_passes": "cse"} if edits else {}


def test_the_result_can_be_differentiated_mapped_and_jitted_despite_its_compiler_options(monkeypatch):
    monkeypatch.setattr("hloscope.fixes.jax.problem.JaxProblem._options", an_option_for_any_edit)
    shrunk, ws = shrunk_once(kernel_loss, W, X), jnp.stack([W, -W])
    assert shrunk.jit_options["compiler_options"]

    def gradients(function):
        return evaluated(jax.vmap(jax.grad(function), (0, None)), ws, X[:35])

    assert_close(gradients(shrunk), gradients(kernel_loss))


def test_a_plan_that_does_not_compile_is_noted_and_the_search_goes_on(monkeypatch):
    from hloscope.fixes.jax.ir import running

    take, calls = running.take, itertools.count()
    monkeypatch.setattr(
        "hloscope.fixes.jax.parts.narrowing.take", lambda *args: take(*args) if next(calls) else {}["part"]
    )
    shrunk = hloscope.shrink(kernel_loss, W, X, budget="128KiB")
    assert shrunk.fits and len(shrunk.edits) == 1
    assert ["left out" in note and "KeyError: 'part'" in note for note in shrunk.notes] == [True]


def test_a_planner_that_raises_leaves_the_program_as_it_is_and_says_so(monkeypatch):
    monkeypatch.setattr("hloscope.fixes.jax.planning.planner.Planner.choose", lambda *_: {}["plan"])
    shrunk = hloscope.shrink(kernel_loss, W, X, budget="128KiB")
    assert not shrunk.edits and shrunk.notes == ["Nothing was changed, since KeyError: 'plan'."]


def test_edits_that_have_no_site_for_other_shapes_say_so():
    def step(w, x):
        return kernel_loss(w, x) if len(x) > 10 else w.sum()

    shrunk = shrunk_once(step, W, X)
    assert_close(shrunk(W, X[:11]), step(W, X[:11]))
    with pytest.raises(HloscopeError, match="finds no site"):
        shrunk(W, X[:9])


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 9, 2))
    monkeypatch.setattr(jax, "__version__", "0.9.2")
    with pytest.raises(HloscopeError, match=r"needs JAX 0\.10 or newer, and this is 0\.9\.2"):
        hloscope.shrink(jnp.sin, W)


def with_jvp_rule(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), tangents[0]))
    return wrapped


def with_vjp_rule(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (wrapped(x), None), lambda _, cotangent: (cotangent,))
    return wrapped


@pytest.mark.parametrize(
    ("flag", "hidden"),
    [
        ("jax_remat3", jax.checkpoint),
        ("jax_custom_jvp3", with_jvp_rule),
        ("jax_custom_vjp3", with_vjp_rule),
    ],
)
def test_a_callback_inside_a_high_level_primitive_is_not_repeated(flag, hidden):
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")

    def noisy(number, x):
        return x * hidden(lambda x: jax.pure_callback(numpy.cos, jax.typeof(x), x))(lax.stop_gradient(x))

    def callbacks(function):
        compiled = jax.jit(function).lower(W, X).compile({"xla_disable_hlo_passes": "cse_barrier_expander"})
        return compiled.as_text().count('custom_call_target="xla_ffi_python')

    def step(w, x):
        return jax.grad(lambda w: layers(x, w, noisy).sum())(w)

    applied, earlier = [], jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        assert callbacks(forced(step, ("segments", 1), applied=applied)) == callbacks(step) == 4
    finally:
        jax.config.update(flag, earlier)
    assert applied


def test_the_notes_say_that_the_search_was_cut_short():
    assert hloscope.shrink(kernel_loss, W, X, time_budget=0).notes == [
        "The search was cut short before its first edit, so a smaller program may exist."
    ]
