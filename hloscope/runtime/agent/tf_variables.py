"""Lists what a traced TensorFlow function takes, since its dump calls each variable only `arg7.1`."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from .patching import patched

if TYPE_CHECKING:  # Python 3.8 cannot evaluate this
    Inputs = list[tuple[str, list[int]]]
    """Each input has a name and dimensions, in the order of the module's parameters. Only a variable's name is set."""


def inputs_of(function: Any) -> Inputs:
    """Lists a concrete function's inputs. The list is empty if it has no variables, or a shape is not fully known."""
    try:
        variables = {id(variable.handle): variable for variable in function.variables}
        captured = function.captured_inputs
        given = function.inputs[: len(function.inputs) - len(captured)]
        inputs = [variables.get(id(tensor), tensor) for tensor in (*given, *captured)]
        named = set(map(id, variables.values()))
        listed = [(each.name if id(each) in named else "", list(map(int, each.shape))) for each in inputs]
    except Exception:  # a name is never worth the user's program
        return []
    return listed if variables else []


def noting_variables(found: dict[str, Inputs]) -> contextlib.AbstractContextManager[None]:
    """Adds the inputs of each function that the block traces to `found`, under the function's name."""
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def initialise(function: Any, *args: Any, **kwargs: Any) -> None:
            original(function, *args, **kwargs)
            if inputs := inputs_of(function):
                found[name_of(function)] = inputs

        return initialise

    return patched(ConcreteFunction, "__init__", wrap)


def name_of(function: Any) -> str:
    return str(function.name.decode())
