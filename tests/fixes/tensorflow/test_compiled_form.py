"""The planner's edits in a TensorFlow step, which go by way of its compiled form."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import hloscope
from hloscope.fixes.jax.imported import module as imported
from hloscope.fixes.tensorflow.compiled import through_compiled_form
from hloscope.frameworks.loop_names import is_added_by_shrink

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Keras runs on another back end")


def draw(*shape, dtype="float32", seed=0):
    return tf.cast(np.random.default_rng(seed).normal(size=shape), dtype)


def with_gradient(function):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, tf.convert_to_tensor(tape.gradient(y, x, tf.sin(tf.stop_gradient(y))))

    return both


def looped(x):
    return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, tf.sin(x) * x), (0, x), maximum_iterations=3)[1]


IDS = tf.constant([[1, 1, 0], [3, 1, 2]])
TRANSLATED = {
    "elementwise": with_gradient(lambda x: tf.nn.gelu(x) + tf.nn.softplus(x) * tf.round(x) - tf.sigmoid(x) ** 2),
    "softmax": with_gradient(lambda x: tf.nn.log_softmax(tf.einsum("abcd,abed->abce", x, x))),
    "convolution": with_gradient(lambda x: tf.nn.conv2d(x, x[:3, :2, :2], 2, "SAME", dilations=1)),
    "depthwise": with_gradient(lambda x: tf.nn.depthwise_conv2d(x, x[:2, :2, :2], [1, 1, 1, 1], "VALID")),
    "pooling": with_gradient(lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME") + tf.nn.avg_pool2d(x, 3, 2, "SAME")),
    "gather": with_gradient(lambda x: tf.gather(x, IDS) * tf.reduce_max(x)),
    "slices": with_gradient(lambda x: tf.concat([tf.pad(x[::2, 1:], [[1, 1], [1, 0], [0, 0], [0, 0]]), x[::-1]], 1)),
    "branches": with_gradient(lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: tf.exp(x), lambda: x * x)),
    "case": lambda x: [
        tf.switch_case(tf.cast(x[0, 0, 0, 0] * 0, "int32") + i, [lambda: x, lambda: -x]) for i in (-1, 0, 5)
    ],
    "fourier transform": lambda x: tf.signal.irfft(tf.signal.rfft(x) * 0.5),
    "loop": with_gradient(looped),
    "half": with_gradient(lambda x: tf.reduce_sum(tf.cast(x, "bfloat16") * 3, 1)),
    "wide": lambda x: (tf.cast(x, "float64") / 3, tf.cast(x * 9, "int64") * (1 << 40), tf.reduce_any(x > 1, 0)),
}
VERBATIM = {
    "sort": lambda x: (tf.sort(x), tf.math.top_k(x, 2), tf.argmax(x, 1), tf.cumsum(x, 2)),
    "linear algebra": lambda x: tf.linalg.cholesky(x[0] @ tf.linalg.matrix_transpose(x[0]) + tf.eye(6)),
    "stateless draws": lambda x: x + tf.random.stateless_normal(x.shape, tf.cast(x[0, 0, 0] * 9, "int32")),
    "complex": lambda x: tf.abs(tf.signal.fft(tf.complex(x, -x))),
}


@pytest.mark.parametrize("name", [*TRANSLATED, *VERBATIM])
def test_a_function_gives_the_same_results_after_the_round_trip(name, monkeypatch):
    function, x, kept, verbatim = (TRANSLATED | VERBATIM)[name], draw(4, 6, 6, 2), set(), imported.verbatim
    monkeypatch.setattr(imported, "verbatim", lambda op, operands: kept.add(op.name) or verbatim(op, operands))
    wanted = tf.function(function, jit_compile=True)(x)
    found = tf.function(through_compiled_form(function, ()), jit_compile=True)(x)
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(wanted), strict=True):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(tf.cast(one, "float64"), tf.cast(other, "float64"), rtol=1e-5, atol=1e-5)
    assert bool(kept - {"stablehlo.constant"}) == (name in VERBATIM), kept


def test_variables_and_captured_tensors_of_one_shape_keep_their_places():
    read, written, captured = tf.Variable(draw(64, 64, seed=1)), tf.Variable(draw(64, 64, seed=2)), draw(64, 64, seed=3)
    start = written.numpy()

    def step(x, scale, unused):
        written.assign_add(x * captured - read * scale)
        return {"sum": tf.reduce_sum(written), "nothing": None, "constant": tf.constant(3)}

    found = tf.function(through_compiled_form(step, ()), jit_compile=True)(draw(64, 64), 2.0, draw(64, 64))
    np.testing.assert_allclose(written, start + draw(64, 64) * captured - 2 * read, atol=1e-5)
    assert found["nothing"] is None and found["constant"] == 3
    assert found["sum"].numpy() == pytest.approx(written.numpy().sum(), abs=1e-2)


def nearest(x):
    return tf.reduce_logsumexp(x @ tf.transpose(x), 1)


@pytest.fixture(scope="module")
def chunked():
    signature = [tf.TensorSpec((None, 8))]
    return hloscope.shrink(
        tf.function(nearest, jit_compile=True, input_signature=signature), draw(1024, 8), budget="1MiB"
    )


def test_a_function_with_no_loop_or_layer_is_chunked_and_its_dump_keeps_the_users_line(chunked):
    assert chunked.fits and [edit.kind for edit in chunked.edits] == ["chunk"]
    line = nearest.__code__.co_firstlineno + 1
    assert (__file__, line) in chunked.edits[0].sources
    assert max(chunked.after.live_at_peak, key=lambda buffer: buffer.bytes).source == (__file__, line)


def test_a_chunk_loop_is_not_taken_for_one_of_the_users(chunked):
    module = chunked.after._explanation.dump.optimised
    loops = [op for each in module.computations.values() for op in each.instructions.values() if op.opcode == "while"]
    assert loops and all(is_added_by_shrink(loop.op_name) for loop in loops)


def test_the_result_takes_other_shapes_also_where_a_graph_does_not_know_them(chunked):
    outer = tf.function(lambda x: chunked(x) + 1, input_signature=[tf.TensorSpec((None, 8))])
    for rows in (1024, 1000):
        np.testing.assert_allclose(outer(draw(rows, 8)), nearest(draw(rows, 8)) + 1, rtol=1e-5)
    np.testing.assert_allclose(chunked(draw(512, 8).numpy().tolist()), nearest(draw(512, 8)), rtol=1e-5)


def test_a_function_that_needs_autograph_is_chunked():
    @tf.function(jit_compile=True)
    def step(x):
        for _ in tf.range(2):
            x = tf.sin(x)
        if x[0, 0] > 0:
            x = -x
        return nearest(x + 1)

    shrunk = hloscope.shrink(step, draw(1024, 8), budget="1MiB")
    assert shrunk.fits
    np.testing.assert_allclose(shrunk(draw(1024, 8)), step(draw(1024, 8)), rtol=1e-5)


def test_a_gradient_from_outside_is_the_originals(chunked):
    np.testing.assert_allclose(
        with_gradient(chunked)(draw(64, 8))[1], with_gradient(nearest)(draw(64, 8))[1], atol=1e-4
    )


def test_a_stateful_draw_is_never_repeated():
    w = tf.Variable(tf.ones([256]))

    def step(x):
        with tf.GradientTape() as tape:
            for _ in range(6):
                x = tf.sin(x * w) * tf.random.uniform(x.shape, 1, 2)
            x = tf.math.log(x * w)
        return tape.gradient(x, w)

    shrunk = hloscope.shrink(step, tf.fill([512, 256], 0.1))
    compiled = tf.function(shrunk.function, jit_compile=True).experimental_get_compiler_ir(tf.fill([512, 256], 0.1))
    assert len(shrunk.frontier) > 1 and compiled("hlo").count(" rng(") == 6


def test_without_jax_or_with_a_size_that_the_data_decide_a_note_says_why_nothing_more_was_tried(monkeypatch):
    def dynamic(x):
        return tf.reduce_sum(nearest(tf.boolean_mask(x, x[:, 0] > 0)))

    assert "depends on the data" in " ".join(hloscope.shrink(dynamic, draw(256, 8), budget=1).notes)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install jax" in " ".join(hloscope.shrink(nearest, draw(256, 8), budget=1).notes)


class Sometimes(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.body = keras.Sequential(
            [keras.layers.Dense(256, "gelu"), keras.layers.Dense(8), keras.layers.Dropout(0.1)]
        )

    def build(self, shape):
        self.body.build(shape)

    def call(self, x, training=None):
        return tf.cond(x[0, 0] > -9, lambda: x + self.body(x, training=training), lambda: x)


def classifier(classes):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), Sometimes(), Sometimes(), keras.layers.Dense(classes)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, 0.9), loss, weighted_metrics=["accuracy"], jit_compile=True)
    return model


def tape_step(model):
    @tf.function(jit_compile=True)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step


def batch(rows, classes):
    return draw(rows, 8), tf.range(rows) % classes, tf.cast(tf.range(rows) % 3, "float32")


def assert_trained_alike(one, other):
    for found, wanted in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.slow
def test_a_tape_step_over_conditional_blocks_with_dropout_falls_to_a_third_and_trains_alike():
    plain, edited, data = classifier(4), classifier(4), batch(2048, 4)[:2]
    step = tape_step(plain)
    shrunk = hloscope.shrink(tape_step(edited), *data, budget=hloscope.analyze(step, *data).allocated_bytes // 3)
    assert shrunk.fits and shrunk.after.roles["optimizer_state"] > 0 and not shrunk.notes
    for _ in range(3):
        assert shrunk(*data).numpy() == pytest.approx(step(*data).numpy(), rel=1e-5)
    assert_trained_alike(edited, plain)


@pytest.mark.slow
def test_a_large_head_is_computed_in_parts_in_fit_with_weights_metrics_and_a_short_last_batch(tmp_path):
    plain, edited, data = classifier(4096), classifier(4096), batch(512 + 500, 4096)
    shrunk = hloscope.shrink(plain, *(each[:512] for each in data), budget="6MiB")
    assert shrunk.fits and shrunk.before.allocated_bytes > 16 << 20
    assert shrunk.verify(*(each[:512] for each in data)).difference < 1e-4
    shrunk.plan.save(tmp_path / "plan.json")  # the second model's layers have other names
    again = hloscope.shrink(edited, *(each[:512] for each in data), plan=tmp_path / "plan.json")
    options = {"sample_weight": data[2], "batch_size": 512, "epochs": 2, "shuffle": False, "verbose": 0}
    wanted = plain.fit(*data[:2], **options).history
    with again.applied(), hloscope.capture(tmp_path / "dump") as captured:
        found = edited.fit(*data[:2], **options).history
    assert captured.analysis.allocated_bytes <= 6 << 20 and edited.jit_compile
    assert found["loss"] + found["accuracy"] == pytest.approx(wanted["loss"] + wanted["accuracy"], rel=1e-5)
    assert_trained_alike(edited, plain)


@pytest.mark.slow
def test_a_function_that_was_traced_before_applied_gets_the_edits_and_loses_them_again():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(width, "gelu") for width in (128, 8) * 3)])
    model.compile("sgd", "mse", jit_compile=True)
    x, barriers = draw(1024, 8), []

    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        barriers.append(any("Barrier" in op.type for op in tf.compat.v1.get_default_graph().get_operations()))
        return gradients

    step(x)
    with hloscope.shrink(model, x, x, budget=hloscope.analyze(model, x, x).allocated_bytes * 3 // 4).applied():
        step(x), step(x)
    step(x)
    assert barriers == [False, True]


@pytest.mark.slow
def test_if_nothing_fits_the_batch_that_would_comes_with_its_accumulation_steps():
    model = keras.Sequential([keras.Input((4096,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    shrunk = hloscope.shrink(model, draw(256, 4096), draw(256, 1), budget="1.2MiB")
    assert not shrunk.fits and "batches of 64 with gradient_accumulation_steps=4" in " ".join(repr(shrunk).split())


@pytest.mark.slow
def test_a_block_shrinks_fit_and_a_step_in_another_thread(capfd):
    plain, edited, (x, y, _) = classifier(4096), classifier(4096), batch(512, 4096)

    def train(model):
        model.fit(x, y, batch_size=512, shuffle=False, verbose=0)

    train(plain), train(plain), train(edited)
    with hloscope.shrinking("6MiB") as steps:
        (thread := threading.Thread(target=train, args=(edited,))).start()
        thread.join()
    assert [bool(plan.edits) for plan in steps.plans] == [True] and "It fits" in capfd.readouterr().err
    assert_trained_alike(edited, plain)
