"""A program with the chosen edits made, as the user gets it. Each framework's side overrides what it offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from hloscope.model.errors import HloscopeError

if TYPE_CHECKING:
    from hloscope.fixes.verification import Verification


class Edited(ABC):
    function: Callable[..., Any] | None = None
    """The edited function is not yet compiled. A Keras model has none."""
    jit_options: Mapping[str, Any] = {}

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        raise HloscopeError("a shrunk Keras model is not called. Train it inside `with shrunk.applied():`.")

    def applied(self) -> AbstractContextManager[Any]:
        raise HloscopeError("applied() is for a Keras model. Call the result of shrink() in place of the function.")

    @abstractmethod
    def verify(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Verification:
        """Runs the original and the edited program from equal starting points, and leaves all state as it was."""
