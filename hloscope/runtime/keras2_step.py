"""A Keras 2 model's training step, as a TensorFlow function that leaves the model's optimizer unbuilt.

Keras 2 is `tf_keras`, or `tf.keras` up to TensorFlow 2.15.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from hloscope.frameworks.libraries import KERAS_2_STEP
from hloscope.runtime.keras_step import batch_of, check_built
from hloscope.runtime.tensorflow.function import TensorFlowSubject


def keras2_subject(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> TensorFlowSubject:
    """Tracing builds an optimizer, so an unbuilt one has a twin."""
    check_built(model)
    batch = batch_of(args, kwargs)
    own = {name: each for name, each in vars(model).items() if _is_unbuilt_optimizer(each)}
    twins = {id(each): type(each).from_config(each.get_config()) for each in own.values()}
    swapped = {name: twins[id(each)] for name, each in own.items()}

    def train(*data: Any) -> Any:
        vars(model).update(swapped)
        try:
            return model.train_step(data if len(data) > 1 else data[0])
        finally:
            vars(model).update(own)

    train.__name__ = KERAS_2_STEP  # The remedies know Keras 2 by this name.
    return TensorFlowSubject(tf.function(train, jit_compile=is_compiled(model)), batch, {})


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "jit_compile", False))


def _is_unbuilt_optimizer(value: Any) -> bool:
    """Keras 2 has two families of optimizers with no common base. Until one is built, it only counts its steps."""
    return hasattr(value, "apply_gradients") and hasattr(value, "from_config") and len(value.variables()) <= 1
