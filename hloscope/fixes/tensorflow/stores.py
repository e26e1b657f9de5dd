"""Refuses a plain function that keeps its state in Python objects, since a compiled function would drop that state.

Python runs only while a function is traced. So `model.state = model.state + x` would leave a symbolic tensor in the
object, and `model.count += 1` would count once. What only the first call changes, as in a lazy `build`, does no harm.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from hloscope.fixes.tensorflow.objects import contents, is_same, is_watchable, noting_reads
from hloscope.model.errors import HloscopeError
from hloscope.runtime.tensorflow.function import TensorFlowSubject

_LIBRARIES = ("keras", "tensorflow", "tf_keras")


class _Saved(NamedTuple):
    value: Any
    items: Any
    """This is a copy of the value's items, if it is a list or a dict."""
    contents: list[Any]


class _Change(NamedTuple):
    owner: Any
    name: str
    before: _Saved | None
    is_read: bool
    holds_tensor: bool


def refuse_stores(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Traces the function once or twice. If it is refused, no symbolic tensor stays in the objects."""
    roots = [function, args, dict(kwargs)]
    if hasattr(function, "python_function") or not any(map(is_watchable, contents(roots))):
        return
    for is_first in (True, False):
        changes = _changes(TensorFlowSubject(function, args, kwargs), roots)
        lost = [change for change in changes if change.holds_tensor or (change.is_read and not is_first)]
        for change in lost:
            _restore(change.owner, change.name, change.before)
        if lost:
            names = ", ".join(f"{type(change.owner).__name__}.{change.name}" for change in lost)
            raise HloscopeError(
                f"the function changes {names} at each call, which a compiled function cannot do. "
                "Return the value instead, or keep it in a tf.Variable"
            )
        if not changes:
            return


def _changes(subject: TensorFlowSubject, roots: list[Any]) -> list[_Change]:
    owners: list[tuple[Any, dict[str, _Saved]]] = []
    with noting_reads(roots, lambda owner: owners.append((owner, _attributes(owner)))) as read:
        subject.trace()
    return [
        _Change(owner, name, before.get(name), (id(owner), name) in read, _has_new_tensor(before.get(name), now))
        for owner, before in owners
        for name, now in _attributes(owner).items()
        if name not in before or not is_same(before[name].contents, now.contents)
    ]


def _attributes(owner: Any) -> dict[str, _Saved]:
    """A layer's own bookkeeping, such as its list of losses, is made to be traced."""
    modules = [kind.__module__.partition(".")[0] for kind in type(owner).__mro__]
    if modules[0] in _LIBRARIES:
        return {}
    is_layer = any(module in _LIBRARIES for module in modules)
    return {
        name: _Saved(value, _items(value), contents(value))
        for name, value in getattr(owner, "__dict__", {}).items()
        if not (is_layer and name.startswith("_"))
    }


def _items(value: Any) -> Any:
    return list(value) if isinstance(value, list) else dict(value) if isinstance(value, dict) else None


def _has_new_tensor(before: _Saved | None, now: _Saved) -> bool:
    old = set(map(id, before.contents if before else ()))
    return any(tf.is_symbolic_tensor(each) and id(each) not in old for each in now.contents)


def _restore(owner: Any, name: str, saved: _Saved | None) -> None:
    if saved is None:
        del vars(owner)[name]
        return
    vars(owner)[name] = saved.value
    if saved.items is not None:
        saved.value.clear()
        (saved.value.update if isinstance(saved.items, dict) else saved.value.extend)(saved.items)
