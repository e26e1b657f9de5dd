"""Follows which index of the scores each axis of a value stands for, through transposes, reshapes and broadcasts.

An axis is a row of pieces of indices, the slowest first. Scores of [batch, heads, rows, keys] that are reshaped to
[batch * heads, rows, keys] have the pieces of two indices in their first axis. An axis of one entry has none.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from jax import lax

from hloscope.fixes.jax.ir.program import Op


class NotFusable(Exception):
    """The message ends a sentence that starts with "since"."""


class Piece(NamedTuple):
    """The part `number // stride % size` of an index's number."""

    of: int
    stride: int
    size: int


Dimension = tuple[Piece, ...]
Layout = tuple[Dimension, ...]

RESHAPES = ("reshape", "squeeze", "expand_dims")
_MIXED = "a reshape mixes its axes"


def whole(index: int, size: int) -> Dimension:
    return (Piece(index, 1, size),) if size > 1 else ()


def size_of(dimension: Dimension) -> int:
    return math.prod(piece.size for piece in dimension)


def joined(dimensions: Iterable[Dimension]) -> Dimension:
    """Neighbours that are consecutive parts of one index become one piece, so that equal axes compare equal."""
    pieces: list[Piece] = []
    for piece in (piece for dimension in dimensions for piece in dimension):
        if pieces and pieces[-1].of == piece.of and pieces[-1].stride == piece.stride * piece.size:
            piece = piece._replace(size=piece.size * pieces.pop().size)
        pieces.append(piece)
    return tuple(pieces)


def indices_in(layout: Iterable[Dimension]) -> set[int]:
    return {piece.of for dimension in layout for piece in dimension}


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout:
    left, dimensions = list(joined(layout)), []
    for size in shape:
        pieces = []
        while size > 1:
            if not left or (size % left[0].size and left[0].size % size):
                raise NotFusable(_MIXED)
            piece = left.pop(0)
            if piece.size > size:
                left.insert(0, piece._replace(size=piece.size // size))
                piece = Piece(piece.of, piece.stride * left[0].size, size)
            pieces.append(piece)
            size //= piece.size
        dimensions.append(tuple(pieces))
    return tuple(dimensions)


def moves_entries(op: Op) -> bool:
    return op.name in (*RESHAPES, "transpose", "broadcast_in_dim")


def _order(op: Any) -> Sequence[int]:
    """A reshape may transpose first."""
    return (
        op.params.get("permutation")
        or (op.name == "reshape" and op.params["dimensions"])
        or range(len(op.inputs[0].shape))
    )


def after(op: Any, layout: Layout) -> Layout:
    """Gives the layout of the result of an op that moves entries. The axes that a broadcast adds have no pieces."""
    if op.name == "broadcast_in_dim":
        given = dict(zip(op.params["broadcast_dimensions"], layout, strict=True))
        return tuple(given.get(at, ()) for at in range(len(op.outputs[0].shape)))
    return reshaped(tuple(layout[at] for at in _order(op)), op.outputs[0].shape)


def before(op: Any, layout: Layout) -> Layout:
    """Gives the layout of the operand of an op that moves entries."""
    shape = op.inputs[0].shape
    if op.name == "broadcast_in_dim":
        return tuple(
            layout[at] if size > 1 else () for at, size in zip(op.params["broadcast_dimensions"], shape, strict=True)
        )
    order = list(_order(op))
    moved = reshaped(layout, [shape[at] for at in order])
    return tuple(moved[order.index(at)] for at in range(len(shape)))


def rearranged(array: Any, layout: Layout, wanted: Layout) -> Any:
    """Brings an array into another layout, and repeats it along the pieces that it lacks."""
    cuts: dict[int, set[int]] = {}
    for piece in (piece for dimension in (*layout, *wanted) for piece in dimension):
        cuts.setdefault(piece.of, set()).update((piece.stride, piece.stride * piece.size))

    def finest(dimensions: Layout) -> list[Piece]:
        found = []
        for piece in (piece for dimension in dimensions for piece in dimension):
            own = sorted(
                (cut for cut in cuts[piece.of] if piece.stride <= cut <= piece.stride * piece.size), reverse=True
            )
            if any(high % low for high, low in pairwise(own)):
                raise NotFusable(_MIXED)
            found += [Piece(piece.of, low, high // low) for high, low in pairwise(own)]
        return found

    old, new = finest(layout), finest(wanted)
    kept = [piece for piece in new if piece in old]
    array = lax.transpose(lax.reshape(array, [piece.size for piece in old]), [old.index(piece) for piece in kept])
    if kept != new:
        array = lax.broadcast_in_dim(array, [piece.size for piece in new], [new.index(piece) for piece in kept])
    return lax.reshape(array, tuple(map(size_of, wanted)))
