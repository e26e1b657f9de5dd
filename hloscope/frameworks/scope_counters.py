"""Tells the counters that TensorFlow adds to a layer's scope from those that are part of the layer's name.

TensorFlow appends a counter to a scope that was opened before, so a shared layer's second call is `block_1`. Keras up
to 3.15 opens each scope twice for every call: there the layer `dense` runs in `dense_1`, and `dense_1` in `dense_1_2`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from hloscope.model.roles import LayerPath

_COUNTED = re.compile(r"(.+)_([1-9]\d{0,8})")


def without_counter(scope: str) -> str:
    found = _COUNTED.fullmatch(scope)
    return found[1] if found else scope


def prefixes(paths: Collection[LayerPath]) -> set[LayerPath]:
    return {path[:end] for path in paths for end in range(1, len(path) + 1)}


def variables_show_counters(weights: Sequence[tuple[LayerPath, LayerPath]]) -> bool | None:
    """Tells whether every scope has an added counter, from the scope that reads each weight and the weight's own name.

    A variable's name, such as net/block_0/dense/kernel, has no counter. The answer is None if the names do not decide.
    """
    as_they_are = sum(name in scopes for scopes, names in weights for name in names)
    stripped = sum(name in map(without_counter, scopes) for scopes, names in weights for name in names)
    return None if stripped == as_they_are else stripped > as_they_are


def scopes_show_counters(paths: Collection[LayerPath]) -> bool:
    """Tells whether the scopes look as if each had been opened twice.

    Then all have a counter, and the first of each kind of layer has the counter 1. Two calls of a layer are two apart,
    so `dense_1` beside `dense_2` are real names.
    """
    counted = set()
    for path in prefixes(paths):
        found = _COUNTED.fullmatch(path[-1])
        if found is None:
            return False
        counted.add((path[:-1], found[1], int(found[2])))
    kinds = {(parent, name.rstrip("_0123456789"), counter) for parent, name, counter in counted}
    has_first = all((parent, kind, 1) in kinds for parent, kind, _ in kinds)
    return bool(counted) and has_first and not any((p, name, counter + 1) in counted for p, name, counter in counted)
