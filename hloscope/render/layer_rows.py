"""The layer tree as indented rows, in which each layer's parts add up to it."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.model.roles import Layer
from hloscope.model.units import counted

_ALIKE = 0.5
"""A layer this near in size to the largest is shown too, so that a stack of equal blocks is not cut short."""
_MOST_ALIKE = 4
"""With like layers, the rows may be this multiple of those that were asked for."""
_LEAST_SHARE = 0.005
"""A layer with less than this share of its parent would read as 0%."""


def layer_rows(layer: Layer, depth: int, top: int, level: int = 0) -> Iterator[tuple[int, str, int]]:
    """Yields the level, name and bytes of each row.

    A layer that only wraps one other does not count towards `depth`.
    """
    if depth == 0 or not (layer.children or level == 0):
        return
    notable = [child for child in layer.children if child.bytes >= _LEAST_SHARE * layer.bytes]
    alike = [child for child in notable[top : _MOST_ALIKE * top] if child.bytes >= _ALIKE * notable[0].bytes]
    shown = notable[:top] + alike
    own = [(level, "(in no layer)" if level == 0 else "(its own)", layer.own_bytes)] if layer.own_bytes else []
    for child in shown:
        if own and layer.own_bytes > child.bytes:
            yield own.pop()
        yield level, child.name, child.bytes
        yield from layer_rows(child, depth if len(shown) == 1 else depth - 1, top, level + 1)
    yield from own
    if hidden := layer.children[len(shown) :]:
        yield level, f"({counted(len(hidden), 'smaller layer')})", sum(child.bytes for child in hidden)
