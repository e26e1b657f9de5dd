"""Each reason why eager mode holds an array is shown by a small program, whose estimate must match a real run."""

import pytest

import hloscope

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
ROW = (256, 256)


def scan_that_joins_its_outputs(u):
    return lax.scan(lambda u, _: (jnp.sin(u),) * 2, u, length=12)[1]


def loop_that_holds_three_states(u):
    return lax.while_loop(lambda state: state[0] < 3, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, jnp.cos(u)))[1]


@jax.grad
def coefficient_made_again_on_every_trip(rate):
    return lax.scan(lambda u, _: (jnp.exp(rate) * u, None), jnp.cos(rate), length=12)[0].sum()


@jax.grad
def state_that_is_also_a_residual(w):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), w, length=12)[0].sum()


@jax.grad
def gradient_that_reaches_a_residual_only_on_a_later_trip(v):
    def advance(state, _):
        x, v = state
        return (x + v, v - jnp.sin(x)), None

    return lax.scan(advance, (jnp.cos(v), v), length=24)[0][0].sum()


@jax.grad
def gradient_of_a_scans_inputs(rows):
    return lax.scan(lambda h, row: (jnp.sin(h + row), None), jnp.zeros(ROW), rows)[0].sum()


def variables_that_outlive_their_last_use(x):
    a = jnp.sin(x)
    longer = jnp.cos(a)
    longest_name = jnp.exp(longer)
    return jnp.tanh(jnp.abs(longest_name))


def variable_that_is_bound_again(x):
    y = jnp.sin(x)
    y = jnp.cos(y)
    y = jnp.exp(y)
    y = jnp.abs(y)
    return jnp.tanh(y)


def products(x):
    a = jnp.sin(x)
    for _ in range(6):
        x = a * x
    return x.sum()


def products_that_copy_their_operands(x):
    return jax.value_and_grad(products)(x)


def products_that_copy_nothing_under_vmap(x):
    return jax.vmap(jax.value_and_grad(products))(x)


@jax.value_and_grad
def selects_that_keep_zeros(x):
    for _ in range(8):
        x = jax.nn.relu(x)
    return x.sum()


@jax.grad
def scan_that_a_checkpoint_runs_again(u):
    return jax.checkpoint(lambda u: lax.scan(lambda u, _: (jnp.sin(u), None), u, length=32)[0])(u).sum()


@jax.grad
def second_derivative_that_tapes_the_first(x):
    def deep(x):
        for _ in range(6):
            x = jnp.tanh(x)
        return x.sum()

    return jnp.sum(jax.grad(deep)(x) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (scan_that_joins_its_outputs, ROW),
        (loop_that_holds_three_states, ROW),
        (coefficient_made_again_on_every_trip, ROW),
        (state_that_is_also_a_residual, ROW),
        (gradient_that_reaches_a_residual_only_on_a_later_trip, ROW),
        (gradient_of_a_scans_inputs, (12, *ROW)),
        (variables_that_outlive_their_last_use, ROW),
        (variable_that_is_bound_again, ROW),
        (products_that_copy_their_operands, ROW),
        (products_that_copy_nothing_under_vmap, ROW),
        (selects_that_keep_zeros, ROW),
        (scan_that_a_checkpoint_runs_again, ROW),
        (second_derivative_that_tapes_the_first, ROW),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_estimate_matches_a_real_run(function, shape):
    check(function, jax.ShapeDtypeStruct(shape, "float32"))


@pytest.mark.slow
def test_tensorflows_tape_holds_operands_that_no_gradient_reads():
    tf = pytest.importorskip("tensorflow")

    @tf.function(jit_compile=True)
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in range(16):
                y = y * 0.5
            loss = tf.reduce_sum(tf.sin(y))
        return tape.gradient(loss, x)

    check(gradient, tf.ones(ROW))


def check(function, argument):
    measured = hloscope.compare(function, argument, steps=1).eager
    estimated = hloscope.analyze(function, argument).eager
    assert (measured.kind, estimated.kind) == ("measured", "estimated")
    assert estimated.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.15)
