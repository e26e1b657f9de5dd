"""`analyze`, `compare` and `capture` with real TensorFlow, in a process that has compiled before."""

import keras
import numpy
import pytest
import tensorflow as tf
from samples import MIB, SAMPLES, file_of
from tensorflow.compiler.xla.service import hlo_pb2

import hloscope
from hloscope.memory.live_ranges import compute_live_ranges
from hloscope.parse.assignment import parse_assignment, parse_live_ranges
from hloscope.parse.hlo import parse_module
from hloscope.parse.protos.module import proto_as_text
from hloscope.runtime.tensorflow.proto import with_optimised_module


@pytest.fixture(autouse=True, scope="module")
def has_compiled():
    tf.function(tf.sin, jit_compile=True)(tf.ones(3))


def test_live_ranges_from_the_proto_are_those_that_xla_printed():
    folder = SAMPLES / "tf_cond_residuals"
    _, hlo, assignment = proto_as_text(file_of(folder, ".hlo.pb").read_bytes())
    printed = parse_live_ranges(file_of(folder, "live-range.txt").read_text())
    assert compute_live_ranges(parse_module(hlo), parse_assignment(assignment)) == printed


def make_step():
    weights, calls = [tf.Variable(tf.fill([64, 64], 0.01)) for _ in range(4)], tf.Variable(0)

    def step(batch, use):
        x = batch["x"]
        with tf.GradientTape() as tape:
            for w in weights:
                x = tf.cond(use, lambda x=x, w=w: tf.sin(tf.sin(x @ w) @ w), lambda x=x, w=w: x * w[0])
            loss = tf.reduce_mean(x**2)
        calls.assign_add(1)
        return tape.gradient(loss, weights)

    return step, calls


COND_LINE = make_step.__code__.co_firstlineno + 7


def test_nested_specs_and_an_already_traced_function_get_source_lines():
    step, calls = make_step()
    compiled = tf.function(step, jit_compile=True)
    compiled({"x": tf.ones([4096, 64])}, tf.constant(False))
    analysis = hloscope.analyze(compiled, {"x": tf.TensorSpec([4096, 64])}, use=tf.TensorSpec([], tf.bool))
    assert (analysis.findings[0].cause, analysis.findings[0].sources[0]) == ("cond_residuals", (__file__, COND_LINE))
    assert calls.numpy() == 1


@pytest.mark.slow
def test_compare_measures_and_puts_variables_back():
    step, calls = make_step()
    analysis = hloscope.compare(step, {"x": tf.ones([4096, 64])}, tf.constant(False), steps=2)
    assert 5 * MIB <= analysis.eager.peak_bytes <= 12 * MIB  # the tape holds x and four results at least
    assert analysis.eager.steps[0].branches == (f"false branch at {__file__}:{COND_LINE}",) * 4
    assert calls.numpy() == 0 and not tf.config.functions_run_eagerly()
    assert analysis.graph_mode_bytes or "TF_CPU_ALLOCATOR_USE_BFC" in " ".join(analysis.notes)


@pytest.mark.slow
def test_keras_step_matches_fit_and_leaves_the_model_alone(tmp_path):
    layers = [keras.layers.Dense(256, "gelu"), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((32,)), *layers])
    x = numpy.ones((512, 32), "float32")
    with pytest.raises(hloscope.HloscopeError, match="model.compile"):
        hloscope.analyze(model, x, x[:, :1])
    model.compile("adam", "mse", jit_compile=True)
    weights = model.get_weights()
    analysis = hloscope.compare(model, x, x[:, :1], steps=1)
    assert not model.optimizer.built
    assert all((before == after).all() for before, after in zip(weights, model.get_weights(), strict=True))
    with hloscope.capture(tmp_path) as captured:
        model.fit(x, x[:, :1], batch_size=512, verbose=0)
    assert captured.analysis.allocated_bytes == analysis.allocated_bytes


def test_python_control_flow_is_converted_as_under_tf_function():
    def step(x):
        if tf.reduce_sum(x) > 0:
            x = x @ x
        return x

    assert "conditional" in {opcode for _, opcode in hloscope.analyze(step, tf.ones([8, 8])).graph.nodes(data="opcode")}


def test_an_op_that_xla_lacks_gets_a_clear_error():
    with pytest.raises(hloscope.HloscopeError, match="cannot be compiled"):
        hloscope.analyze(lambda x: tf.strings.length(tf.strings.as_string(x)), tf.ones(3))


def test_a_proto_with_the_unoptimised_module_gets_the_optimised_one():
    """That is what TensorFlow hands out in a process with --xla_dump_to."""
    stage = tf.function(lambda x: tf.sin(x @ x), jit_compile=True).experimental_get_compiler_ir(tf.ones((8, 8)))
    whole = stage(stage="optimized_hlo_proto_serialized")
    mixed = hlo_pb2.HloProto.FromString(whole)
    mixed.hlo_module.ParseFromString(stage(stage="hlo_serialized"))
    mended = with_optimised_module(mixed.SerializeToString(), lambda: stage(stage="optimized_hlo_serialized"))
    assert proto_as_text(mended)[2] == proto_as_text(whole)[2]
