"""Every example of docs/problems.md: the cause is named, and the fix works and changes nothing."""

import contextlib

import jax
import numpy
import pytest
import tensorflow as tf
from problem_examples import PAGE, examples

import hloscope
from hloscope.causes.catalog import CAUSES
from hloscope.causes.manual import problems_page

KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}
NEEDS_BARRIERS = ("merged_recompute", "saved_activations")


def compiled(example, fixed):
    fn, *args = example.build(fixed)
    if example.framework == "TensorFlow":
        return tf.function(fn, jit_compile=True, autograph=False), args
    return (jax.jit(fn, compiler_options=KEEP_BARRIERS) if example.cause in NEEDS_BARRIERS else fn), args


def results(fn, args):
    """What it returns, or else the variables that it updates."""
    if hasattr(fn, "python_function") and fn.get_concrete_function(*args).structured_outputs is None:
        fn(*args)
        return [variable.numpy() for variable in fn.get_concrete_function(*args).variables]
    leaves = jax.tree.leaves(
        fn(*args) if hasattr(fn, "python_function") or hasattr(fn, "lower") else jax.jit(fn)(*args)
    )
    return [
        numpy.asarray(tf.convert_to_tensor(leaf) if isinstance(leaf, tf.IndexedSlices) else leaf) for leaf in leaves
    ]


def on_fewer_rows(fn, args):
    """A CPU takes a minute to sort what was sized for a GPU."""
    return results(fn, [arg[: max(2, len(arg) // 64)] for arg in args])


@pytest.mark.slow
@pytest.mark.parametrize("example", examples(), ids=str)
def test_fix_lowers_the_bytes_and_keeps_the_results(example):
    if example.needs == "up to 0.11" and jax.__version_info__ >= (0, 12):
        pytest.skip("this JAX passes captured arrays as arguments by itself")
    problem, fixed = compiled(example, False), compiled(example, True)
    run = on_fewer_rows if example.needs == "on a GPU" else results
    for old, new in zip(run(*problem), run(*fixed), strict=True):
        numpy.testing.assert_allclose(new, old, atol=2e-3 * numpy.abs(old).max())
    if example.needs == "on a TPU":
        return  # libtpu is no test dependency, so only the results are checked
    with hloscope.target("h100") if example.needs == "on a GPU" else contextlib.nullcontext():
        before, after = (hloscope.analyze(fn, *args) for fn, args in (problem, fixed))
    if example.cause != "workspace":  # a plan leaves workspace out, so test_causes.py has a real dump of it
        assert example.cause in [finding.cause for finding in before.findings]
    if example.cause == "large_constant":
        assert after.allocated_by_kind["constant"] < before.allocated_by_kind["constant"] / 100
    elif example.cause == "sequential_loop":
        assert after.findings == []
    else:
        assert after.allocated_bytes < 0.9 * before.allocated_bytes


def test_the_page_is_what_the_records_say():
    assert PAGE.read_text() == problems_page(), "run: python -m hloscope.causes.manual > docs/problems.md"


@pytest.mark.parametrize("cause", CAUSES)
def test_no_remedy_speaks_of_the_other_framework(cause):
    for remedy in CAUSES[cause].remedies:
        assert "jax." not in remedy.words.get("tensorflow", "") and "tf." not in remedy.text("jax")


def tf_gradient(loss, weight):
    def step():
        with tf.GradientTape() as tape:
            value = loss(tf.convert_to_tensor(weight))
        return tape.gradient(value, weight)

    return tf.function(step, jit_compile=True, autograph=False)


@pytest.mark.slow
def test_tensorflow_training_loop_with_a_checkpointed_body_and_stateless_dropout():
    weights, x = tf.Variable(tf.random.stateless_normal([12, 64, 64], [1, 2]) / 8), tf.ones([4096, 64])

    def term(x, w, seed):
        return tf.nn.experimental.stateless_dropout(tf.sin(tf.tanh(x @ w) @ w), 0.5, seed)

    def unrolled(ws):
        return tf.reduce_sum(sum(term(x * ws[0, 0, 0], ws[i], tf.constant([i, 7])) for i in range(12)) ** 2)

    def looped(ws):
        def body(i, total):
            return i + 1, total + tf.recompute_grad(lambda x, w: term(x, w, tf.stack([i, 7])))(x * ws[0, 0, 0], ws[i])

        return tf.reduce_sum(tf.while_loop(lambda i, _: i < 12, body, (0, 0 * x), maximum_iterations=12)[1] ** 2)

    plain, fixed = tf_gradient(unrolled, weights), tf_gradient(looped, weights)
    numpy.testing.assert_allclose(fixed(), plain(), atol=1e-3 * numpy.abs(plain()).max())
    assert hloscope.analyze(fixed).allocated_bytes < hloscope.analyze(plain).allocated_bytes
