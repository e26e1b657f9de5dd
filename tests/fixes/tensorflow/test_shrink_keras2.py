"""Models of Keras 2: their analysis, the advice that they get, and `shrink`."""

import numpy
import pytest
import tensorflow as tf

import hloscope
from hloscope.fixes.tensorflow.changes import change_for
from hloscope.fixes.tensorflow.sites import Kind, Site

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
    model = built(layers.Dropout(0.5), optimizer=family.Adam())
    optimizer, analysis = model.optimizer, hloscope.analyze(model, *BATCH)
    assert analysis.roles["optimizer_state"] >= 2 * 4 * model.count_params()
    assert model.optimizer is optimizer and len(optimizer.variables()) <= 1
    assert analysis.findings and not any("hloscope.recompute" in finding.remedy for finding in analysis.findings)
    assert "hloscope.shrink(model, x, y)" in " ".join(str(analysis).split())


def test_fit_trains_the_same_weights_with_the_edits_and_the_model_is_put_back():
    model, plain = built(layers.BatchNormalization()), built(layers.BatchNormalization())
    shrunk = hloscope.shrink(model, *BATCH, budget="1MiB")
    assert shrunk.fits and shrunk.before.allocated_bytes > 2 * shrunk.after.allocated_bytes
    assert shrunk.verify(*BATCH).difference < 1e-4
    with shrunk.applied():
        history = trained(model)
        graph = model.train_tf_function._list_all_concrete_functions()[0].graph
    assert "EagerPyFunc" in {op.type for op in graph.get_operations()}  # which calls the edited step for each size
    assert model.jit_compile and model.train_function is None and "train_step" not in vars(model)
    for name, values in trained(plain).items():
        assert history[name] == pytest.approx(values, rel=1e-5)
    for found, wanted in zip(model.get_weights(), plain.get_weights(), strict=True):
        numpy.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_recurrent_layer_gets_one_remedy_from_both_and_it_keeps_the_gradient():
    layer = layers.SimpleRNN(64, return_sequences=True, return_state=True, activation="gelu")
    x, start = tf.random.stateless_normal((64, 64, 4), [0, 0]), tf.zeros((64, 64))
    layer.build(x.shape)

    def step_with(code):
        @tf.function(jit_compile=True, autograph=False)
        def step(x):
            with tf.GradientTape() as tape:
                exec(code, scope := {"tf": tf, "layer": layer, "x": x, "state": [start], "slices": 4})
                loss = keras.losses.MeanSquaredError()(0 * scope["x"], scope["x"])
            return tape.gradient(loss, layer.trainable_weights)

        return step

    plain = step_with("x = layer(x, initial_state=state)[0]")
    before = hloscope.analyze(plain, x)
    assert before.findings[0].remedy.startswith("Call the recurrent layer on a few slices")
    code = change_for("recompute_loop", [Site(Kind.LOOP, None)], before._explanation.diagnosis.suspects).code
    sliced = step_with(code)
    assert hloscope.analyze(sliced, x).allocated_bytes < 0.75 * before.allocated_bytes
    for found, wanted in zip(sliced(x), plain(x), strict=True):
        numpy.testing.assert_allclose(found, wanted, atol=1e-6)
