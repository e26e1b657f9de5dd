"""A TensorFlow finding has one remedy, which suits what its code does."""

import keras
import numpy
import pytest
import tensorflow as tf

import hloscope

X, USE = tf.ones((1024, 16)), tf.constant(True)


class Block(keras.layers.Layer):
    def __init__(self, middle):
        super().__init__()
        self.up, self.middle, self.down = keras.layers.Dense(256, "gelu"), middle, keras.layers.Dense(16)

    def call(self, x):
        return self.down(self.middle(self.up(x)))


def step_of(make_middle, wrap=lambda block: block):
    keras.utils.set_random_seed(0)
    blocks = [Block(make_middle()) for _ in range(3)]
    for block in blocks:
        wrap(block)(X)

    def step(x, use):
        with tf.GradientTape() as tape:
            for block in blocks:
                x = tf.cond(use, lambda block=block, x=x: block(x, training=True), lambda x=x: x)
            loss = tf.reduce_mean(x**2)
        return tape.gradient(loss, [weight for block in blocks for weight in block.trainable_weights])

    return tf.function(step, jit_compile=True)


def analysed(make_middle):
    analysis = hloscope.analyze(step_of(make_middle), X, USE)
    return analysis, next((each.remedy for each in analysis.findings if each.cause == "cond_residuals"), "")


@pytest.mark.slow
def test_code_that_may_run_twice_gets_recompute_grad_and_no_warning():
    _, remedy = analysed(lambda: tf.sin)
    assert remedy.startswith("Put tf.recompute_grad") and "random" not in remedy and "BatchNorm" not in remedy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_middle", "first"),
    [
        (lambda: lambda x: tf.nn.dropout(x, 0.5), "stateless_dropout"),
        (keras.layers.BatchNormalization, "leave BatchNormalization outside"),
    ],
)
def test_what_must_not_run_twice_is_dealt_with_first(make_middle, first):
    assert first in analysed(make_middle)[1].partition("tf.recompute_grad")[0]


@pytest.mark.slow
def test_keras_dropout_in_the_users_own_step_gets_recompute():
    before, remedy = analysed(lambda: keras.layers.Dropout(0.5))
    assert "hloscope.recompute(layer)" in remedy and "recompute_grad" not in remedy
    plain, edited = (step_of(lambda: keras.layers.Dropout(0.5), wrap) for wrap in (lambda x: x, hloscope.recompute))
    assert hloscope.analyze(edited, X, USE).allocated_bytes < 0.7 * before.allocated_bytes
    for _ in range(2):  # The second step shows that the seeds have moved on just once.
        for found, wanted in zip(edited(X, USE), plain(X, USE), strict=True):
            numpy.testing.assert_allclose(found, wanted, atol=1e-6)
