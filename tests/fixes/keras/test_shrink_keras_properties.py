"""Random models train to the same weights and optimizer state with random edits, on Keras's present back end.

For many more models, set HLOSCOPE_SEEDS to their number, and KERAS_BACKEND to tensorflow or jax.
"""

import contextlib
import random

import keras
import numpy
import pytest
from random_models import batches, edit_at_random, random_model
from shrinkable import REWRITES, forced
from training import assert_trained_alike, seeds, values

import hloscope
from hloscope.fixes.jax.imported.types import NotImportable
from hloscope.fixes.keras import planned


def with_the_planners_edits(model, seed, applied, monkeypatch):
    rng = random.Random(seed)
    steps = [(name, rng.randrange(8)) for name in REWRITES if name == "chunks" or rng.random() < 0.7]
    home = "keras.planned" if keras.backend.backend() == "jax" else "tensorflow.compiled"
    monkeypatch.setattr(f"hloscope.fixes.{home}.changing", lambda _: lambda step: forced(step, *steps, applied=applied))
    return planned.in_fit(model, ())


@pytest.mark.slow
def test_a_large_head_that_no_layer_edit_helps_is_computed_in_parts():
    def model():
        keras.utils.set_random_seed(0)
        made = keras.Sequential([keras.Input((8,)), keras.layers.Dropout(0.1), keras.layers.Dense(2048)])
        made.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
        return made

    plain, edited, x, y = model(), model(), numpy.ones((512, 8), "float32"), numpy.arange(512, dtype="int32")
    shrunk = hloscope.shrink(edited, x, y, budget="2MiB")
    assert shrunk.fits and {edit.kind for edit in shrunk.edits} <= {"chunk", "microbatch"}
    assert shrunk.verify(x, y).difference < 1e-4
    with shrunk.applied():
        found = [edited.train_on_batch(x, y) for _ in range(2)]
    numpy.testing.assert_allclose(found, [plain.train_on_batch(x, y) for _ in range(2)], rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.filterwarnings("ignore:Gradients do not exist for variables")
@pytest.mark.filterwarnings("ignore:`build..` was called on layer")
@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("level", ["layers", "whole step"])
@pytest.mark.slow
def test_no_edit_changes_how_a_random_model_trains(seed, level, monkeypatch):
    (plain, is_mixed), (edited, _) = random_model(seed), random_model(seed)
    applied, block = [], contextlib.nullcontext()
    if level == "layers":
        edit_at_random(edited, seed)
    else:
        plain.jit_compile = edited.jit_compile = True
        block = with_the_planners_edits(edited, seed, applied, monkeypatch)
    ends, losses, tolerance = [], [], 5e-2 if is_mixed else 2e-3
    for model in (plain, edited):
        model.optimizer.build(model.trainable_variables)
        variables = [*model.variables, *model.optimizer.variables]
        starts = values(variables)
        with block if model is edited else contextlib.nullcontext():
            try:
                losses.append([model.train_on_batch(*batch) for batch in batches(seed)])
            except NotImportable as refusal:
                assert "depends on the data" in str(refusal)
                pytest.skip("a size in this step depends on the data, so shrink leaves its compiled form alone")
        ends.append(values(variables))
    assert applied or level == "layers"
    numpy.testing.assert_allclose(*losses, rtol=tolerance)
    assert_trained_alike([variable.path for variable in variables], starts, *ends, tolerance)
