"""Makes `tf.function`s trace anew for the length of a block, since each keeps the graphs that it has traced."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow import internals
from hloscope.runtime.agent.patching import patched
from hloscope.runtime.threads import shared

_blocks: list[tuple[Callable[[Any], bool], weakref.WeakKeyDictionary[Any, Any]]] = []


@contextlib.contextmanager
def retraced(concerns: Callable[[Any], bool]) -> Iterator[None]:
    """In the block, the calls of a function that `concerns` accepts go to a twin. The function keeps its own traces."""
    _blocks.append(block := (concerns, weakref.WeakKeyDictionary[Any, Any]()))
    try:
        with _redirecting():
            yield
    finally:
        _blocks[:] = [each for each in _blocks if each is not block]


def is_untraced(function: Any) -> bool:
    return not function.experimental_get_tracing_count()


def uses_any(function: Any, variables: list[Any]) -> bool:
    handles = {id(variable.handle) for variable in variables}
    traces = function._list_all_concrete_functions()
    return any(id(captured) in handles for trace in traces for captured in trace.captured_inputs)


@shared
def _redirecting() -> AbstractContextManager[None]:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _blocks and type(function) is internals.Function and not tf.config.functions_run_eagerly():
                concerns, twins = _blocks[-1]
                if function not in twins:
                    twins[function] = function._clone(function.python_function) if concerns(function) else None
                function = twins[function] or function
            return original(function, *args, **kwargs)

        internals.autograph_artifact(call)
        return call

    return patched(internals.Function, "_call", wrap)
