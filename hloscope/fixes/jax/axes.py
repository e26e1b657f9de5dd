"""The axes along which an op can work on one part at a time. A primitive that has no rule here has none."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy
from jax import lax

from hloscope.fixes.jax.program import Op, Primitive, Value
from hloscope.fixes.jax.tracing import apply, with_params


class Axis(NamedTuple):
    """One index of an op, as in an einsum: its position in each input and output, or None where it has none."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    combine: str | None = None
    """How the parts' results are joined, if the outputs lack the index: "add", "max" or "min"."""
    inside: Mapping[Op, Axis] = {}
    """For a loop or a conditional: the same index in the ops that have it."""


_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj convert_element_type copy
    cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p
    logistic lt max min mul name ne neg nextafter not one_minus_square or pow real reduce_precision rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
"""
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}
_OTHER_REDUCTIONS = ("reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin")
# The parameter that names the axes along which the op works as a whole.
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
}
_ON_MATRICES = ("cholesky", "triangular_solve", "eigh", "lu", "qr", "svd")
_ON_WINDOWS = ("reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_scatter_add")
_SIZES = ("shape", "new_sizes", "limit_indices")
"""Parameters with an entry for each axis of the result."""
_ON_KEYS = ("random_bits", "random_fold_in", "random_split", "random_wrap", "random_unwrap")


def axes_of(op: Op) -> list[Axis]:
    rule = _RULES.get(op.name) if isinstance(op, Primitive) and not op.has_effects else None
    return [axis for axis in rule(op) if not _is_sharded(op, axis)] if rule and isinstance(op, Primitive) else []


def _is_sharded(op: Op, axis: Axis) -> bool:
    """With explicit sharding, JAX refuses to slice such an axis."""
    positions = zip((*op.inputs, *op.outputs), (*axis.inputs, *axis.outputs), strict=True)
    return any(at is not None and any(value.aval.sharding.spec.partitions[at : at + 1]) for value, at in positions)


def apply_to_part(op: Primitive, axis: Axis, arguments: list[Any], start: Any, size: int) -> Sequence[Any]:
    """`arguments` hold `size` entries of the axis, from `start` on."""
    at, resized = axis.outputs[0], _resized(op, axis, size)
    if op.name == "scatter-add" and axis.combine:  # the parts are summed, so only the first starts from the operand
        arguments = [lax.select(start == 0, arguments[0], lax.full_like(arguments[0], 0)), *arguments[1:]]
    if axis.combine == "add" and (wide := summing_type(narrow := op.outputs[0].aval.dtype)) != narrow:
        # A part that was rounded before the sum could underflow, overflow, or lose what the other parts cancel.
        if "preferred_element_type" in op.params:
            resized["preferred_element_type"] = wide
        else:
            arguments = [lax.convert_element_type(x, wide) if x.dtype == narrow else x for x in arguments]
        if op.name == "scatter-add":  # its rule for adding two entries has the narrow type
            resized["update_jaxpr"] = jax.make_jaxpr(lax.add)(*[numpy.zeros((), wide)] * 2).jaxpr
    if op.name == "iota" and at == op.params["dimension"]:  # counted in integers, since bfloat16 would round twice
        counted = apply(with_params(op, **resized, dtype=numpy.dtype("int32")), [])[0]
        return [lax.convert_element_type(counted + lax.convert_element_type(start, "int32"), op.params["dtype"])]
    return apply(with_params(op, **resized), arguments)


def summing_type(dtype: Any) -> Any:
    """Narrow floats are summed in float32 and rounded once, as in XLA's own products."""
    return numpy.dtype("float32") if jax.dtypes.issubdtype(dtype, numpy.floating) and dtype.itemsize < 4 else dtype


def _resized(op: Primitive, axis: Axis, size: int) -> dict[str, Any]:
    """The parameters that state the axis's length."""
    positions: dict[str, int | None] = {} if op.name in _ON_KEYS else dict.fromkeys(_SIZES, axis.outputs[0])
    if op.name == "dynamic_slice":
        positions["slice_sizes"] = axis.outputs[0]
    if op.name == "gather" and axis.inputs[1] is None:  # an axis of the window, not of the indices
        positions["slice_sizes"] = axis.inputs[0]
    stated = {name: at for name, at in positions.items() if name in op.params and at is not None}
    return {name: (*op.params[name][:at], size, *op.params[name][at + 1 :]) for name, at in stated.items()}


