"""Spells products so that XLA's CPU code runs them in a chunk loop as well as it runs the originals outside one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy
from jax import lax

from hloscope.fixes.jax.ir.equations import bind


def _dot(equation: Any, *operands: Any) -> Sequence[Any]:
    """Once XLA has folded a transpose into a float32 product of bfloat16 arrays, that product fails as it runs."""
    if equation.params["preferred_element_type"] != numpy.dtype("float32"):
        return bind(equation, *operands)
    widened = (lax.convert_element_type(x, "float32") if jax.typeof(x).dtype == "bfloat16" else x for x in operands)
    return bind(equation, *widened)


def _convolution(equation: Any, inputs: Any, kernel: Any) -> Sequence[Any]:
    """The quick code needs the features last. XLA reorders a convolution for it only outside loops.

    A gradient's convolution has another order, and would take tens of times longer inside one.
    """
    if equation.params.get("out_sharding") is not None:  # which names the result's axes by their positions
        return bind(equation, inputs, kernel)
    given, rank = equation.params["dimension_numbers"], jax.typeof(inputs).ndim
    features_last = (0, rank - 1, *range(1, rank - 1))
    numbers = lax.ConvDimensionNumbers(features_last, (rank - 1, rank - 2, *range(rank - 2)), features_last)
    (result,) = bind(
        equation.replace(params={**equation.params, "dimension_numbers": numbers}),
        _reordered(inputs, given.lhs_spec, numbers.lhs_spec),
        _reordered(kernel, given.rhs_spec, numbers.rhs_spec),
    )
    return [_reordered(result, numbers.out_spec, given.out_spec)]


def _reordered(array: Any, old: Sequence[int], new: Sequence[int]) -> Any:
    """Moves the axis at each position of `old` to the matching position of `new`."""
    return lax.transpose(array, [old[at] for at in numpy.argsort(new)])


PRODUCTS: dict[str, Callable[..., Sequence[Any]]] = {"dot_general": _dot, "conv_general_dilated": _convolution}
