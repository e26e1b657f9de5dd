"""Tells which library a model is written with, since each has its own way to apply a remedy."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hloscope.frameworks.names import function_name
from hloscope.model.hlo import Instruction, Module

DIFFRAX, EQUINOX, HAIKU, KERAS, LINEN, NNX = "diffrax", "equinox", "haiku", "keras", "linen", "nnx"
KERAS_2 = "tf_keras"
"""This also stands for `tf.keras` up to TensorFlow 2.15. `KERAS` is Keras 3."""

# A library comes before those that it is built on. Only `linen` lifts transformations through flax/core.
_PACKAGES = {
    KERAS: re.compile(r"[/\\]keras[/\\]src[/\\]"),
    DIFFRAX: re.compile(r"[/\\]diffrax[/\\]"),
    NNX: re.compile(r"[/\\]flax[/\\]nnx[/\\]"),
    LINEN: re.compile(r"[/\\]flax[/\\](?:linen|core)[/\\]"),
    HAIKU: re.compile(r"[/\\]haiku[/\\]"),
    EQUINOX: re.compile(r"[/\\]equinox[/\\]"),
}
_LAYERS = re.compile(r"[/\\](?:flax[/\\]linen|nnx[/\\]nn|equinox[/\\]nn)[/\\]")
_KERAS_STEPS = ("one_step_on_data", "multi_step_on_iterator")
KERAS_2_STEP = "run_step"
"""This is the name of the function that Keras 2 compiles in `fit`."""
_KERAS_LOSS = "compile_loss/"
# mean_squared_error/weighted_loss/Sum, and Adam/Sqrt, where Keras 3 writes adam/Sqrt
_KERAS_2_SCOPES = re.compile(r"(?:^|/)(?:weighted_loss|Adam|AdamW|AdamWeightDecay|Adafactor|Adagrad|RMSprop)/")
# block/dropout_1/stateless_dropout/Mul, where Keras 2 has a stateful op
_KERAS_DROPOUT = re.compile(r"dropout[^/]*/stateless_dropout/")


def library_in(files: Iterable[str]) -> str | None:
    """Names the library that shows in the files of one call stack, or of a whole module."""
    distinct = set(files)
    return next((name for name, package in _PACKAGES.items() if any(map(package.search, distinct))), None)


def holds_layers(file: str) -> bool:
    """A library's wrappers are classes with `__call__` too, but they lie elsewhere."""
    return bool(_LAYERS.search(file))


def library_of(module: Module | None) -> str | None:
    if module is None:
        return None
    if module.frames:
        return library_in(frame.source.file for frame in module.frames.values())
    # TensorFlow keeps one frame for each op, so Keras shows only by its names.
    function, names = function_name(module.name), {i.op_name for i in module.instructions()}
    if function in _KERAS_STEPS or any(_KERAS_LOSS in name for name in names):
        return KERAS
    names.update(op.op_name for i in module.instructions() for op in module.fused(i))
    return KERAS_2 if function == KERAS_2_STEP or any(map(_KERAS_2_SCOPES.search, names)) else None


def has_keras_dropout(ops: Iterable[Instruction]) -> bool:
    """Finds a Dropout layer of Keras 3 on TensorFlow. The step around it may be the user's own."""
    return any(_KERAS_DROPOUT.search(op.op_name) for op in ops)
