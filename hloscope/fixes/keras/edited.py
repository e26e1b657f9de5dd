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
from hloscope.fixes.keras.regions import whole_step
from hloscope.fixes.plan import Edits
from hloscope.fixes.verification import Verification
from hloscope.runtime.keras_step import keras_subject, untraced

_TRACED = ("train_function", "test_function", "predict_function")


class EditedModel(Edited):
    def __init__(self, model: Any, hooks: Sequence[Hook], planned: Edits = ()) -> None:
        """`planned` are the edits of the whole step."""
        self._model, self._hooks, self._planned = model, hooks, planned
        places = [replacement(hook, warnings.warn)[:2] for hook in hooks]
        self._plain = [(owner, name, getattr(owner, name)) for owner, name in [*places, (model, "train_step")]]
        """The unhooked methods are kept, so that `verify` can run the original inside `applied` too."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[Any]:
        model = self._model
        if not self._hooks and not self._planned:
            yield model
            return
        traced, compiled = {name: getattr(model, name) for name in _TRACED}, compiled_with(model)
        try:
            model.train_function = None
            with hooked(self._hooks, warnings.warn), self._edited_step(), whole_step().retraced(model):
                yield model
        finally:
            # After a `compile` inside the block, the earlier functions would train with the earlier optimizer.
            is_current = all(a is b for a, b in zip(compiled, compiled_with(model), strict=True))
            for name, function in traced.items():
                setattr(model, name, function if is_current else None)

    def _edited_step(self) -> contextlib.AbstractContextManager[None]:
        if not self._planned:
            return replaced(self._model, "train_step", untraced(self._model.train_step))
        from hloscope.fixes.keras.planned import in_fit

        return in_fit(self._model, self._planned)

    def verify(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Verification:
        subject = keras_subject(self._model, args, kwargs)
        with all_replaced(self._plain[-1:]):
            return compare(subject, all_replaced(self._plain), hooked(self._hooks, warnings.warn), self._planned)
