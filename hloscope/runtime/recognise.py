"""Tells which kind of subject a user's function or model is, and imports only that framework."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.model.errors import HloscopeError, MissingDependencyError
from hloscope.model.targets import Target
from hloscope.runtime.compiling import has_modules
from hloscope.runtime.subject import FunctionSubject, Options

_FRAMEWORK_OF_PACKAGE = {"jax": JAX, "jaxlib": JAX, "flax": JAX, "equinox": JAX, "tensorflow": TENSORFLOW}
# keras.src.engine.training, tf_keras.src.engine.training, tensorflow.python.keras.engine.training
_KERAS_2_MODELS = re.compile(r"(tf_|tensorflow\.python\.)?keras\.(src\.)?engine\.training")


def subject_for(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> FunctionSubject:
    """`function` is a JAX function, a TensorFlow function or a Keras model."""
    if is_keras2_model(function):
        from hloscope.runtime.keras2_step import keras2_subject

        return keras2_subject(function, tuple(args), kwargs)
    if is_keras_model(function):
        from hloscope.runtime.keras_step import keras_subject

        return keras_subject(function, tuple(args), kwargs)
    if not callable(function) and not hasattr(function, "compile"):
        raise HloscopeError(
            f"expected a function or a Keras model, found {type(function).__name__}. For a dump, use load()."
        )
    frameworks = _frameworks(function, [args, dict(kwargs)])
    subjects = [_subject_in(framework, function, tuple(args), kwargs) for framework in frameworks]
    return subjects[0] if len(subjects) == 1 else _FirstThatCompiles(subjects)


def is_keras2_model(function: Any) -> bool:
    return any(_KERAS_2_MODELS.fullmatch(kind.__module__) for kind in type(function).__mro__)


def is_keras_model(function: Any) -> bool:
    """Tells whether this is a model of Keras 3."""
    return isinstance(function, getattr(sys.modules.get("keras"), "Model", ())) and not is_keras2_model(function)


def _subject_in(framework: str, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> FunctionSubject:
    if framework == JAX:
        from hloscope.runtime.jax.function import JaxSubject

        return JaxSubject(function, args, kwargs)
    from hloscope.runtime.tensorflow.function import TensorFlowSubject

    return TensorFlowSubject(function, args, kwargs)


class _FirstThatCompiles:
    """A plain function of NumPy arrays may be written in either framework. Its first compilation settles which."""

    def __init__(self, candidates: list[FunctionSubject]) -> None:
        self._candidates = candidates

    def __getattr__(self, name: str) -> Any:
        return getattr(self._candidates[0], name)

    def dump(self, directory: str, options: Options) -> None:
        self._settle(directory, lambda candidate: candidate.dump(directory, options))

    def plan(self, directory: str, target: Target, options: Options) -> None:
        self._settle(directory, lambda candidate: candidate.plan(directory, target, options))

    def _settle(self, directory: str, compile_one: Callable[[FunctionSubject], None]) -> None:
        candidates, errors = self._candidates, []
        for candidate in candidates:
            self._candidates = [candidate]
            try:
                return compile_one(candidate)
            except HloscopeError as error:
                if has_modules(directory):  # it was traced, and then the compiler failed
                    raise
                errors.append(error)
        self._candidates = candidates
        raise errors[0]


def _frameworks(function: Any, arguments: list[Any]) -> list[str]:
    pending = [arguments, function]
    while pending:
        item = pending.pop()
        for kind in type(item).__mro__:
            if framework := _FRAMEWORK_OF_PACKAGE.get(kind.__module__.partition(".")[0]):
                return [framework]
        pending += _parts(item)
    imported = [name for name in (JAX, TENSORFLOW) if sys.modules.get(name)]
    if not imported:
        from importlib.util import find_spec

        imported = [name for name in (JAX, TENSORFLOW) if name not in sys.modules and find_spec(name)][:1]
    if not imported:
        raise MissingDependencyError("Compiling a function", "jax (or tensorflow)")
    return imported


def _parts(item: Any) -> list[Any]:
    if isinstance(item, functools.partial):
        return [item.args, item.keywords, item.func]
    if inspect.ismethod(item):
        return [item.__self__]
    if isinstance(item, dict):
        return list(item.values())
    return list(item) if isinstance(item, (list, tuple)) else []
