"""Models of Keras 2: their analysis, the advice that they get, and `shrink`."""

import numpy
import pytest
import tensorflow as tf

import hloscope
from hloscope.fixes.tensorflow import compiled
from hloscope.fixes.tensorflow.keras2_rows import with_fixed_sizes

keras = pytest.importorskip("tf_keras")
layers = keras.layers
pytestmark = pytest.mark.slow  # Even importing tf_keras takes seconds.

X = numpy.random.default_rng(0).random((1280, 8), "float32")
LABELS, WEIGHTS = numpy.arange(1280) % 512, X[:, 0]
BATCH = X[:512], LABELS[:512], WEIGHTS[:512]


def built(*middle, optimizer="adam", jit_compile=True):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), layers.Dense(8, "tanh"), *middle, layers.Dense(512)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, weighted_metrics=["accuracy"], jit_compile=jit_compile)
    return model


def trained(model):
    """The last of the three batches is smaller."""
    return model.fit(X, LABELS, sample_weight=WEIGHTS, batch_size=512, shuffle=False, verbose=0).history


@pytest.mark.parametrize("name", ["analyze", "compare", "shrink", "trials"])
def test_a_model_that_is_not_compiled_has_no_step(name):
    with pytest.raises(hloscope.HloscopeError, match="model.compile"):
        getattr(hloscope, name)(keras.Sequential([keras.Input((8,)), layers.Dense(8)]), X, X)


def test_recompute_sends_a_keras_2_layer_to_shrink():
    with pytest.raises(hloscope.HloscopeError, match=r"Keras 2 model.*shrink\(\)"):
        hloscope.recompute(layers.Dense(8))


@pytest.mark.parametrize("family", [keras.optimizers, keras.optimizers.legacy])
def test_the_training_step_is_analysed_and_the_optimizer_stays_unbuilt(family):
    model = built(layers.Dropout(0.5), layers.LayerNormalization(), optimizer=family.Adam())
    optimizer, analysis = model.optimizer, hloscope.analyze(model, *BATCH)
    assert analysis.roles["optimizer_state"] >= 2 * 4 * model.count_params()
    assert model.optimizer is optimizer and len(optimizer.variables()) <= 1
    assert analysis.findings and not any("hloscope.recompute" in finding.remedy for finding in analysis.findings)
    assert "stateless_dropout" in analysis.findings[0].remedy and "BatchNorm" not in analysis.findings[0].remedy
    assert "hloscope.shrink(model, x, y)" in " ".join(str(analysis).split())


def test_fit_trains_the_same_weights_with_the_edits_and_the_model_is_put_back(monkeypatch):
    model, plain = built(layers.BatchNormalization()), built(layers.BatchNormalization())
    shrunk = hloscope.shrink(model, *BATCH, budget="1MiB")
    assert shrunk.fits and shrunk.before.allocated_bytes > 2 * shrunk.after.allocated_bytes
    sizes, call = set(), compiled._Program.call
    monkeypatch.setattr(compiled._Program, "call", lambda *args: sizes.add(args[2][0].shape[0]) or call(*args))
    with shrunk.applied():
        history = trained(model)
    assert sizes == {512, 256}  # Each size of batch has run with the edits.
    assert model.jit_compile and model.train_function is None and "train_step" not in vars(model)
    for name, values in trained(plain).items():
        assert history[name] == pytest.approx(values, rel=1e-5)
    for found, wanted in zip(model.get_weights(), plain.get_weights(), strict=True):
        numpy.testing.assert_allclose(found, wanted, atol=1e-5)


def test_verify_compares_a_step_with_stateful_dropout():
    shrunk = hloscope.shrink(built(layers.Dense(512), layers.Dropout(0.5), layers.Dense(8)), *BATCH, budget="3MiB")
    assert shrunk.edits and shrunk.verify(*BATCH).difference < 1e-4


def test_a_recurrent_layer_is_sent_to_shrink_which_edits_its_loop():
    model = keras.Sequential([keras.Input((64, 8)), layers.SimpleRNN(64, "gelu"), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    x = X[:1024].reshape(16, 64, 8)
    shrunk = hloscope.shrink(model, x, x[:, 0, :1], budget="1MiB")
    assert shrunk.fits and "let hloscope.shrink edit it" in shrunk.before.findings[0].remedy
    assert all("recompute" not in edit.code for edit in shrunk.edits)


@pytest.mark.parametrize("family", [keras.optimizers, keras.optimizers.legacy])
def test_repeated_rows_are_summed_as_keras_does_in_a_program_of_fixed_sizes(family):
    rows, found = tf.constant([[5], [2], [5], [7], [2]]), []
    for wrap in (lambda model, step: step, with_fixed_sizes):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.Embedding(8, 8, input_length=1), layers.Flatten()])
        model.compile(family.Adam(0.1), "mse")
        step = tf.function(wrap(model, model.train_step), jit_compile=True)
        for start in (0, 5):
            step((rows, X[start : start + 5]))
        found.append((model.get_weights()[0], "<=" in step.experimental_get_compiler_ir((rows, X[:5]))()))
    numpy.testing.assert_allclose(found[1][0], found[0][0], atol=1e-6)
    assert [is_dynamic for _, is_dynamic in found] == [True, False]
