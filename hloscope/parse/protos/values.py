"""Prints a proto's names, strings, shapes and constants as XLA does. Nothing in them can break out of its line."""

from __future__ import annotations

import math
import re
import struct
from array import array
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from hloscope.model.errors import FormatError
from hloscope.parse.protos.schema import decode
from hloscope.parse.shapes import parse_shape

_TUPLE, _BUFFER = 13, 34
_TYPES = {
    1: "pred", 2: "s8", 3: "s16", 4: "s32", 5: "s64", 6: "u8", 7: "u16", 8: "u32", 9: "u64", 10: "f16", 11: "f32",
    12: "f64", 14: "opaque", 15: "c64", 16: "bf16", 17: "token", 18: "c128", 19: "f8e5m2", 20: "f8e4m3fn", 21: "s4",
    22: "u4", 23: "f8e4m3b11fnuz", 24: "f8e5m2fnuz", 25: "f8e4m3fnuz", 26: "s2", 27: "u2", 28: "f8e4m3", 29: "f8e3m4",
    30: "s1", 31: "u1", 32: "f4e2m1fn", 33: "f8e8m0fnu", 35: "f6e3m2fn", 36: "f6e2m3fn",
}  # fmt: skip
_PACKED = {"s8": "<b", "u8": "<B", "s16": "<h", "u16": "<H", "f16": "<e"}
_MOST_PRINTED_ELEMENTS = 10
"""XLA prints a constant with more elements than this as {...}."""
_NAME = re.compile(r'[^\s\x00-\x1f,(){}\[\]"%#/]{1,4096}')
_ESCAPED = re.compile(rb"""[^ -~]|["'\\]""")


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise FormatError(f"it has {name[:60]!r} where a name is due, so it is damaged or another kind of proto")
    return name


@lru_cache(maxsize=1 << 12)
def quoted(text: bytes) -> str:
    return '"' + _ESCAPED.sub(_escape, text).decode() + '"'


def _escape(found: re.Match[bytes]) -> bytes:
    return b"\\" + found[0] if found[0] in b"\"'\\" else b"\\%03o" % found[0][0]


def listed(items: Iterable[object]) -> str:
    return "{" + ",".join(map(str, items)) + "}"


@lru_cache(maxsize=1 << 14)
def shape_text(data: bytes) -> str:
    return _shape(decode("Shape", data))


def _shape(shape: Any) -> str:
    if shape.type in (_TUPLE, _BUFFER):
        return f"{'b' if shape.type == _BUFFER else ''}({', '.join(map(_shape, shape.elements))})"
    if shape.type not in _TYPES:
        raise FormatError(f"a shape has element type {shape.type}, so it is damaged or from a newer XLA")
    dynamic = {at for at, is_dynamic in enumerate(shape.is_dynamic) if is_dynamic}
    sizes = [
        str(size) if at not in dynamic else "?" if size < 0 else f"<={size}" for at, size in enumerate(shape.dimensions)
    ]
    return f"{_TYPES[shape.type]}[{','.join(sizes)}]{_layout(shape.layout)}"


def _layout(layout: Any) -> str:
    tiles = "".join(f"({','.join('*' if size < 0 else str(size) for size in tile.values)})" for tile in layout.tiles)
    details = f"T{tiles}" if tiles else ""
    details += "".join(f"{mark}({value})" for mark, value in (("E", layout.bits), ("S", layout.space)) if value)
    inside = ",".join(map(str, layout.minor_to_major)) + (f":{details}" if details else "")
    return f"{{{inside}}}" if inside else ""


def constant_text(instruction: Any) -> str:
    shape = parse_shape(shape_text(instruction.shape))
    count = math.prod(shape.dimensions)
    if shape.is_tuple or not 0 < count <= _MOST_PRINTED_ELEMENTS:
        return "{...}"
    numbers = _numbers(decode("Literal", instruction.literal), shape.element_type)
    items = [
        _float(number, shape.element_type) if isinstance(number, float) else str(number).lower() for number in numbers
    ]
    if len(items) != count or sum(size > 1 for size in shape.dimensions) > 1:  # a matrix's order is its layout's
        return "{...}"
    for size in reversed(shape.dimensions):
        items = ["{" + ", ".join(items[at : at + size]) + "}" for at in range(0, len(items), size)]
    return items[0]


def _float(number: float, element_type: str) -> str:
    """XLA prints few digits where they give the same number again."""
    if element_type == "f64":
        return repr(number).removesuffix(".0")
    short = f"{number:g}"
    return short if array("f", [float(short)])[0] == number else f"{number:.9g}"


def _numbers(literal: Any, element_type: str) -> list[float]:
    stored = getattr(literal, element_type, ())
    try:
        if element_type == "bf16":  # the upper half of an f32
            return [struct.unpack("<f", b"\0\0" + half)[0] for (half,) in struct.iter_unpack("2s", bytes(stored))]
        if element_type in _PACKED:
            return [number for (number,) in struct.iter_unpack(_PACKED[element_type], bytes(stored))]
    except struct.error:
        raise FormatError("a constant ends in the middle of a number, so it is damaged") from None
    return list(stored)
