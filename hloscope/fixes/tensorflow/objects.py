"""Keeps a compiled function in step with the Python objects that it is called with.

`tf.function` knows an object by its identity, and bakes its attributes into the trace. A function with no decorator
reads them at each call, so its shrunk twin has to notice a change. Only the attributes that tracing has read count:
a list of past losses in the same object must not cause a compilation at every step.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import numbers
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import tensorflow as tf

from hloscope.fixes.tensorflow.internals import autograph_artifact

_MISSING = object()
_WHOLE = (
    type,
    types.ModuleType,
    types.FunctionType,
    tf.Variable,
    tf.Tensor,
    tf.TensorSpec,
    str,
    int,
    float,
    type(None),
)
"""Objects of these types are compared by identity, and their attributes are not watched."""


class Refreshing:
    """Calls `tf.function(function)`, and starts a new one once an attribute that it was traced with has changed."""

    def __init__(self, original: Any, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._read: dict[tuple[int, str], tuple[Any, list[Any]]] = {}
        """Maps an object's `id` and an attribute's name to the object, and to what the attribute held when traced."""

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with noting_reads([original, args, kwargs]) as read:
                results = function(*args, **kwargs)
            self._read |= {key: (owner, contents(_stored(owner, key[1]))) for key, owner in read.items()}
            return results

        self._new = functools.partial(tf.function, autograph_artifact(watched), **options)
        self._compiled = self._new()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not all(is_same(held, contents(_stored(owner, name))) for (_, name), (owner, held) in self._read.items()):
            self._compiled, self._read = self._new(), {}
        return self._compiled(*args, **kwargs)


@contextlib.contextmanager
def noting_reads(
    roots: list[Any], on_reaching: Callable[[Any], None] = lambda _: None
) -> Iterator[dict[tuple[int, str], Any]]:
    """Notes each attribute that the block reads of these objects, and of the objects that it reaches through them."""
    read: dict[tuple[int, str], Any] = {}
    watched: dict[int, Any] = {}
    hooked: set[type] = set()

    def note(owner: Any, name: str) -> None:
        if id(owner) in watched and (id(owner), name) not in read:
            read[id(owner), name] = owner
            watch(_stored(owner, name))

    def watch(value: Any) -> None:
        for each in contents(value):
            kind = type(each)
            if not is_watchable(each) or id(each) in watched:
                continue
            on_reaching(each)
            watched[id(each)] = each
            try:
                if kind not in hooked:
                    hooks.enter_context(_reporting(kind, note))
                    hooked.add(kind)
            except TypeError:  # a built-in type such as SimpleNamespace cannot be changed, so all of it counts
                note(each, "__dict__")

    with contextlib.ExitStack() as hooks:
        watch(roots)
        yield read


def is_watchable(value: Any) -> bool:
    return not issubclass(type(value), _WHOLE)


@contextlib.contextmanager
def _reporting(kind: Any, note: Callable[[Any, str], None]) -> Iterator[None]:
    own, original = vars(kind).get("__getattribute__"), kind.__getattribute__

    def get(owner: Any, name: str) -> Any:
        note(owner, name)
        return original(owner, name)

    type.__setattr__(kind, "__getattribute__", get)
    try:
        yield
    finally:
        if own is None:
            type.__delattr__(kind, "__getattribute__")
        else:
            type.__setattr__(kind, "__getattribute__", own)


def _stored(owner: Any, name: str) -> Any:
    """Gets an attribute without running a property. The attributes that a property reads are noted themselves."""
    value = inspect.getattr_static(owner, name, _MISSING)
    if type(value) is types.MemberDescriptorType or name == "__dict__":
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(owner, name)
    return value


def contents(value: Any) -> list[Any]:
    """Flattens nested containers into their lengths and their items. A NumPy array is replaced by a digest."""
    found: list[Any] = []
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if issubclass(type(item), numpy.ndarray):
            found += [str((item.dtype, item.shape)), hashlib.sha1(item.tobytes(), usedforsecurity=False).hexdigest()]
        elif (parts := _parts(item)) is None:
            found.append(item)
        elif id(item) not in seen:
            seen[id(item)] = item
            found.append(len(parts))
            pending += parts
    return found


def _parts(item: Any) -> list[Any] | None:
    """Lists what a container, a bound method or a partial function holds. Any other object gives None."""
    kind = type(item)
    if isinstance(item, (list, tuple, set, frozenset)):
        return list(item)
    if isinstance(item, dict):
        return [*item, *item.values()]
    if kind is types.MethodType:
        return [item.__func__, item.__self__]
    return [item.func, item.args, item.keywords] if kind is functools.partial else None


def is_same(earlier: list[Any], now: list[Any]) -> bool:
    return len(earlier) == len(now) and all(
        a is b or (type(a) is type(b) and isinstance(a, (str, numbers.Number)) and a == b)
        for a, b in zip(earlier, now, strict=True)
    )
