"""Lowers a JAX function the way its library would, and leaves its arguments as they are."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from hloscope.runtime.jax import equinox, nnx
from hloscope.runtime.jax.plain import first_that_works, plain_jit


@dataclass(frozen=True)
class Call:
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def unwrapped(stage: Any) -> Any:
    """Returns JAX's own lowered or compiled function, where NNX or Equinox has wrapped one.

    Anything else is unchanged.
    """
    inner = (getattr(stage, name, None) for name in ("lowered", "compiled"))
    return next((each for each in inner if isinstance(each, (jax.stages.Lowered, jax.stages.Compiled))), stage)


def lower(call: Call) -> Any:
    call = opened(call)
    function, args, kwargs = call.function, call.args, call.kwargs
    if equinox.is_jitted(function):
        return unwrapped(equinox.lower(function, args, kwargs))
    if _is_jitted(function):
        return unwrapped(function.lower(*args, **kwargs))
    if jit := _jit_for_plain(call):
        return unwrapped(first_that_works(jit, function, (args, kwargs), lambda plain: plain.lower(*args, **kwargs)))
    return unwrapped(equinox.lower(function, args, kwargs))


def jitted(call: Call) -> Any:
    """Jits an opened call's function in the way that `lower` does."""
    if _is_jitted(call.function):
        return call.function
    jit = _jit_for_plain(call)
    return plain_jit(jit, call.function, call.args, call.kwargs) if jit else equinox.jit(call.function)


def _jit_for_plain(call: Call) -> Callable[[Any], Any] | None:
    """Returns the jit that suits a plain function, or None for Equinox, whose own jit takes any Python value."""
    if nnx.is_in((call.args, call.kwargs)):
        return nnx.jit
    return None if equinox.is_in((call.function, call.args, call.kwargs)) else jax.jit


def opened(call: Call) -> Call:
    """Returns the same call, with what a partial function or a method has bound among its arguments.

    Left bound, a model's weights would be constants and its updates lost, and a jitted function would lose its options.
    Any other partial function stays as it is, since `jax.jit` would make constants of what it has bound.
    """
    function, args, kwargs = call.function, call.args, dict(call.kwargs)
    bound: list[Any] = []
    while parts := _bound_parts(function):
        function, args, kwargs = parts.function, (*parts.args, *args), {**parts.kwargs, **kwargs}
        bound += [parts.args, parts.kwargs]
    if _is_jitted(function) or nnx.is_in(bound) or equinox.is_in(bound):
        return Call(function, args, kwargs)
    return call


def _bound_parts(function: Any) -> Call | None:
    if isinstance(function, functools.partial) or equinox.is_partial(function):
        return Call(function.func, function.args, function.keywords)
    if inspect.ismethod(function):
        return Call(function.__func__, (function.__self__,), {})
    if nnx.is_state(function):
        return Call(type(function).__call__, (function,), {})
    parts = nnx.cached_partial_parts(function)
    return Call(*parts, {}) if parts else None


def _is_jitted(function: Any) -> bool:
    return callable(getattr(function, "lower", None))
