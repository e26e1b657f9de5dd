"""Jits a plain function, whose arguments and results may hold any Python values beside their arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax

from hloscope.runtime.jax import nnx
from hloscope.runtime.jax.object_state import refusing_updates, state_key

_NUMBERS = (bool, int, float, complex)
_OWNER = "hloscope_owner"
"""This keyword carries the state of a method's object, or of a partial function's values, into the jit's cache."""

Result = TypeVar("Result")


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """Carries a value through `jit` untraced, whether or not it can be hashed. Equal keys share a compilation."""

    value: Any = field(compare=False)
    key: object = field(default_factory=object)


@dataclass(frozen=True)
class PlainJit:
    jitted: Any
    """The jitted function takes and returns what cannot be traced inside a `_Static`."""
    function: Any
    traces_numbers: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _held((args, kwargs), self._is_traced, _keyed)
        return _released(self.jitted(*args, **kwargs, **{_OWNER: _keyed(self.function)}))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _held((args, kwargs), self._is_traced, _keyed)
        return self.jitted.lower(*args, **kwargs)

    def _is_traced(self, leaf: Any) -> bool:
        return _is_traceable(leaf) and (self.traces_numbers or type(leaf) not in _NUMBERS)


def first_that_works(
    jit: Callable[[Any], Any], function: Any, arguments: Any, attempt: Callable[[PlainJit], Result]
) -> Result:
    """Python numbers are traced, as `jit` would. If the function needs their values, as for a shape, they are not."""
    try:
        return attempt(PlainJit(jit(_holding(function)), function, traces_numbers=True))
    except (TypeError, IndexError, ValueError):
        if not _has_numbers(arguments):
            raise
    return attempt(PlainJit(jit(_holding(function)), function, traces_numbers=False))


def plain_jit(jit: Callable[[Any], Any], function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> PlainJit:
    """Jits a function for calls like this one.

    Whether numbers are traced is settled by tracing, since a call that is tried twice could have its effects twice.
    """

    def traced(candidate: PlainJit) -> PlainJit:
        if _has_numbers((args, kwargs)):
            held_args, held_kwargs = _held((args, dict(kwargs)), candidate._is_traced)
            candidate.jitted.trace(*held_args, **held_kwargs)
        return candidate

    return first_that_works(jit, function, (args, kwargs), traced)


def _holding(function: Any) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def holding(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop(_OWNER, None)
        held = jax.tree_util.tree_leaves((args, kwargs), is_leaf=_is_held)
        args, kwargs = _released((args, kwargs))
        with refusing_updates([function, *(leaf.value for leaf in held if isinstance(leaf, _Static))]):
            return _held(function(*args, **kwargs), _is_traceable)

    named = function
    while isinstance(named, functools.partial):
        named = named.func
    holding.__name__ = str(getattr(named, "__name__", type(named).__name__))
    return holding


def _held(tree: Any, is_traced: Callable[[Any], bool], hold: Callable[[Any], _Static] = _Static) -> Any:
    return jax.tree_util.tree_map(lambda x: x if is_traced(x) else hold(x), tree, is_leaf=nnx.is_state)


def _released(tree: Any) -> Any:
    return jax.tree_util.tree_map(lambda x: x.value if isinstance(x, _Static) else x, tree, is_leaf=_is_held)


def _is_held(item: Any) -> bool:
    return isinstance(item, _Static) or nnx.is_state(item)


def _keyed(value: Any) -> _Static:
    return _Static(value, state_key(value))


def _has_numbers(tree: Any) -> bool:
    return any(type(leaf) in _NUMBERS for leaf in jax.tree_util.tree_leaves(tree, is_leaf=nnx.is_state))


def _is_traceable(leaf: Any) -> bool:
    is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    return is_array or type(leaf) in _NUMBERS or nnx.is_state(leaf)
