"""Finds the variable that holds each array, by a breadth-first search from the program's variables.

The shortest way names the array, so a model's weights are `model.layers` and not `callback.model.layers`. The search
reads containers and instance dictionaries directly, and so runs no property or other code of the user's.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ..jax_private import COMPILER_MODULES
from .roots import Root, is_users_module, locals_of

if TYPE_CHECKING:  # Python 3.8 cannot evaluate these
    Parts = Iterable[tuple[str, Any]]
    Holder = tuple[str, ...]
    """This is the root's kind, scope and name, and then the named steps from it, such as ".opt_state" or "['w']"."""

_ITEM, _SAME = "[]", ""
"""A name ends at a step to an item of a sequence, and leaves out a step that means nothing to the user."""
_MOST_STEPS = 4
_MOST_NAMED_KEYS = 16  # a larger dictionary is a collection, not a record
_LONG = 1000  # longer containers are searched last, since they are mostly data sets
# These hold traced programs or the whole interpreter, and no arrays of the user's.
_CLOSED = (
    *(*COMPILER_MODULES, "tensorflow.python.framework"),
    *("tensorflow.core", "IPython", "ipykernel", "_pytest", "logging", "typing", "_frozen_importlib"),
)
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)


def find_holders(
    groups: list[list[Root]], array_types: tuple[type, ...], most_objects: int
) -> list[tuple[Any, Holder]]:
    """Gives each array that the roots reach with its holder, in the order found."""
    found: list[tuple[Any, Holder]] = []
    seen: dict[int, Any] = {}  # it keeps the objects, so that no id is used twice
    for group in groups:
        # A loop's variable often names what was just appended to a list, and then the list is the holder.
        # Such a variable still comes before an attribute or a closure.
        newest = {id(r.value[-1]) for r in group if type(r.value) in (list, collections.deque) and len(r.value) > 2}
        near: collections.deque[Any] = collections.deque()
        far: collections.deque[Any] = collections.deque()
        aliases: collections.deque[Any] = collections.deque()
        for root in group:
            is_alias = issubclass(type(root.value), array_types) or id(root.value) in newest
            (aliases if is_alias else near).append((root.value, (root.kind, root.scope, root.name), True))
        names = {id(value): holder for value, holder, _ in reversed(aliases)}
        while near or far or aliases:
            value, holder, is_open = (near or far or aliases).popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), array_types):
                found.append((value, names.get(id(value), holder) if is_open else holder))
            elif len(seen) + len(far) < most_objects:
                parts = _parts(value, most_objects)
                queue = far if len(parts) > _LONG else near
                for step, part in parts:
                    if is_open and step not in (_ITEM, _SAME):
                        queue.append((part, (*holder, step), len(holder) - 2 < _MOST_STEPS))
                    else:
                        queue.append((part, holder, is_open and step == _SAME))
    return found


def _parts(value: Any, most: int) -> list[tuple[str, Any]]:
    kind: type = type(value)
    parts: list[tuple[str, Any]] = []
    for reader in _readers(kind):
        try:
            parts += itertools.islice(reader(value), most)
        except Exception:  # another thread may be changing the object
            continue
    return [part for part in parts if gc.is_tracked(part[1])]


def _readers(kind: type) -> tuple[Callable[[Any], Parts], ...]:
    if issubclass(kind, type):
        return (_class_attributes,)
    if kind in _SPECIAL:
        return _SPECIAL[kind]
    if issubclass(kind, types.ModuleType) or str(kind.__module__).startswith(_CLOSED):
        return ()
    if issubclass(kind, dict):
        return _values, _attributes
    if issubclass(kind, _SEQUENCES):
        return (_fields,) if issubclass(kind, tuple) and hasattr(kind, "_fields") else (_items, _attributes)
    if issubclass(kind, (BaseException, functools.partial)) or not kind.__dictoffset__:
        return _slots, _referents
    return _attributes, _slots


def _items(value: Any) -> Parts:
    base: Any = next(each for each in _SEQUENCES if issubclass(type(value), each))
    return zip(itertools.repeat(_ITEM), filter(gc.is_tracked, base.__iter__(value)))


def _fields(value: Any) -> Parts:
    return ((f".{name}", tuple.__getitem__(value, at)) for at, name in enumerate(type(value)._fields))


def _values(value: Any) -> Parts:
    if dict.__len__(value) > _MOST_NAMED_KEYS:
        return zip(itertools.repeat(_ITEM), filter(gc.is_tracked, dict.values(value)))
    return ((f"[{key!r}]" if type(key) is str else _ITEM, part) for key, part in dict.items(value))


def _attributes(value: Any) -> Parts:
    own = object.__getattribute__(value, "__dict__")
    for name in ("__wrapped__", "_python_function"):  # the rest of a compiled function is its caches
        if name in own and not is_users_module(type(value).__module__):
            return [(_SAME, own[name])]
    return [(f".{name}", part) for name, part in own.items() if gc.is_tracked(part)]


def _slots(value: Any) -> Parts:
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if type(member) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield f".{name}", member.__get__(value)


def _referents(value: Any) -> Parts:
    return ((_ITEM, part) for part in gc.get_referents(value) if not issubclass(type(part), type))


def _class_attributes(value: Any) -> Parts:
    is_users = is_users_module(vars(value).get("__module__"))
    return [(f".{name}", part) for name, part in vars(value).items() if not name.startswith("__")] if is_users else []


def _captured(function: Any) -> Parts:
    for at, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the cell is still empty
            yield f".<closure>.{function.__code__.co_freevars[at]}", cell.cell_contents
    yield from ((_ITEM, defaults) for defaults in (function.__defaults__, function.__kwdefaults__))
    yield from ((f".{name}", part) for name, part in vars(function).items() if name != "__wrapped__")


def _frame_variables(frame: Any) -> Parts:
    return [(f".{name}", part) for name, part in locals_of(frame).items()] if frame else []


_SPECIAL: dict[type, tuple[Callable[[Any], Parts], ...]] = {
    dict: (_values,),
    list: (_items,),
    tuple: (_items,),
    types.FunctionType: (_captured,),
    types.MethodType: (lambda method: [(".__self__", method.__self__)],),
    types.BuiltinFunctionType: (),
    types.FrameType: (_frame_variables,),
    types.GeneratorType: (lambda generator: _frame_variables(generator.gi_frame),),
    types.TracebackType: (lambda trace: [(_SAME, trace.tb_frame), (_SAME, trace.tb_next)],),
    type(functools.lru_cache(len)): (lambda cache: (p for p in _referents(cache) if not callable(p[1])),),
}
