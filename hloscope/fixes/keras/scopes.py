"""What a layer's variables stand for while a region of the model is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from hloscope.fixes.keras.internals import OWN_LOSSES, get_stateless_scope, opened_scope
from hloscope.runtime.agent.patching import patched
from hloscope.runtime.threads import shared


class Scope(keras.StatelessScope):  # type: ignore[misc]
    """Reads through to the scope around it, and collects new state and losses, to be handed on once.

    It needs no list of variables, so it also serves a layer that uses another's weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outer = get_stateless_scope()
        self.updates: dict[int, tuple[Any, Any]] = {}
        self.added_losses: list[tuple[Any, Any]] = []
        """Each pair is a layer, and a loss that it added."""
        self.weights: set[int] = set()
        """The ids of the tensors that stand for weights. Holding those back with a barrier would only copy them."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with _losses_through_scopes(), self:
            yield

    def get_current_value(self, variable: Any) -> Any:
        if id(variable) in self.updates:
            return self.updates[id(variable)][1]
        value = self._read(variable)
        if value is not None and variable.trainable:
            self.weights.add(id(value))
        return value

    def add_update(self, update: tuple[Any, Any]) -> None:
        self.updates[id(update[0])] = update

    def _read(self, variable: Any) -> Any:
        """Gives the outer scope's value of a variable, or None, which lets Keras use the variable itself."""
        return self.outer.get_current_value(variable) if self.outer else None


@shared
@contextlib.contextmanager
def _losses_through_scopes() -> Iterator[None]:
    """Makes `layer.losses` show earlier losses too. In Keras's own scopes it has only those added inside."""

    def adding(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def add_loss(layer: Any, loss: Any) -> None:
            original(layer, loss)  # This only checks the loss, since a `Scope` does not have `collect_losses`
            if isinstance(scope := get_stateless_scope(), Scope):
                scope.added_losses += [(layer, each) for each in keras.tree.flatten(loss)]

        return add_loss

    def listing(original: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
        def own_losses(layer: Any) -> list[Any]:
            if not isinstance(scope := get_stateless_scope(), Scope):
                return original(layer)
            with opened_scope(scope.outer):
                earlier = own_losses(layer)
            return [*earlier, *(loss for owner, loss in scope.added_losses if owner is layer)]

        return own_losses

    with patched(keras.Layer, "add_loss", adding), patched(keras.Layer, OWN_LOSSES, listing):
        yield