def _aligned(op: Primitive, positions: Iterable[int]) -> Iterator[Axis]:
    """For ops whose inputs and outputs have the same axes. A scalar, or a size of one, is broadcast."""
    shape = op.outputs[0].shape

    def position_in(value: Value, at: int) -> int | None:
        return at if value.shape[at : at + 1] == shape[at : at + 1] else None

    for at in positions:
        yield Axis(tuple(position_in(value, at) for value in op.inputs), (at,) * len(op.outputs))


def _rank(op: Primitive) -> range:
    return range(len(op.outputs[0].shape))


def _elementwise(op: Primitive) -> Iterator[Axis]:
    return _aligned(op, _rank(op))


def _along(op: Primitive) -> Iterator[Axis]:
    named = op.params.get(_ALONG[op.name], -1)
    whole = {at % len(_rank(op)) for at in (named if isinstance(named, tuple) else (named,))}
    return _aligned(op, (at for at in _rank(op) if at not in whole))


def _on_matrices(op: Primitive) -> Iterator[Axis]:
    return _aligned(op, range(len(op.inputs[0].shape) - 2))


def _on_keys(op: Primitive) -> Iterator[Axis]:
    """Along the keys' own axes only, and not for the generators of XLA, whose batches all draw from the first key."""
    keys = op.outputs[0] if op.name in ("random_wrap", "random_fold_in") else op.inputs[0]
    return _aligned(op, range(len(keys.shape)) if str(keys.aval.dtype) == "key<fry>" else ())


def _bitcast(op: Primitive) -> Iterator[Axis]:
    return _aligned(op, range(min(len(op.inputs[0].shape), len(op.outputs[0].shape))))


def _fft(op: Primitive) -> Iterator[Axis]:
    return _aligned(op, _rank(op)[: -len(op.params["fft_lengths"])])


def _on_windows(op: Primitive) -> Iterator[Axis]:
    factors = ("window_dimensions", "window_strides", "base_dilation")
    unpadded = (at for at, padding in enumerate(op.params["padding"]) if not any(padding))
    return _aligned(op, (at for at in unpadded if all(op.params[f][at] == 1 for f in factors if f in op.params)))


def _stack(op: Primitive) -> Iterator[Axis]:
    kept = (at for at in _rank(op) if at != op.params["axis"])
    return (Axis((position,) * len(op.inputs), (at,)) for position, at in enumerate(kept))


def _unstack(op: Primitive) -> Iterator[Axis]:
    kept = (at for at in range(len(op.inputs[0].shape)) if at != op.params["axis"])
    return (Axis((position,), (at,) * len(op.outputs)) for at, position in enumerate(kept))


def _update_slice(op: Primitive) -> Iterator[Axis]:
    """An update as long as the axis starts at 0 there, whatever its index says."""
    return _aligned(op, (at for at in _rank(op) if op.inputs[0].shape[at] == op.inputs[1].shape[at]))


def _slice(op: Primitive) -> Iterator[Axis]:
    return _aligned(op, (at for at in _rank(op) if op.inputs[0].shape[at] == op.outputs[0].shape[at]))


def _pad(op: Primitive) -> Iterator[Axis]:
    return _aligned(op, (at for at, padding in enumerate(op.params["padding_config"]) if not any(padding)))


def _reduction(op: Primitive) -> Iterator[Axis]:
    reduced = op.params["dimensions" if op.name == "squeeze" else "axes"]
    kept = [at for at in range(len(op.inputs[0].shape)) if at not in reduced]
    yield from (Axis((at,), (position,)) for position, at in enumerate(kept))
    if op.name in _REDUCTIONS:
        yield from (Axis((at,), (None,), _REDUCTIONS[op.name]) for at in reduced)


