"""One count of the arrays on the fullest device, by holder. It keeps no reference to any of them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..recording import shape_text
from .holders import find_holders
from .roots import roots

UNHELD = "unheld"
"""This is the kind of an array that no variable reaches."""


class Piece(NamedTuple):
    """The part of an array that lies on one device."""

    device: str
    buffer: object
    """Arrays that share their memory have the same value here."""
    size_bytes: int
    dtype: Any
    dimensions: tuple[int, ...]
    line: tuple[str, int] | None


class Call(NamedTuple):
    """A call of a compiled program. If it has run already, the count is taken as if it had not."""

    arguments: Any = ()
    results: Any = ()


def take_census(frameworks: Sequence[Any], call: Call, failure: Any, most_objects: int) -> dict[str, Any]:
    """Each of `frameworks` has the `types` of its arrays, and gives their `pieces`."""
    array_types = tuple(kind for framework in frameworks for kind in framework.types)
    found = find_holders(roots(failure), array_types, most_objects)
    holders = {id(array): holder for array, holder in found}
    by_device: dict[str, dict[object, Any]] = collections.defaultdict(dict)
    for framework in frameworks:
        held = [array for array, _ in found if issubclass(type(array), framework.types)]
        for array, piece, is_argument in framework.pieces(held, call):
            holder = holders.get(id(array)) or (UNHELD, "", "{}:{}".format(*piece.line) if piece.line else "")
            entry = by_device[piece.device].setdefault(piece.buffer, [holder, piece, False])
            entry[2] = entry[2] or is_argument
    device = max(
        sorted(by_device),
        key=lambda name: (not name.startswith("cpu"), sum(entry[1].size_bytes for entry in by_device[name].values())),
        default="",
    )
    return {"device": device, "holders": _by_holder(by_device[device].values())}


def _by_holder(entries: Any) -> list[dict[str, Any]]:
    rows: dict[Any, dict[str, Any]] = {}
    for holder, piece, is_argument in entries:
        if holder not in rows:
            rows[holder] = {"path": holder, "bytes": 0, "argument_bytes": 0, "lines": {}, "shapes": {}}
        row = rows[holder]
        row["bytes"] += piece.size_bytes
        row["argument_bytes"] += piece.size_bytes if is_argument else 0
        row["shapes"].setdefault(_shape(piece.dtype, piece.dimensions), [0, piece.size_bytes])[0] += 1
        if piece.line:
            row["lines"][piece.line] = row["lines"].get(piece.line, 0) + piece.size_bytes
    return [{**row, "lines": [[*line, size] for line, size in row["lines"].items()]} for row in rows.values()]


@functools.lru_cache(maxsize=4096)
def _shape(dtype: Any, dimensions: tuple[int, ...]) -> str:
    return shape_text(dtype.name, dimensions)
