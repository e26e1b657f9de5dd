"""Tells whether a Python object that a plain function is given has changed, at any depth.

JAX reads such an object only while it traces, so a change must lead to a new trace. Pickle finds the object's state,
whether that lies in attributes, slots, containers or other objects.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import pickle
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from hloscope.model.errors import HloscopeError

_IMMUTABLE = (type(None), bool, int, str, bytes)
_BY_IDENTITY = (type, types.FunctionType, types.ModuleType, type(jax.jit(lambda: None)), jax.Array, jax.core.Tracer)


class _Same:
    """Compares equal only for the very same object, which it keeps alive so that no other can take its address."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item


class _Reader(pickle.Pickler):
    """Reads the state that pickle would write. Arrays, code and what cannot be pickled count by their identity."""

    def __init__(self, root: object, write: Callable[[bytes], object] = lambda _: None) -> None:
        self.references: list[_Same] = []
        self.visited: list[Any] = []
        super().__init__(types.SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
        try:
            self.dump(root)
        except (pickle.PicklingError, RecursionError):  # then its state is unknown, and equal to no other
            self.references.append(_Same(object()))

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, _BY_IDENTITY):
            self.references.append(_Same(item))
            return len(self.references)
        self.visited.append(item)
        return None

    def reducer_override(self, item: Any) -> Any:
        with contextlib.suppress(Exception):  # such as a lock or an open file
            if not isinstance(reduced := item.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str):
                return reduced
        self.references.append(_Same(item))
        return tuple, ((getattr(item, "__dict__", None) if not callable(item) else None,),)


def state_key(value: object) -> Hashable:
    """Returns a key that is equal for two calls only if a function would read the same from `value` in both."""
    if type(value) in _IMMUTABLE:
        return type(value), value
    digest = hashlib.blake2b()
    references = _Reader(value, digest.update).references
    is_only_itself = type(value).__eq__ is object.__eq__
    return _Same(value) if is_only_itself else None, digest.digest(), tuple(references)


@contextlib.contextmanager
def refusing_updates(objects: list[Any]) -> Iterator[None]:
    """A compiled function cannot store an array in an object. If a trace does so, the objects get their state back."""
    before = _Reader(objects)
    containers = [*before.visited, *(getattr(item, "__dict__", None) for item in before.visited)]
    saved = [(container, copy.copy(container)) for container in containers if isinstance(container, (dict, list))]
    yield
    added = set(_Reader(objects).references) - set(before.references)
    if any(isinstance(new.item, jax.core.Tracer) for new in added):
        for container, content in saved:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        raise HloscopeError(
            "the function stores an array in one of its arguments, which a compiled function cannot do. "
            "Return the array instead, or keep it in a Flax NNX variable or a jax.Ref"
        )
