"""Random models train to the same weights and optimizer state with random edits, on Keras's present back end.

For many more models, set HLOSCOPE_SEEDS to their number, and KERAS_BACKEND to tensorflow or jax.
"""

import numpy
import pytest
from random_models import batches, edit_at_random, random_model
from training import assert_trained_alike, seeds, values


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.filterwarnings("ignore:Gradients do not exist for variables")
@pytest.mark.filterwarnings("ignore:`build..` was called on layer")
@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.slow
def test_no_edit_changes_how_a_random_model_trains(seed):
    (plain, is_mixed), (edited, _) = random_model(seed), random_model(seed)
    edit_at_random(edited, seed)
    ends, losses, tolerance = [], [], 5e-2 if is_mixed else 2e-3
    for model in (plain, edited):
        model.optimizer.build(model.trainable_variables)
        variables = [*model.variables, *model.optimizer.variables]
        starts = values(variables)
        losses.append([model.train_on_batch(*batch) for batch in batches(seed)])
        ends.append(values(variables))
    numpy.testing.assert_allclose(*losses, rtol=tolerance)
    assert_trained_alike([variable.path for variable in variables], starts, *ends, tolerance)
