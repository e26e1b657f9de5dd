"""Calls a part of a model so that it has the same results, masks, losses and new state, and holds less memory.

Such a part, a layer or a run of layers, is called a region. All that it does besides returning tensors must happen
once, though its ops run twice. So it is traced inside a `Scope`, which collects those effects, and they leave the
region as further results. A BatchNormalization, for example, returns its output, that output's mask and, on JAX, its
two new statistics. The mask is then set again, and the statistics are assigned, outside the region.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import keras

from hloscope.fixes.keras.internals import get_keras_mask, set_keras_mask
from hloscope.fixes.keras.scopes import Scope
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.model.errors import HloscopeError


def backend() -> Any:
    """Gives the module `on_jax` or `on_tensorflow`, whichever suits Keras's back end. They have the same functions."""
    if keras.backend.backend() not in (JAX, TENSORFLOW):
        raise HloscopeError(f"Keras runs on {keras.backend.backend()}. Layers are recomputed on JAX or TensorFlow.")
    return import_module(f"hloscope.fixes.keras.on_{keras.backend.backend()}")


def whole_step() -> Any:
    """Gives the module `jax_step` or `tensorflow_step`, whichever suits Keras's back end."""
    return import_module(f"hloscope.fixes.keras.{keras.backend.backend()}_step")


def reading_once(function: Callable[[], Any]) -> Any:
    scope = backend().new_scope()
    with scope.opened():
        outputs = function()
    _hand_on(_effects(scope))
    return outputs


def recomputing(function: Callable[[], Any], refuse: Callable[[str], None]) -> Any:
    """Calls a region so that the backward pass runs it again. If it must not, `refuse` gets why, and it runs once."""
    scope, returned = backend().new_scope(), []

    def flat() -> list[Any]:
        with scope.opened():
            outputs = function()
        leaves = keras.tree.flatten(outputs)
        returned.append(_Tree((outputs, [get_keras_mask(leaf) for leaf in leaves], _effects(scope))))
        return returned[0].tensors

    tensors = backend().recomputed(flat, scope)
    if isinstance(tensors, str):
        refuse(tensors)
        return function()
    outputs, masks, effects = returned[0].with_tensors(tensors)
    for leaf, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
        if mask is not None:
            set_keras_mask(leaf, mask)
    _hand_on(effects)
    return outputs


_Effects = list[tuple[Callable[[Any], Any], Any]]
"""Each effect is a call that is still to be made, with its tensor."""


def _effects(scope: Scope) -> _Effects:
    """Losses go to the base class's `add_loss`, since a subclass's own has run inside the region already."""
    updates = [(variable.assign, value) for variable, value in scope.updates.values()]
    return [*updates, *((functools.partial(keras.Layer.add_loss, layer), loss) for layer, loss in scope.added_losses)]


def _hand_on(effects: _Effects) -> None:
    for call, tensor in effects:
        call(tensor)


class _Tree:
    """Takes the tensors out of a nested structure, so that others can be put in their places."""

    def __init__(self, tree: Any) -> None:
        self._tree, self._leaves = tree, keras.tree.flatten(tree)
        self._positions = [at for at, leaf in enumerate(self._leaves) if keras.ops.is_tensor(leaf)]
        self.tensors = [self._leaves[at] for at in self._positions]

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        new = dict(zip(self._positions, tensors, strict=True))
        return keras.tree.pack_sequence_as(self._tree, [new.get(at, leaf) for at, leaf in enumerate(self._leaves)])
