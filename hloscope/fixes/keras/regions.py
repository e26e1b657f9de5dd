"""Calls a part of a model so that it has the same results, masks, losses and new state, and holds less memory."""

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
    """`on_jax` or `on_tensorflow`, which have the same functions."""
    if keras.backend.backend() not in (JAX, TENSORFLOW):
        raise HloscopeError(f"Keras runs on {keras.backend.backend()}. Layers are recomputed on JAX or TensorFlow.")
    return import_module(f"hloscope.fixes.keras.on_{keras.backend.backend()}")


def whole_step() -> Any:
    """`jax_step` or `tensorflow_step`."""
    return import_module(f"hloscope.fixes.keras.{keras.backend.backend()}_step")


def reading_once(function: Callable[[], Any]) -> Any:
    scope = backend().new_scope()
    with scope.opened():
        outputs = function()
    _hand_on(_effects(scope))
    return outputs


def recomputing(function: Callable[[], Any], refuse: Callable[[str], None]) -> Any:
    """`refuse` gets the reason if the region must not run twice. It then runs once, as it would have."""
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
"""Calls still to be made, each with its tensor."""


def _effects(scope: Scope) -> _Effects:
    """A subclass's own `add_loss` has had its turn already."""
    updates = [(variable.assign, value) for variable, value in scope.updates.values()]
    return [*updates, *((functools.partial(keras.Layer.add_loss, layer), loss) for layer, loss in scope.added_losses)]


def _hand_on(effects: _Effects) -> None:
    for call, tensor in effects:
        call(tensor)


class _Tree:
    """A structure's tensors, apart from its other leaves."""

    def __init__(self, tree: Any) -> None:
        self._tree, self._leaves = tree, keras.tree.flatten(tree)
        self._positions = [at for at, leaf in enumerate(self._leaves) if keras.ops.is_tensor(leaf)]
        self.tensors = [self._leaves[at] for at in self._positions]

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        new = dict(zip(self._positions, tensors, strict=True))
        return keras.tree.pack_sequence_as(self._tree, [new.get(at, leaf) for at, leaf in enumerate(self._leaves)])
