"""The ops that may lie between attention's products, in NumPy. Each works on a few rows with the keys as columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

_UNCHANGED = ("barrier", "copy", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient")
_SAME_NAME = ("abs", "add", "exp", "exp2", "log", "sign", "square", "tanh")
_RENAMED = {
    "add_any": "add",
    "and": "logical_and",
    "div": "divide",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "is_finite": "isfinite",
    "le": "less_equal",
    "lt": "less",
    "max": "maximum",
    "min": "minimum",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "not": "logical_not",
    "or": "logical_or",
    "sub": "subtract",
}


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *operands: function(*operands)


def _converted(op: Any, operand: Any) -> Any:
    """Floats of every width count as exact, since only the formula is of interest."""
    kind = op.outputs[0].aval.dtype.kind
    return operand != 0 if kind == "b" else numpy.trunc(operand) if kind in "iu" else operand


ENTRY_BY_ENTRY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_UNCHANGED, _plain(numpy.asarray)),
    **{name: _plain(getattr(numpy, name)) for name in _SAME_NAME},
    **{name: _plain(getattr(numpy, own)) for name, own in _RENAMED.items()},
    "clamp": lambda op, low, operand, high: numpy.clip(operand, low, high),
    "convert_element_type": _converted,
    "integer_pow": lambda op, operand: operand ** op.params["y"],
    "one_minus_square": lambda op, operand: 1 - operand**2,
    "select_n": lambda op, which, *cases: numpy.choose(numpy.asarray(which, int), cases),
}
"""Each takes the op and its operands."""
REDUCTIONS: dict[str, Callable[..., Any]] = {"reduce_max": numpy.max, "reduce_sum": numpy.sum}
