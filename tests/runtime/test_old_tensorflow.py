"""What hloscope says of a TensorFlow that is too old for `shrink`."""

from dataclasses import replace

import pytest
import tensorflow as tf
from samples import SAMPLES
from tensorflow.compiler.xla.service import hlo_pb2

import hloscope
from hloscope.analysis.shrinkable import pointer_to_shrink
from hloscope.runtime.tensorflow import function as tf_function
from hloscope.runtime.tensorflow.proto import with_optimised_module

X = tf.ones((64, 8))


def test_shrink_names_the_version_that_hands_out_a_schedule(monkeypatch):
    def unscheduled(serialised, _):
        proto = hlo_pb2.HloProto.FromString(serialised)
        proto.hlo_module.ClearField("schedule")  # as up to TensorFlow 2.16
        return proto.SerializeToString()

    monkeypatch.setattr(tf_function, "with_optimised_module", unscheduled)
    with pytest.raises(hloscope.HloscopeError, match="TensorFlow 2.17 or newer.*hloscope run"):
        hloscope.shrink(tf.sin, X)
    assert "use `hloscope run`" in " ".join(hloscope.analyze(tf.sin, X).notes)


def test_a_module_without_a_schedule_is_kept_with_its_own_buffers():
    def stage(function, name):
        return tf.function(lambda x: function(x), jit_compile=True).experimental_get_compiler_ir(X)(stage=name)

    proto = hlo_pb2.HloProto.FromString(stage(tf.sin, "optimized_hlo_proto_serialized"))
    other = hlo_pb2.HloModuleProto.FromString(stage(tf.cos, "optimized_hlo_serialized"))
    for module in (proto.hlo_module, other):
        module.ClearField("schedule")
    assert with_optimised_module(given := proto.SerializeToString(), other.SerializeToString) == given


@pytest.mark.parametrize(("version", "is_recommended"), [("2.16.2", False), ("2.17.0", True), ("", True)])
def test_shrink_is_recommended_only_where_it_works(version, is_recommended):
    explanation = hloscope.load(SAMPLES / "tf_cond_residuals")._explanation
    record = replace(explanation.record, versions={"tensorflow": version})
    assert bool(pointer_to_shrink(replace(explanation, record=record))) == is_recommended
