"""Shape text, such as `(f32[<=16,128]{1,0:T(8,128)}, /*index=1*/s32[])`."""

from __future__ import annotations

import math
import re
from functools import lru_cache

from hloscope.model.errors import FormatError
from hloscope.model.shapes import Shape

MAX_TUPLE_DEPTH = 100
"""Shapes are walked by recursion, which must stay within Python's stack."""
_MAX_RANK = 256
"""No real array has this many dimensions, and the product of many more would be slow to work out."""

# f32[8,<=128]{1,0:T(8,128)(2,1)P(s32[4]{0})}
_TOKEN = re.compile(
    r"([a-z]\w{0,30})\[([\d,<=? ]*)\](\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\})?|(b?\()|(\))|, ?|/\*[^*]*\*/| ", re.ASCII
)
_DIMENSION = re.compile(r" ?(?:(<=)?(\d{1,19})|\?)")
_BITS = re.compile(r"[a-z]+(\d{1,3})")
_PACKED_BITS = re.compile(r"E\((\d{1,3})\)")


@lru_cache(maxsize=1 << 14)
def parse_shape(text: str) -> Shape:
    levels: list[list[Shape]] = [[]]
    position = 0
    while position < len(text):
        if (token := _TOKEN.match(text, position)) is None:
            raise _malformed(text)
        position = token.end()
        element_type, dimensions, layout, opening, closing = token.groups("")
        if element_type:
            levels[-1].append(_array(element_type, dimensions, layout))
        elif opening:
            levels.append([])
            if len(levels) > MAX_TUPLE_DEPTH:
                raise FormatError(f"a shape nests tuples more than {MAX_TUPLE_DEPTH} deep")
        elif closing:
            if len(levels) == 1:
                raise _malformed(text)
            elements = levels.pop()
            printed = "(" + ", ".join(element.text for element in elements) + ")"
            size_bytes = sum(element.logical_bytes for element in elements)
            levels[-1].append(Shape("tuple", (), size_bytes, printed, (), tuple(elements)))
    if len(levels) != 1 or len(levels[0]) != 1:
        raise _malformed(text)
    return levels[0][0]


@lru_cache(maxsize=1 << 14)
def _array(element_type: str, dimensions: str, layout: str) -> Shape:
    sizes, dynamic = [], []
    for position, dimension in enumerate(dimensions.split(",") if dimensions else ()):
        found = _DIMENSION.fullmatch(dimension)
        if found is None or position >= _MAX_RANK:
            raise _malformed(f"{element_type}[{dimensions}]")
        sizes.append(int(found[2] or 0))
        if found[1] or not found[2]:
            dynamic.append(position)
    size_bytes = (math.prod(sizes) * _element_bits(element_type, layout) + 7) // 8
    return Shape(element_type, tuple(sizes), size_bytes, f"{element_type}[{dimensions}]", tuple(dynamic), (), layout)


def _element_bits(element_type: str, layout: str) -> int:
    # Types narrower than a byte take a whole one unless the layout packs them.
    if element_type == "pred":
        return 8
    named = _BITS.match(element_type)
    if named is None:
        return 0  # token, opaque
    packed = _PACKED_BITS.search(layout)
    return min(int(packed[1]), max(int(named[1]), 8)) if packed else max(int(named[1]), 8)


def _malformed(text: str) -> FormatError:
    return FormatError(f"expected a shape such as f32[8,128], found {text[:60]!r}")
