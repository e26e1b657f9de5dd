"""The axes along which a primitive can work on one part at a time. `without_rule` has the primitives that have none."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from hloscope.fixes.jax.ir.program import Op, Primitive, Slot, Value


class Axis(NamedTuple):
    """One index of an op, as in an einsum, with a slot for each input and output.

    The product `ij,jk->ik` has three. The index i is `Axis((0, None), (0,))`, and j is `Axis((1, 0), ("add",))`.
    """

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    pieces: int = 0
    """The number of parts must divide this, beside each value's length. Every number divides 0."""
    inside: Mapping[Op, Axis] = {}
    """For a loop or a conditional, this holds the same index in the ops that have it."""
    is_indexed: bool = False
    """True for the axis of a gather's or a scatter's operand that its indices point into."""

    @property
    def needs_neighbours(self) -> bool:
        """Says whether a part must be one unbroken stretch of the axis, which rules out a group for each device."""
        return self.is_indexed or "carry" in self.outputs or any(each.needs_neighbours for each in self.inside.values())


ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log
    log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or philox2x32
    philox4x32 polygamma polynomial population_count pow pvary random_gamma_grad real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sinpi sqrt square stop_gradient sub tan tanh tanpi threefry2x32 threefry4x32 xor zeta
    """.split()  # noqa: SIM905
)
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    **dict.fromkeys(("reduce_prod", "reduce_and", "reduce_or", "reduce_xor", "argmax", "argmin", "reduce")),
}
"""How the parts of each are joined, or None if it cannot be split along an axis that it reduces."""
ON_KEYS = ("random_bits", "random_clone", "random_fold_in", "random_gamma", "random_seed", "random_split")
_ACROSS_DEVICES = ("psum", "psum_invariant", "pmax", "pmin", "ppermute")
_PLACING = ("sharding_constraint", "reshard", "layout_constraint")
# The parameter that names the axes along which the op works as a whole.
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "approx_top_k": "reduction_dimension",
    "rev": "dimensions",
}
_ON_MATRICES = """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd triangular_solve tridiagonal
    tridiagonal_solve
"""
_ON_WINDOWS = """
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add select_and_scatter
    select_and_scatter_add
"""


def axes_of_primitive(op: Primitive) -> list[Axis]:
    rule = None if op.has_effects else RULES.get(op.name)
    return (
        [axis._replace(inputs=_plain(axis.inputs), outputs=_plain(axis.outputs)) for axis in rule(op)] if rule else []
    )


def _plain(slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    """Some parameters hold NumPy's integers, which would not be taken for positions."""
    return tuple(slot if slot is None or isinstance(slot, str) else int(slot) for slot in slots)


def _aligned(op: Primitive, positions: Iterable[int]) -> Iterator[Axis]:
    """This serves ops whose inputs and outputs have the same axes. A scalar, or a size of one, is broadcast."""
    shape = op.outputs[0].shape

    def position_in(value: Value, at: int) -> int | None:
        return at if value.shape[at : at + 1] == shape[at : at + 1] else None

    for at in positions:
        yield Axis(tuple(position_in(value, at) for value in op.inputs), (at,) * len(op.outputs))


def _rank(op: Primitive) -> range:
    return range(len(op.outputs[0].shape))


def _elementwise(op: Primitive) -> Iterator[Axis]:
    has_one_rank = all(len(value.shape) in (0, len(_rank(op))) for value in op.inputs)
    return _aligned(op, _rank(op) if has_one_rank else ())


def _across_devices(op: Primitive) -> Iterator[Axis]:
    """Under `vmap`, a collective may also reduce over a position of its operand."""
    is_plain = len(op.inputs) == 1 and op.inputs[0].shape == op.outputs[0].shape
    return _aligned(op, _rank(op) if is_plain else ())


def _placing(op: Primitive) -> Iterator[Axis]:
    """An op that leads to another mesh, as those of `auto_axes` do, has no axis."""
    before, after = (value.aval.sharding.mesh for value in (op.inputs[0], op.outputs[0]))
    return _aligned(op, _rank(op) if before == after or before.empty else ())


def _iota(op: Primitive) -> Iterator[Axis]:
    return _aligned(op, (at for at in _rank(op) if at != op.params["dimension"]))


def _along(op: Primitive) -> Iterator[Axis]:
    named = op.params.get(_ALONG[op.name], -1)
    whole = {at % len(_rank(op)) for at in (named if isinstance(named, tuple) else (named,))}
    return _aligned(op, (at for at in _rank(op) if at not in whole))


def _on_matrices(op: Primitive) -> Iterator[Axis]:
    return _aligned(op, range(max(len(value.shape) for value in op.inputs) - 2))


def _on_keys(op: Primitive) -> Iterator[Axis]:
    """Only the keys' own axes count, and not those of XLA's generators, whose batches all draw from the first key."""
    keys = op.outputs[0] if op.name in ("random_wrap", "random_fold_in", "random_seed") else op.inputs[0]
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
    reduced = op.params["axes" if "axes" in op.params else "dimensions"]
    kept = [at for at in range(len(op.inputs[0].shape)) if at not in reduced]
    for position, at in enumerate(kept):  # a general reduction also takes a scalar to start from for each operand
        yield Axis(tuple(at if value.shape else None for value in op.inputs), (position,) * len(op.outputs))
    if join := REDUCTIONS.get(op.name):
        yield from (Axis((at,), (join,)) for at in reduced)


