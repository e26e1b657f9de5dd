"""Reads MLIR's types, attributes and locations as plain Python values."""

from __future__ import annotations

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.extend.mlir import ir

from hloscope.model.errors import HloscopeError
from hloscope.model.hlo import Source

_ELEMENT_TYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# loc(fused["dense/MatMul", "train.py":30:0])
_NAME = re.compile(r'"((?:[^"\\]|\\.)*)"(?!:\d)')
_LINE = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|.)")


class NotImportable(HloscopeError):
    """The message ends a sentence that starts with "since"."""


def aval_of(value: Any) -> Any:
    kind = value.type
    if not isinstance(kind, ir.RankedTensorType) or str(kind.element_type) not in _ELEMENT_TYPES:
        raise NotImportable(f"it has a value of the type {kind}")
    if not kind.has_static_shape:
        raise NotImportable(f"the size of one of its values, {kind}, depends on the data")
    return jax.core.ShapedArray(tuple(kind.shape), jnp.dtype(_ELEMENT_TYPES[str(kind.element_type)]))


def integers(op: Any, name: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
    return tuple(map(int, op.attributes[name])) if name in op.attributes else default


def pairs(op: Any, name: str, count: int) -> tuple[tuple[int, int], ...]:
    """Reads a padding, which has a low and a high end for each of `count` axes."""
    given = numpy.array(op.attributes[name]) if name in op.attributes and count else numpy.zeros((count, 2))
    return tuple((int(low), int(high)) for low, high in given)


def word(attribute: Any) -> str:
    """Reads a member of an enumeration, such as #stablehlo<comparison_direction LT>."""
    return str(attribute).removesuffix(">").rpartition(" ")[2]


def origin_of(op: Any) -> tuple[str, Source | None]:
    """Gives the framework's name for the op, and its line."""
    text = str(op.location)
    name, line = _NAME.search(_LINE.sub("", text)), _LINE.search(text)
    return _unescaped(name[1]) if name else "", Source(_unescaped(line[1]), int(line[2])) if line else None


def _unescaped(text: str) -> str:
    """MLIR prints each byte outside ASCII as a backslash and two hexadecimal digits."""
    found = _ESCAPE.sub(lambda each: bytes.fromhex(each[1].decode()) if len(each[1]) == 2 else each[1], text.encode())
    return found.decode(errors="replace")
