"""`shrink` and `recompute` on Keras's present back end. The reference is always Keras's own training."""

import contextlib
import os
import subprocess
import sys

import keras
import numpy
import pytest
from keras import layers

import hloscope
from hloscope.fixes.keras import regions, scopes
from hloscope.fixes.keras.comparing import compare
from hloscope.fixes.keras.edited import EditedModel
from hloscope.fixes.keras.hooks import Hook, replaced
from hloscope.runtime.keras_step import keras_subject

ON_JAX = keras.backend.backend() == "jax"
RNG = numpy.random.default_rng(0)


def compiled(build, *, jit_compile=True):
    keras.utils.set_random_seed(0)
    model = build()
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
    return model


def train(model, x, y):
    """Two steps, so that the second sees the seeds and statistics that the first has left."""
    return [model.train_on_batch(x, y) for _ in range(2)]


def values(variables):
    return [numpy.array(variable.numpy()) for variable in variables]


def assert_same(wanted, found, atol=1e-5):
    for a, b in zip(wanted, found, strict=True):
        numpy.testing.assert_allclose(b, a, atol=atol, rtol=1e-6)


class Block(layers.Layer):
    """Its parts get `training` only from Keras's call context, and the mask from their input."""

    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        self.dense = layers.Dense(4, activity_regularizer=keras.regularizers.L2(0.1), **options)
        self.norm, self.drop = layers.BatchNormalization(**options), layers.Dropout(0.5, **options)

    def call(self, x, other):
        self.add_loss(keras.ops.mean(keras.ops.cast(x, "float32") ** 2))
        return self.drop(self.norm(self.dense(x))), other * x


