"""`recompute`, the edit that `shrink` makes to a Keras layer, for the user to keep."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

from hloscope.model.errors import HloscopeError

Layer = TypeVar("Layer")


def recompute(layer: Layer, *, runs: Iterable[tuple[int, int]] | None = None) -> Layer:
    """Make a Keras 3 layer keep only its inputs, and compute the rest again in the backward pass.

    Use it in place of `keras.remat` and `tf.recompute_grad`: Dropout draws the same masks both times, and moving
    statistics are updated once. It changes the layer and returns it. A saved model holds the plain layer. Call it
    before the first `fit`, or call `model.compile` again.

    With `runs`, only those slices of a functional or Sequential model's calls are recomputed, each as one. `shrink`
    finds them. With `runs=[]` nothing is, and any layer just reads its weights once, which on TensorFlow stops its
    loops from keeping a copy for each trip.

    >>> import keras
    >>> attention = recompute(keras.layers.MultiHeadAttention(4, 32, dropout=0.1))
    """
    keras = sys.modules.get("keras")
    if not isinstance(layer, getattr(keras, "Layer", ())):
        raise HloscopeError(
            f"recompute() takes a Keras 3 layer or model, found {type(layer).__name__}. For a Keras 2 model or a "
            "function, use shrink()."
        )
    from hloscope.fixes.keras.hooks import hook_for_good

    hook_for_good(layer, runs)
    return layer
