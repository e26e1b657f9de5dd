"""Finds the `jax.jit` at the heart of a user's step, so that another can take its place.

NNX and Equinox each wrap one around a pure function. With only that one exchanged, their own code still splits the
arguments, donates them and updates the state.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from hloscope.fixes.jax.placement import KnownShardings, PlacedJit
from hloscope.runtime.jax import equinox, nnx
from hloscope.runtime.jax.lowering import Call, jitted, opened
from hloscope.runtime.jax.plain import PlainJit
from hloscope.runtime.jax.private.functions import jit_options_of

Change = Callable[[Callable[..., Any]], Callable[..., Any]]

_JAX_JIT = type(jax.jit(lambda: None))


@dataclass(frozen=True)
class Step:
    given: Any
    """This is the function as the user passed it."""
    jitted: Any
    """This is the function as its library would jit it. It takes the bound arguments too."""
    bound: Call
    """This holds what a partial function or a method passes before the caller's arguments."""
    _shardings: KnownShardings = field(default_factory=dict)

    @property
    def name(self) -> str:
        function = self.bound.function
        while isinstance(function, functools.partial):
            function = function.func
        return str(getattr(function, "__name__", type(function).__name__))

    @property
    def can_be_changed(self) -> bool:
        """A function that is compiled in a way of its own, as by `jax.pmap`, cannot be changed."""
        return self._heart is not None

    @property
    def own_options(self) -> dict[str, Any]:
        return jit_options_of(self._heart) if self.can_be_changed else {}

    def completed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (*self.bound.args, *args), {**self.bound.kwargs, **kwargs}

    def jitted_with(self, change: Change, xla: Mapping[str, object]) -> Any:
        """Gives a copy of `jitted` whose pure function is changed, and which has more compiler options."""
        options = _with_xla(self.own_options, xla)
        return _exchanged(self.jitted, lambda pure: jax.jit(change(pure), **options))

    def placed_with(self, change: Change, xla: Mapping[str, object]) -> Any:
        """Does what `jitted_with` does, and also shards the results as the original's. It suits an outermost call."""
        options = _with_xla(self.own_options, xla)

        def jit(pure: Callable[..., Any]) -> Any:
            edited = change(pure)
            return jax.jit(pure, **options) if edited is pure else PlacedJit(pure, edited, options, self._shardings)

        return _exchanged(self.jitted, jit)

    def function_with(self, change: Change) -> Callable[..., Any]:
        """Gives the changed function without a jit. It takes the caller's arguments."""
        inner = _exchanged(self.jitted, change)

        @functools.wraps(self.given, updated=())
        def function(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self.completed(args, kwargs)
            return inner(*args, **kwargs)

        function.__name__ = self.name
        if self.bound.args or self.bound.kwargs:
            vars(function)["__signature__"] = _signature(self.bound)
        return function

    def jit_options_with(self, xla: Mapping[str, object]) -> dict[str, Any]:
        """Gives the options for `function_with`. Most of a library's speak of its own arguments, and are left out."""
        options = self.own_options
        if isinstance(self.jitted, _JAX_JIT):
            inferred = next(iter(self._shardings.values()), None)  # for the arguments that were shrunk
            options = options if inferred is None else {"out_shardings": inferred, **options}
            options = _after_binding(options, self.bound) if self.bound.args or self.bound.kwargs else options
        else:
            options = {name: options[name] for name in options.keys() & {"compiler_options"}}
        return _with_xla(options, xla)

    @property
    def _heart(self) -> Any:
        outer = self.jitted.jitted if isinstance(self.jitted, PlainJit) else self.jitted
        inner = outer._cached if equinox.is_jitted(outer) else outer.jitted_fn if nnx.is_jitted(outer) else outer
        return inner if isinstance(inner, _JAX_JIT) else None


def step_of(call: Call) -> Step:
    return Step(call.function, jitted(opened(call)), opened(Call(call.function, (), {})))


def _exchanged(outer: Any, in_place_of_jit: Change) -> Any:
    if isinstance(outer, PlainJit):
        return replace(outer, jitted=_exchanged(outer.jitted, in_place_of_jit))
    if equinox.is_jitted(outer):
        return equinox.with_inner_jit(outer, in_place_of_jit)
    if nnx.is_jitted(outer):
        return nnx.with_inner_jit(outer, in_place_of_jit)
    return in_place_of_jit(outer.__wrapped__) if isinstance(outer, _JAX_JIT) else outer


def _with_xla(options: dict[str, Any], xla: Mapping[str, object]) -> dict[str, Any]:
    return {**options, "compiler_options": {**options.get("compiler_options", {}), **xla}} if xla else options


def _after_binding(options: dict[str, Any], bound: Call) -> dict[str, Any]:
    """Gives the options that still apply once some arguments are bound, by the positions that are left."""
    count, left, parameters = len(bound.args), dict(options), _signature(bound).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    positional = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    end = math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else count + positional
    taken = inspect.signature(bound.function).bind_partial(*bound.args).arguments
    for use in ("static", "donate"):
        left[f"{use}_argnums"] = _shifted(options.get(f"{use}_argnums", ()), count, end)
        left[f"{use}_argnames"] = tuple(name for name in options.get(f"{use}_argnames", ()) if name not in taken)
    if type(left.get("in_shardings")) is tuple:  # it has no entry for a static argument
        left["in_shardings"] = left["in_shardings"][len(set(range(count)) - set(options.get("static_argnums", ()))) :]
    return {name: value for name, value in left.items() if value != ()}


def _shifted(positions: tuple[int, ...], first: int, end: float) -> tuple[int, ...]:
    return tuple(at if at < 0 else at - first for at in positions if at < 0 or first <= at < end)


def _signature(bound: Call) -> inspect.Signature:
    return inspect.signature(functools.partial(bound.function, *bound.args, **bound.kwargs))
