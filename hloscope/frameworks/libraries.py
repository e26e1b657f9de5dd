"""Tells which library a model is written with, since each has its own way to apply a remedy."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hloscope.frameworks.names import function_name
from hloscope.model.hlo import Module

DIFFRAX, EQUINOX, HAIKU, KERAS, LINEN, NNX = "diffrax", "equinox", "haiku", "keras", "linen", "nnx"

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
_KERAS_LOSS = "compile_loss/"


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
    is_keras = function_name(module.name) in _KERAS_STEPS or any(
        _KERAS_LOSS in i.op_name for i in module.instructions()
    )
    return KERAS if is_keras else None
