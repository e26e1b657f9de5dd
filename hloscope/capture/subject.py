"""What `analyze` and its relatives are given: a function or a model, with its arguments."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from hloscope.model.errors import HloscopeError, MissingDependencyError
from hloscope.model.names import JAX, TENSORFLOW

MADE_UP_ARGUMENTS = "Arguments given as shapes were filled with 0.01, 0 or false, which decides the branches."


@dataclass(frozen=True)
class Measured:
    series: list[dict[str, Any]]
    """As hloscope.json stores them."""
    graph_mode_peaks: list[int]
    notes: list[str]


class Subject(Protocol):
    framework: str

    def dump(self, directory: str, options: Mapping[str, object] | None = None) -> None:
        """Compile without running, and leave a text dump."""

    def measure(self, steps: int) -> Measured:
        """Run op by op."""


def subjects_for(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Subject]:
    """One subject, or one for each imported framework when nothing tells which the function is written in."""
    keras = sys.modules.get("keras")
    if keras and isinstance(function, keras.Model):
        from hloscope.capture.keras_step import keras_subject

        yield keras_subject(function, args, kwargs)
        return
    if not callable(function) and not hasattr(function, "compile"):
        raise HloscopeError(
            f"expected a function or a Keras model, found {type(function).__name__}. For a dump, use load()."
        )
    for framework in _frameworks(function, [args, dict(kwargs)]):
        if framework == JAX:
            from hloscope.capture.jax_function import JaxSubject

            yield JaxSubject(function, args, kwargs)
        else:
            from hloscope.capture.tf_function import TensorFlowSubject

            yield TensorFlowSubject(function, args, kwargs)


def _frameworks(function: Any, arguments: list[Any]) -> list[str]:
    pending = [arguments, function]
    while pending:
        item = pending.pop()
        package = type(item).__module__.partition(".")[0]
        if package in ("jax", "jaxlib", "tensorflow"):
            return [TENSORFLOW if package == "tensorflow" else JAX]
        if isinstance(item, (list, tuple, dict)):
            pending += item.values() if isinstance(item, dict) else item
    imported = [name for name in (JAX, TENSORFLOW) if sys.modules.get(name)]
    if not imported:
        from importlib.util import find_spec

        imported = [name for name in (JAX, TENSORFLOW) if name not in sys.modules and find_spec(name)][:1]
    if not imported:
        raise MissingDependencyError("Compiling a function", "jax (or tensorflow)")
    return imported


def cannot_trace(function: Any, error: BaseException) -> HloscopeError:
    name = getattr(function, "__name__", type(function).__name__)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    gist = lines[-1] if lines[0].startswith("in user code") else lines[0]
    return HloscopeError(
        f"{name} cannot be compiled with these arguments ({type(error).__name__}: {gist[:400]}). "
        "Check that it runs under jax.jit or tf.function(jit_compile=True)."
    )