def _broadcast(op: Primitive) -> Iterator[Axis]:
    given = dict(zip(op.params["broadcast_dimensions"], enumerate(op.inputs[0].shape), strict=True))
    for at, size in enumerate(op.outputs[0].shape):
        position, own_size = given.get(at, (None, None))
        yield Axis((position if own_size == size else None,), (at,))


def _transpose(op: Primitive) -> Iterator[Axis]:
    return (Axis((position,), (at,)) for at, position in enumerate(op.params["permutation"]))


def _reshape(op: Primitive) -> Iterator[Axis]:
    """Two axes match if as many elements lie before each. So halves of B are halves of B * T, in [B, T] -> [B * T]."""
    old, new = op.inputs[0].shape, op.outputs[0].shape
    order = op.params["dimensions"] or range(len(old))  # the op transposes first
    known = {math.prod(old[each] for each in order[:at]): own for at, own in enumerate(order) if old[own] > 1}
    for at, size in enumerate(new):
        position = known.get(math.prod(new[:at]))
        if position is not None and math.gcd(size, old[position]) > 1:
            yield Axis((position,), (at,))


def _dot(op: Primitive) -> Iterator[Axis]:
    contracted, batched = op.params["dimension_numbers"]
    free = [
        [at for at in range(len(op.inputs[side].shape)) if at not in (*contracted[side], *batched[side])]
        for side in (0, 1)
    ]
    kept = [*zip(*batched, strict=True), *((at, None) for at in free[0]), *((None, at) for at in free[1])]
    yield from (Axis(pair, (at,)) for at, pair in enumerate(kept))
    yield from (Axis(pair, ("add",)) for pair in zip(*contracted, strict=True))


def _convolution(op: Primitive) -> Iterator[Axis]:
    """In a kernel's gradient the batch takes the place of the input features. Under `vmap` it can become the groups."""
    left, right, result = op.params["dimension_numbers"]
    batch_groups, feature_groups = op.params["batch_group_count"], op.params["feature_group_count"]
    if batch_groups == 1:
        yield Axis((left[0], None), (result[0],))
    else:
        yield Axis((left[0], right[0]), (result[1],), pieces=batch_groups)
    if feature_groups == 1:
        yield Axis((left[1], right[1]), ("add",))
    else:
        yield Axis((left[1], right[0]), (result[1],), pieces=feature_groups)
    if batch_groups == feature_groups == 1:
        yield Axis((None, right[0]), (result[1],))


def _has_plain_indices(op: Primitive) -> bool:
    """Indices are shifted in a signed type, and what is gathered must be a number that can be summed."""
    is_signed = op.inputs[1].aval.dtype.kind == "i" or op.inputs[1].aval.dtype.itemsize < 4
    return is_signed and not str(op.inputs[0].aval.dtype).startswith("key")


def _gather(op: Primitive) -> Iterator[Axis]:
    numbers, operand = op.params["dimension_numbers"], op.inputs[0]
    batching = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    batch = [at for at in _rank(op) if at not in numbers.offset_dims]
    for position, at in enumerate(batch):
        yield Axis((batching.get(position), position), (at,))
    if _has_plain_indices(op):
        indexed = (at for at in numbers.start_index_map if op.params["slice_sizes"][at] == 1)
        yield from (Axis((at, None), ("add",), is_indexed=True) for at in indexed)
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
        yield from (Axis(("add", at, batch[at]), ("add",)) for at in free)
    if _has_plain_indices(op) and op.params["mode"].name != "CLIP":
        indexed = (at for at in numbers.scatter_dims_to_operand_dims if at in numbers.inserted_window_dims)
        yield from (Axis((at, None, None), (at,), is_indexed=True) for at in indexed)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    for at, position in zip((at for at in _rank(op) if at not in dropped), numbers.update_window_dims, strict=True):
        if at not in numbers.scatter_dims_to_operand_dims and operand.shape[at] == updates.shape[position]:
            yield Axis((at, None, position), (at,))


def _attention(op: Primitive) -> Iterator[Axis]:
    """Every operand has the batch first, except for a mask or a bias that all of the batch shares."""
    batch = op.inputs[0].shape[0]
    yield Axis(tuple(0 if value.shape[0] == batch else None for value in op.inputs), (0,) * len(op.outputs))


RULES: dict[str, Callable[[Primitive], Iterable[Axis]]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((*REDUCTIONS, "squeeze"), _reduction),
    **dict.fromkeys(_ACROSS_DEVICES, _across_devices),
    **dict.fromkeys(_PLACING, _placing),
    **dict.fromkeys(_ALONG, _along),
    **dict.fromkeys(_ON_MATRICES.split(), _on_matrices),
    **dict.fromkeys(_ON_WINDOWS.split(), _on_windows),
    **dict.fromkeys((*ON_KEYS, "random_wrap", "random_unwrap"), _on_keys),
    **dict.fromkeys(("slice", "dynamic_slice", "tile"), _slice),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"), _scatter),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_update_slice": _update_slice,
    "empty": _elementwise,
    "fft": _fft,
    "fused_attention": _attention,
    "fused_attention_gradient": _attention,
    "gather": _gather,
    "iota": _iota,
    "lu_pivots_to_permutation": lambda op: _aligned(op, _rank(op)[:-1]),
    "pad": _pad,
    "reshape": _reshape,
    "stack": _stack,
    "unstack": _unstack,
    "transpose": _transpose,
}
