"""Keras's remedy for stacked weights, applied as printed."""

import keras
import numpy
import pytest
import tensorflow as tf

import hloscope


def keras_gradient(layer):
    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x, training=True))
        return tape.gradient(loss, layer.trainable_variables)

    return step


@pytest.mark.slow
def test_a_keras_layer_that_reads_its_weights_once_stacks_none_and_still_draws_new_masks():
    x, lstm = tf.ones((12, 50, 32)), keras.layers.LSTM(64, dropout=0.2, seed=0, name="reader")
    lstm.build(x.shape)
    before = hloscope.analyze(keras_gradient(lstm), x)
    seed = lstm.cell.seed_generator.state
    start, expected = seed.numpy(), keras_gradient(lstm)(x)[0]
    step = keras_gradient(hloscope.recompute(lstm, runs=[]))
    after = hloscope.analyze(step, x)
    finding = before.findings[0]
    assert finding.cause == "stacked_weights"
    assert "hloscope.recompute(layer, runs=[])" in finding.remedy
    assert finding.saving_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.25)
    assert "stacked_weights" not in [finding.cause for finding in after.findings]
    seed.assign(start)
    numpy.testing.assert_allclose(step(x)[0], expected, atol=1e-4)
    assert not numpy.allclose(step(x)[0], expected, atol=1e-4)
    finding = next(finding for finding in after.findings if finding.cause == "loop_residuals")
    assert "hloscope.recompute(layer.cell)" in finding.remedy
    hloscope.recompute(lstm.cell)
    least = hloscope.analyze(keras_gradient(lstm), x)
    assert finding.saving_bytes == pytest.approx(after.peak_bytes - least.peak_bytes, rel=0.35)