def _broadcast(op: Primitive) -> Iterator[Axis]:
    given = dict(zip(op.params["broadcast_dimensions"], enumerate(op.inputs[0].shape), strict=True))
    for at, size in enumerate(op.outputs[0].shape):
        position, own_size = given.get(at, (None, None))
        yield Axis((position if own_size == size else None,), (at,))


def _transpose(op: Primitive) -> Iterator[Axis]:
    return (Axis((position,), (at,)) for at, position in enumerate(op.params["permutation"]))


def _reshape(op: Primitive) -> Iterator[Axis]:
    """An axis survives if it has the same size, and as many elements before it."""
    old, new = op.inputs[0].shape, op.outputs[0].shape
    known = {(math.prod(old[:at]), size): at for at, size in enumerate(old)}
    for at, size in enumerate(new if op.params["dimensions"] is None else ()):
        if (position := known.get((math.prod(new[:at]), size))) is not None:
            yield Axis((position,), (at,))


def _dot(op: Primitive) -> Iterator[Axis]:
    contracted, batched = op.params["dimension_numbers"]
    free = [
        [at for at in range(len(op.inputs[side].shape)) if at not in (*contracted[side], *batched[side])]
        for side in (0, 1)
    ]
    kept = [*zip(*batched, strict=True), *((at, None) for at in free[0]), *((None, at) for at in free[1])]
    yield from (Axis(pair, (at,)) for at, pair in enumerate(kept))
    yield from (Axis(pair, (None,), "add") for pair in zip(*contracted, strict=True))


def _convolution(op: Primitive) -> Iterator[Axis]:
    """The batch is free. In a kernel's gradient it takes the place of the input features, which are summed."""
    left, right, result = op.params["dimension_numbers"]
    if op.params["batch_group_count"] == 1:
        yield Axis((left[0], None), (result[0],))
        if op.params["feature_group_count"] == 1:
            yield Axis((left[1], right[1]), (None,), "add")


def _gather(op: Primitive) -> Iterator[Axis]:
    numbers, operand = op.params["dimension_numbers"], op.inputs[0]
    batching = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    batch = [at for at in _rank(op) if at not in numbers.offset_dims]
    for position, at in enumerate(batch):
        yield Axis((batching.get(position), position), (at,))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [at for at in range(len(operand.shape)) if at not in dropped]
    for position, at in zip(windows, numbers.offset_dims, strict=True):
        if position not in numbers.start_index_map and operand.shape[position] == op.outputs[0].shape[at]:
            yield Axis((position, None), (at,))


def _scatter(op: Primitive) -> Iterator[Axis]:
    numbers, (operand, _, updates) = op.params["dimension_numbers"], op.inputs
    batch = [at for at in range(len(updates.shape)) if at not in numbers.update_window_dims]
    for at, position in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        yield Axis((at, position, batch[position]), (at,))
    if op.name == "scatter-add":
        free = (at for at in range(len(batch)) if at not in numbers.scatter_indices_batching_dims)
        yield from (Axis((None, at, batch[at]), (None,), "add") for at in free)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    for at, position in zip((at for at in _rank(op) if at not in dropped), numbers.update_window_dims, strict=True):
        if at not in numbers.scatter_dims_to_operand_dims and operand.shape[at] == updates.shape[position]:
            yield Axis((at, None, position), (at,))


_RULES: dict[str, Callable[[Primitive], Iterable[Axis]]] = {
    **dict.fromkeys((*_ELEMENTWISE.split(), "iota"), _elementwise),
    **dict.fromkeys((*_REDUCTIONS, *_OTHER_REDUCTIONS, "squeeze"), _reduction),
    **dict.fromkeys(_ALONG, _along),
    **dict.fromkeys(_ON_MATRICES, _on_matrices),
    **dict.fromkeys(_ON_WINDOWS, _on_windows),
    **dict.fromkeys(_ON_KEYS, _on_keys),
    **dict.fromkeys(("slice", "dynamic_slice", "tile"), _slice),
    **dict.fromkeys(("scatter", "scatter-add"), _scatter),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_update_slice": _update_slice,
    "fft": _fft,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "stack": _stack,
    "unstack": _unstack,
    "transpose": _transpose,
}
