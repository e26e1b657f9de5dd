"""A function that cannot be compiled is reported with its own error's message."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import keras, numpy, hloscope

class Picky(keras.layers.Layer):
    def call(self, x, mask=None):
        if x.shape[0] == 5:
            raise ValueError("five rows are too few.\\nPass more")
        return x

inner = keras.Sequential([keras.layers.Dense(4), Picky()])
model = keras.Sequential([keras.Input((8,)), inner])
model.compile("sgd", "mse")
for x, y in (((5, 8), (5, 4)), ((6, 9), (6, 4)), ((6, 8), (6, 3))):
    try:
        hloscope.analyze(model, numpy.ones(x, "float32"), numpy.ones(y, "float32"))
    except hloscope.HloscopeError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "mismatch"), [("jax", "shapes"), ("tensorflow", "Dimensions must be equal")])
def test_a_keras_error_keeps_its_message(tmp_path, backend, mismatch):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    in_layer, wrong_input, wrong_target = done.stdout.splitlines()
    assert "Picky" in in_layer and "five rows are too few. Pass more" in in_layer
    assert "(6, 9)" in wrong_input and mismatch in wrong_target
    assert not any(noise in done.stdout for noise in ("mask=", "\x1b", 'File "'))