def everything():
    """A mask, two inputs and outputs, a layer that is called twice, a cell's cached dropout masks, and two losses."""
    tokens, block = keras.Input((5,), dtype="int32"), Block()
    x = layers.Embedding(7, 4, mask_zero=True)(tokens)
    x, _ = block(*block(x, x))
    return keras.Model(tokens, layers.GRU(2, dropout=0.3, use_cudnn=False)(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")  # it uses the mask all the same
def test_recompute_is_exact_with_dropout_batch_normalization_training_masks_and_losses():
    plain, model = (compiled(everything, jit_compile=ON_JAX) for _ in range(2))  # the tests below have XLA
    block, rnn = model.layers[-2:]
    for layer in (block, block.dense, rnn.cell):
        assert hloscope.recompute(layer) is layer
    hloscope.recompute(rnn, runs=[])
    hloscope.recompute(model, runs=[(0, 2)])
    x, y = RNG.integers(7, size=(6, 5)) * (numpy.arange(5) < 4), RNG.random((6, 2), "float32")
    assert_same(train(plain, x, y), train(model, x, y))
    assert_same(values(plain.variables), values(model.variables))


def flat():
    x = inputs = keras.Input((8,))
    for _ in range(3):
        wide = layers.Dropout(0.3)(layers.BatchNormalization()(layers.Dense(64, "tanh")(x)))
        x = x + layers.Dense(8)(wide)
    return keras.Model(inputs, x)


X, Y = RNG.random((2, 1024, 8), "float32")


@pytest.fixture(scope="module")
def shrunk_flat():
    model = compiled(flat)
    model.train_on_batch(X, Y)  # so that there is a cached train_function, and a metric that is not zero
    earlier = values(state_of(model))
    return model, hloscope.shrink(model, X, Y, budget="2.7MiB" if ON_JAX else "1.75MiB"), earlier


def state_of(model):
    return [*model.variables, *model.optimizer.variables, *model.metrics_variables]


@pytest.mark.slow
def test_a_flat_model_is_cut_into_runs_and_neither_the_search_nor_verify_changes_it(shrunk_flat):
    model, shrunk, earlier = shrunk_flat
    assert shrunk.fits and shrunk.after.allocated_bytes < 0.8 * shrunk.before.allocated_bytes
    assert "hloscope.recompute(model, runs=[(" in shrunk.edits[0].code
    assert shrunk.verify(X, Y).difference < 1e-3
    assert_same(earlier, values(state_of(model)), atol=0)


@pytest.mark.slow
def test_the_edits_hold_inside_applied_and_the_model_is_as_it_was_after_an_error(shrunk_flat, tmp_path):
    model, shrunk, earlier = shrunk_flat
    cached, attributes = model.train_function, [set(vars(layer)) for layer in (model, *model.layers)]
    with pytest.raises(KeyError), shrunk.applied():
        with hloscope.capture(tmp_path / "dump") as captured:
            losses = train(model, X, Y)
        model.save(tmp_path / "model.keras")
        raise KeyError
    assert captured.analysis.allocated_bytes == pytest.approx(shrunk.after.allocated_bytes, rel=0.05)
    trained = values(model.variables)
    for variable, value in zip(state_of(model), earlier, strict=True):
        variable.assign(value)
    assert_same(train(model, X, Y), losses)
    assert_same(values(model.variables), trained, atol=1e-4)
    assert model.train_function is cached
    assert [set(vars(layer)) for layer in (model, *model.layers)] == attributes
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [set(vars(layer)) & {"call", "_run_through_graph"} for layer in (loaded, *loaded.layers)] == [set()] * len(
        attributes
    )


def recurrent():
    return keras.Sequential([keras.Input((64, 4)), layers.GRU(16, dropout=0.3)])


@pytest.mark.slow
def test_a_gru_is_recomputed_step_by_step_and_its_code_gives_the_same_program():
    x, y = RNG.random((128, 64, 4), "float32"), RNG.random((128, 16), "float32")
    shrunk = hloscope.shrink(compiled(recurrent), x, y, budget="2MiB")
    loop = next(finding for finding in shrunk.before.findings if finding.cause == "loop_residuals")
    assert "hloscope.recompute(layer.cell)" in loop.remedy
    assert shrunk.fits and shrunk.edits[-1].kind == "recompute_steps"
    assert shrunk.verify(x, y).difference < 1e-4
    by_hand = compiled(recurrent)
    exec("\n".join(edit.code for edit in shrunk.edits), {"hloscope": hloscope, "model": by_hand})
    assert hloscope.analyze(by_hand, x, y).allocated_bytes == shrunk.after.allocated_bytes


class Noisy(layers.Layer):
    def call(self, x):
        if ON_JAX:
            sys.modules["jax"].debug.callback(lambda: None)
            return x * 2
        return x * sys.modules["tensorflow"].random.uniform(())


def test_a_side_effect_is_not_repeated_and_the_warning_says_why():
    model = keras.Sequential([keras.Input((8,)), layers.Dense(8), hloscope.recompute(Noisy(name="noisy"))])
    model.compile("sgd", "mse", jit_compile=ON_JAX)
    with pytest.warns(UserWarning, match='"noisy" is not recomputed: (RandomUniform|it prints)'):
        model.train_on_batch(X, Y)


class CallsBack(layers.Layer):
    """Both frameworks take this callback for pure."""

    def __init__(self, note):
        super().__init__(name="calls_back")
        self.note = note

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        def doubled(x):
            self.note(1)
            return 2 * numpy.asarray(x)

        given = keras.ops.stop_gradient(x)
        if ON_JAX:
            jax = sys.modules["jax"]
            return keras.ops.sin(x * jax.pure_callback(doubled, jax.ShapeDtypeStruct(x.shape, x.dtype), given))
        tf = sys.modules["tensorflow"]
        return tf.sin(x * tf.ensure_shape(tf.numpy_function(doubled, [given], x.dtype, stateful=False), x.shape))


def test_a_pure_callback_runs_once():
    calls = []
    model = keras.Sequential([keras.Input((8,)), layers.Dense(8), hloscope.recompute(CallsBack(calls.append))])
    model.compile("sgd", "mse", jit_compile=ON_JAX)
    with pytest.warns(UserWarning, match='"calls_back" is not recomputed'):
        model.train_on_batch(X, Y)
    assert calls == [1]


@pytest.mark.skipif(not ON_JAX, reason="it is about versions of JAX")
def test_a_pure_callback_is_also_found_in_the_way_that_an_older_jax_needs(monkeypatch):
    monkeypatch.setattr(regions.backend(), "OLDEST_JAX", (999,))
    test_a_pure_callback_runs_once()


def verified(model, x, y):
    """With every layer recomputed."""
    return EditedModel(model, [Hook(layer) for layer in model.layers]).verify((x, y), {})


@pytest.mark.skipif(not ON_JAX, reason="XLA compiles no callback of TensorFlow's")
def test_verify_sees_a_repeated_callback(monkeypatch):
    monkeypatch.setattr(regions.backend(), "_has_effects", lambda _: False)
    model = compiled(lambda: keras.Sequential([keras.Input((8,)), layers.Dense(8), CallsBack(lambda _: None)]))
    assert verified(model, X, Y).where == "the number of callbacks"


def reading_losses():
    dense = layers.Dense(8, activity_regularizer="l2")
    scaled = layers.Lambda(lambda x: x * (1 + 10 * sum(dense.losses, 0.0)), output_shape=(8,))
    return keras.Sequential([keras.Input((8,)), dense, scaled])


def test_a_recomputed_layer_sees_an_earlier_layers_losses_and_verify_sees_if_it_does_not(monkeypatch):
    plain, model = compiled(reading_losses), compiled(reading_losses)
    hloscope.recompute(model.layers[-1])
    assert_same(train(plain, X[:4], Y[:4]), train(model, X[:4], Y[:4]))
    assert_same(values(plain.variables), values(model.variables))
    monkeypatch.setattr(scopes, "_losses_through_scopes", contextlib.nullcontext)
    assert verified(compiled(reading_losses), X[:4], Y[:4]).difference > 0.1


def embedding():
    """The bias before the normalization has a gradient that is all rounding."""
    keras.utils.set_random_seed(0)
    rest = [layers.Dense(4), layers.BatchNormalization(), layers.Flatten(), layers.Dense(8)]
    model = keras.Sequential([keras.Input((16,), dtype="int32"), layers.Embedding(5, 4), *rest])
    model.compile("adam", "mse", jit_compile=True)
    return model


TOKENS = RNG.integers(5, size=(8, 16), dtype="int32")


@pytest.mark.slow
def test_an_embedding_is_trained_as_before():
    """Adam squares each slice of a sparse gradient before it sums those of a repeated token."""
    plain, model = embedding(), embedding()
    assert verified(model, TOKENS, Y[:8]).difference < 1e-2
    hloscope.recompute(model.layers[0])
    train(plain, TOKENS, Y[:8]), train(model, TOKENS, Y[:8])
    assert_same(values(plain.weights[:1]), values(model.weights[:1]), atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(ON_JAX, reason="JAX has no sparse gradients")
def test_verify_sees_a_sparse_gradient_made_dense():
    model = embedding()
    edited, tf = EditedModel(model, [Hook(model.layers[0])]), sys.modules["tensorflow"]
    gradients = tf.gradients
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            tf, "gradients", lambda *args: [g if g is None else tf.convert_to_tensor(g) for g in gradients(*args)]
        )
        assert edited.verify((TOKENS, Y[:8]), {}).difference > 0.5


def test_verify_sees_another_update_from_the_same_gradient():
    model = compiled(reading_losses)
    model.optimizer.build(model.trainable_variables)
    plain, edited = (replaced(model.optimizer, "weight_decay", decay) for decay in (None, 0.1))
    assert compare(keras_subject(model, (X[:4], Y[:4]), {}), plain, edited).where.startswith("update of")


class Forked(layers.Layer):
    def build(self, shape):
        self.used, self.spare = (self.add_weight(shape=(8,), initializer="ones") for _ in range(2))

    def call(self, x):
        return x * self.used, x * self.spare


@pytest.mark.skipif(ON_JAX, reason="on JAX, every weight has a gradient")
def test_a_weight_that_has_no_gradient_does_not_decay():
    x, forked = keras.Input((8,)), hloscope.recompute(Forked())
    model = keras.Model(x, forked(x)[0])
    model.compile(keras.optimizers.SGD(0.1, weight_decay=0.5), "mse")
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        model.train_on_batch(X, Y)
    assert (forked.spare.numpy() == 1).all() and (forked.used.numpy() != 1).all()


@pytest.mark.parametrize(
    ("runs", "words"), [([(0, 3)], "makes 2 calls"), ([1, 2], "pairs of integers"), ([(1, 1)], "has no run")]
)
def test_bad_runs_are_refused(runs, words):
    with pytest.raises(hloscope.HloscopeError, match=words):
        hloscope.recompute(keras.Sequential([keras.Input((2,)), layers.ReLU(), layers.ReLU()]), runs=runs)


def test_recompute_takes_only_layers_and_runs_only_of_models():
    with pytest.raises(hloscope.HloscopeError, match="found function"):
        hloscope.recompute(flat)
    with pytest.raises(hloscope.HloscopeError, match="functional or Sequential"):
        hloscope.recompute(layers.ReLU(), runs=[(0, 1)])


@pytest.mark.skipif(ON_JAX, reason="this is that process")
@pytest.mark.slow
def test_all_of_this_on_jax():
    # Keras would import TensorFlow, which takes longer than the tests.
    imports = "import sys, pytest; sys.modules['tensorflow'] = None; import keras; del sys.modules['tensorflow']"
    script = f"{imports}; sys.exit(pytest.main(['-q', '--tb=short', '-m', '', {os.path.dirname(__file__)!r}]))"
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
