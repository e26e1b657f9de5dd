"""The StableHLO ops that a rewrite can look into, each as the JAX primitive that lowers to it again.

A rule takes the op, a function that turns a region into a Python function, and the operands. It raises
`NotImplementedError` for a form that JAX lacks, and the op is then kept verbatim.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy
from jax import lax
from jax.extend.core import primitives
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hloscope.fixes.jax.imported.types import aval_of, integers, pairs, word

Opener = Callable[[Any], Callable[..., list[Any]]]

_SAME_NAME = """
    abs add atan2 cbrt ceil clamp erf floor is_finite log logistic rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sqrt tan tanh
"""
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _SAME_NAME.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "copy": lambda operand: operand,  # XLA adds the copies that it needs
    "cosine": lax.cos,
    "divide": lax.div,
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "log_plus_one": lax.log1p,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": lax.mul,
    "negate": lax.neg,
    "power": lax.pow,
    "remainder": lax.rem,
    "round_nearest_afz": lambda operand: lax.round(operand, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_nearest_even": lambda operand: lax.round(operand, lax.RoundingMethod.TO_NEAREST_EVEN),
    "sine": lax.sin,
    "subtract": lax.sub,
}
_SCATTERS = {"add": lax.scatter_add, "maximum": lax.scatter_max, "minimum": lax.scatter_min, "second": lax.scatter}
_MONOIDS = ("add", "multiply", "maximum", "minimum", "and", "or")


def _only_op(region: Any) -> str | None:
    """Names the one op that a region applies to its two arguments, or "second" if it returns the second."""
    block = region.blocks[0]
    *ops, last = block.operations
    if len(block.arguments) != 2:
        return None
    if not ops:
        return "second" if last.operands[0] == block.arguments[1] else None
    if len(ops) > 1 or list(ops[0].operands) != list(block.arguments) or last.operands[0] != ops[0].results[0]:
        return None
    name = ops[0].name.rpartition(".")[2]
    return word(ops[0].attributes["comparison_direction"]) if name == "compare" else str(name)


def _constant(op: Any, opened: Opener) -> Any:
    """A scalar stays a NumPy value, so that a reduction can be told by the value that it starts from."""
    aval, value = aval_of(op.results[0]), op.attributes["value"]
    if not value.is_splat:
        return numpy.array(value).astype(aval.dtype, casting="no")
    one = value.get_splat_value()
    if not isinstance(one, (ir.FloatAttr, ir.IntegerAttr, ir.BoolAttr)):
        raise NotImplementedError
    scalar = numpy.array(one.value).astype(aval.dtype)
    return lax.broadcast(scalar, aval.shape) if aval.shape else scalar


def _convert(op: Any, opened: Opener, operand: Any) -> Any:
    """The value that a reduction starts from is often converted first. Every type holds 0 and 1 exactly."""
    dtype = aval_of(op.results[0]).dtype
    if isinstance(operand, numpy.ndarray) and not operand.shape and operand.dtype.kind != "c":
        value = operand.item()
        if value in (0, 1) or (abs(value) == numpy.inf and jnp.issubdtype(dtype, jnp.floating)):
            return operand.astype(dtype)
    return lax.convert_element_type(operand, dtype)


def _compare(op: Any, opened: Opener, left: Any, right: Any) -> Any:
    if "compare_type" in op.attributes and word(op.attributes["compare_type"]) == "TOTALORDER":
        raise NotImplementedError
    return getattr(lax, word(op.attributes["comparison_direction"]).lower())(left, right)


def _product_options(op: Any) -> dict[str, Any]:
    if "algorithm" in op.attributes:
        raise NotImplementedError
    named = op.attributes["precision_config"] if "precision_config" in op.attributes else ()  # noqa: SIM401
    precision = tuple(lax.Precision[word(each)] for each in named) or lax.Precision.DEFAULT
    return {"precision": precision, "preferred_element_type": aval_of(op.results[0]).dtype}


def _dot(op: Any, opened: Opener, left: Any, right: Any) -> Any:
    return lax.dot_general(left, right, (((left.ndim - 1,), (0,)), ((), ())), **_product_options(op))


def _dot_general(op: Any, opened: Opener, left: Any, right: Any) -> Any:
    given = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    contracted = given.lhs_contracting_dimensions, given.rhs_contracting_dimensions
    batched = given.lhs_batching_dimensions, given.rhs_batching_dimensions
    return lax.dot_general(left, right, (contracted, batched), **_product_options(op))


def _convolution(op: Any, opened: Opener, left: Any, right: Any) -> Any:
    if any(integers(op, "window_reversal")):
        raise NotImplementedError
    given, ones = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]), (1,) * (left.ndim - 2)
    numbers = lax.ConvDimensionNumbers(
        (given.input_batch_dimension, given.input_feature_dimension, *given.input_spatial_dimensions),
        (given.kernel_output_feature_dimension, given.kernel_input_feature_dimension, *given.kernel_spatial_dimensions),
        (given.output_batch_dimension, given.output_feature_dimension, *given.output_spatial_dimensions),
    )
    window = integers(op, "window_strides", ones), pairs(op, "padding", len(ones))
    dilations = integers(op, "lhs_dilation", ones), integers(op, "rhs_dilation", ones)
    groups = (op.attributes[name].value for name in ("feature_group_count", "batch_group_count"))
    return lax.conv_general_dilated(left, right, *window, *dilations, numbers, *groups, **_product_options(op))


def _reduce(op: Any, opened: Opener, *operands: Any) -> Any:
    count, axes = len(operands) // 2, integers(op, "dimensions")
    if (name := _only_op(op.regions[0])) in _MONOIDS:
        return lax.reduce(*operands, _ELEMENTWISE[name], axes)
    body = opened(op.regions[0])
    return lax.reduce(list(operands[:count]), list(operands[count:]), lambda one, other: body(*one, *other), axes)


def _window(op: Any, rank: int) -> tuple[Any, ...]:
    return integers(op, "window_dimensions"), integers(op, "window_strides", (1,) * rank), pairs(op, "padding", rank)


def _reduce_window(op: Any, opened: Opener, *operands: Any) -> Any:
    if (name := _only_op(op.regions[0])) not in _MONOIDS:
        raise NotImplementedError
    rank = operands[0].ndim
    dilations = (integers(op, each, (1,) * rank) for each in ("base_dilations", "window_dilations"))
    return lax.reduce_window(*operands, _ELEMENTWISE[name], *_window(op, rank), *dilations)


def _select_and_scatter(op: Any, opened: Opener, operand: Any, source: Any, start: Any) -> Any:
    if list(map(_only_op, op.regions)) != ["GE", "add"] or not isinstance(start, numpy.ndarray) or start != 0:
        raise NotImplementedError
    sizes, strides, padding = _window(op, operand.ndim)
    return primitives.select_and_scatter_add_p.bind(
        source, operand, select_prim=primitives.ge_p, window_dimensions=sizes, window_strides=strides, padding=padding
    )


def _with_index_vector_last(indices: Any, position: int) -> Any:
    if position < indices.ndim - 1:
        raise NotImplementedError
    return lax.expand_dims(indices, (position,)) if position == indices.ndim else indices


def _gather(op: Any, opened: Opener, operand: Any, indices: Any) -> Any:
    given = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    lists = (
        given.offset_dims,
        given.collapsed_slice_dims,
        given.start_index_map,
        given.operand_batching_dims,
        given.start_indices_batching_dims,
    )
    numbers = lax.GatherDimensionNumbers(*map(tuple, lists))
    indices = _with_index_vector_last(indices, given.index_vector_dim)
    return lax.gather(operand, indices, numbers, integers(op, "slice_sizes"), mode="clip")  # as XLA's gather does


def _scatter(op: Any, opened: Opener, *operands: Any) -> Any:
    if (name := _only_op(op.regions[0])) not in _SCATTERS:
        raise NotImplementedError
    (operand, indices, updates), given = (
        operands,
        stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"]),
    )
    lists = (
        given.update_window_dims,
        given.inserted_window_dims,
        given.scattered_dims_to_operand_dims,
        given.input_batching_dims,
        given.scatter_indices_batching_dims,
    )
    indices = _with_index_vector_last(indices, given.index_vector_dim)
    return _SCATTERS[name](operand, indices, updates, lax.ScatterDimensionNumbers(*map(tuple, lists)), mode="drop")


def _pad(op: Any, opened: Opener, operand: Any, value: Any) -> Any:
    widths = [integers(op, name) for name in ("edge_padding_low", "edge_padding_high", "interior_padding")]
    return lax.pad(operand, value, list(zip(*widths, strict=True))) if any(map(any, widths)) else operand


def _while(op: Any, opened: Opener, *state: Any) -> Any:
    test, body = map(opened, op.regions)
    return lax.while_loop(lambda state: test(*state)[0], lambda state: body(*state), list(state))


def _case(op: Any, opened: Opener, index: Any) -> Any:
    """An index outside the range takes the last branch, where JAX would take the first for a negative one."""
    last = numpy.int32(len(op.regions) - 1)
    return lax.switch(lax.select(index < 0, last, index), list(map(opened, op.regions)))


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, opened, *operands: function(*operands)


def _shape(op: Any) -> tuple[int, ...]:
    return tuple(aval_of(op.results[0]).shape)


RULES: dict[str, Callable[..., Any]] = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "bitcast_convert": lambda op, _, x: lax.bitcast_convert_type(x, aval_of(op.results[0]).dtype),
    "broadcast_in_dim": lambda op, _, x: lax.broadcast_in_dim(x, _shape(op), integers(op, "broadcast_dimensions")),
    "case": _case,
    "compare": _compare,
    "concatenate": lambda op, _, *parts: lax.concatenate(parts, op.attributes["dimension"].value),
    "constant": _constant,
    "convert": _convert,
    "convolution": _convolution,
    "dot": _dot,
    "dot_general": _dot_general,
    "dynamic_slice": lambda op, _, x, *at: lax.dynamic_slice(x, at, _shape(op), allow_negative_indices=False),
    "dynamic_update_slice": lambda op, _, x, y, *at: lax.dynamic_update_slice(x, y, at, allow_negative_indices=False),
    "fft": lambda op, _, x: lax.fft(x, word(op.attributes["fft_type"]), integers(op, "fft_length")),
    "gather": _gather,
    "get_dimension_size": lambda op, _, x: numpy.array(x.shape[op.attributes["dimension"].value], "int32"),
    "if": lambda op, opened, predicate: lax.cond(predicate, *map(opened, op.regions)),
    "iota": lambda op, _: lax.broadcasted_iota(
        aval_of(op.results[0]).dtype, _shape(op), op.attributes["iota_dimension"].value
    ),
    "optimization_barrier": lambda op, _, *values: lax.optimization_barrier(values),
    "pad": _pad,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "reshape": lambda op, _, x: x if x.shape == _shape(op) else lax.reshape(x, _shape(op)),
    "reverse": lambda op, _, x: lax.rev(x, integers(op, "dimensions")),
    "scatter": _scatter,
    "select_and_scatter": _select_and_scatter,
    "slice": lambda op, _, x: lax.slice(x, *(integers(op, n) for n in ("start_indices", "limit_indices", "strides"))),
    "transpose": lambda op, _, x: lax.transpose(x, integers(op, "permutation")),
    "while": _while,
}
