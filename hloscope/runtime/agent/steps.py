"""Counts the calls of training steps, for `run --steps`. A training step is a compiled function with a gradient."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .patching import patched


class StepCounter:
    """Stops the program just before one call too many, so that the rest of the last trip still gets compiled."""

    def __init__(self, steps: int, stop: Callable[[], None]) -> None:
        self._steps, self._stop = steps, stop
        self._calls: collections.Counter[object] = collections.Counter()

    def _before_call(self, key: object) -> None:
        if self._calls[key] >= self._steps:
            self._stop()

    def count(self, key: object) -> None:
        """Notes a call of the step that `key` stands for, which is about to begin."""
        self._before_call(key)
        self._calls[key] += 1

    @contextlib.contextmanager
    def in_tensorflow(self, tf: Any, function_class: Any) -> Iterator[None]:
        """A step is an outermost call of a `tf.function` that took a gradient while it was traced."""
        current = threading.local()

        def wrap_gradient(original: Any) -> Any:
            @functools.wraps(original)  # AutoGraph then leaves it alone, as it does TensorFlow's own code
            def gradient(*args: Any, **kwargs: Any) -> Any:
                current.took_gradient = True
                return original(*args, **kwargs)

            return gradient

        def wrap_call(original: Any) -> Any:
            @functools.wraps(original)
            def call(function: Any, *args: Any, **kwargs: Any) -> Any:
                if not tf.executing_eagerly():
                    return original(function, *args, **kwargs)
                self._before_call(function)
                current.took_gradient = False
                result = original(function, *args, **kwargs)
                if current.took_gradient or function in self._calls:
                    self._calls[function] += 1
                return result

            return call

        with patched(tf.GradientTape, "gradient", wrap_gradient), patched(function_class, "__call__", wrap_call):
            yield
