"""Spells products so that XLA's CPU code runs them in a chunk loop as well as it runs the originals outside one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy
from jax import lax

from hloscope.fixes.jax.ir.equations import bind
from hloscope.runtime.jax.target import is_tracing_for_cpu

IS_FOR_TENSORFLOWS_GPU = ContextVar("hloscope_is_for_tensorflows_gpu", default=False)
"""JAX lowers a TensorFlow function for the CPU, wherever it is to run."""
_WIDENED = (("bfloat16", "bfloat16", "float32"), ("float16", "float16", "float16"))
"""Products with these types of operands and result are computed in float32.

The first kind fails as it runs, once XLA has folded a transpose into it. XLA sums the second in float32 only if it is
large, which a part may not be.
"""


def respelled(equation: Any, *operands: Any) -> Sequence[Any]:
    """Binds any equation. What is traced on a CPU may yet be lowered for another platform, so that decides."""
    spelling = _spelling_of(equation, operands)
    if spelling is None or IS_FOR_TENSORFLOWS_GPU.get() or not is_tracing_for_cpu():
        return bind(equation, *operands)
    results: Sequence[Any] = lax.platform_dependent(
        *operands, cpu=functools.partial(spelling, equation), default=functools.partial(bind, equation)
    )
    return results


def _spelling_of(equation: Any, operands: Sequence[Any]) -> Callable[..., Sequence[Any]] | None:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        left, right = (jax.typeof(each).dtype.name for each in operands)
        made = numpy.dtype(_result_type(equation, operands)).name
        return _dot if (left, right, made) in _WIDENED else None
    # An `out_sharding` names the result's axes by their positions.
    return _convolution if name == "conv_general_dilated" and params.get("out_sharding") is None else None


def _dot(equation: Any, *operands: Any) -> Sequence[Any]:
    wide = equation.replace(params={**equation.params, "preferred_element_type": numpy.dtype("float32")})
    (result,) = bind(wide, *(lax.convert_element_type(each, "float32") for each in operands))
    return [lax.convert_element_type(result, _result_type(equation, operands))]


def _result_type(equation: Any, operands: Sequence[Any]) -> Any:
    stated = equation.params["preferred_element_type"]
    return jax.typeof(operands[0]).dtype if stated is None else stated


def _convolution(equation: Any, inputs: Any, kernel: Any) -> Sequence[Any]:
    """The quick code needs the features last. XLA reorders a convolution for it only outside loops.

    A gradient's convolution has another order, and would take tens of times longer inside one.
    """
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
