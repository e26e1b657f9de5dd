"""A Keras model with its edits, as the user trains and verifies it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hloscope.fixes.edited import Edited
from hloscope.fixes.keras.comparing import compare
from hloscope.fixes.keras.hooks import Hook, all_replaced, hooked, replaced, replacement
from hloscope.fixes.keras.internals import compiled_with
from hloscope.fixes.verification import Verification
from hloscope.runtime.keras_step import keras_subject, untraced

_TRACED = ("train_function", "test_function", "predict_function")


class EditedModel(Edited):
    def __init__(self, model: Any, hooks: Sequence[Hook]) -> None:
        self._model, self._hooks = model, hooks
        places = [replacement(hook, warnings.warn)[:2] for hook in hooks]
        self._plain = [(owner, name, getattr(owner, name)) for owner, name in places]
        """The unhooked methods are kept, so that `verify` can run the original inside `applied` too."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[Any]:
        model = self._model
        if not self._hooks:
            yield model
            return
        traced, compiled = {name: getattr(model, name) for name in _TRACED}, compiled_with(model)
        try:
            model.train_function = None
            with hooked(self._hooks, warnings.warn), replaced(model, "train_step", untraced(model.train_step)):
                yield model
        finally:
            # After a `compile` inside the block, the earlier functions would train with the earlier optimizer.
            is_current = all(a is b for a, b in zip(compiled, compiled_with(model), strict=True))
            for name, function in traced.items():
                setattr(model, name, function if is_current else None)

    def verify(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Verification:
        subject = keras_subject(self._model, args, kwargs)
        return compare(subject, all_replaced(self._plain), hooked(self._hooks, warnings.warn))
