"""Decides of each region whether it is attention, and whether the kernel computes just the same."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from hloscope.fixes.jax.attention import layouts
from hloscope.fixes.jax.attention.constants import Scope
from hloscope.fixes.jax.attention.layouts import Layout, NotFusable, joined, rearranged
from hloscope.fixes.jax.attention.probe import Formula, Outside, formula_of
from hloscope.fixes.jax.attention.region import DEPTH, Placed, Region, is_plain_product, opened, operands_of, source_of
from hloscope.fixes.jax.ir.program import Op

_DEEPEST = 256
_DEPTH_STEP = 8
"""cuDNN takes heads whose depth is a multiple of this, and at most `_DEEPEST`."""
HUGE = -9.9e3
"""A number at least this far below zero is meant to mask. The usual -10,000 is -9,984 in bfloat16."""
_HALF_TYPES = ("bfloat16", "float16")
_EMPTY_ROW = "a row whose keys are all masked would come out differently"
IS_WIDE = "its queries, keys and values are not in one 16-bit type"


@dataclass(frozen=True)
class Bias:
    placed: Placed
    only_masks: bool
    """Each entry is zero or huge."""
    is_mild: bool
    """It is a constant with no huge entry."""
    added_in: Any
    """This is the type of its sum with the scores, which decides whether a huge entry leaves anything of them."""


@dataclass(frozen=True)
class Attention:
    scores: Op
    arrays: dict[str, Placed]
    """These are the "query", the "key", the "value", and in a backward pass the "cotangent"."""
    results: dict[str, Placed]
    """These are the products to replace: the "result", and the gradients under the names of their arrays."""
    grid: Layout
    """The kernel's batch, heads, rows and keys."""
    shared_heads: layouts.Dimension
    formula: Formula
    window: int | None
    masks: list[Placed]
    """The masks that `window` does not stand for."""
    bias: Bias | None
    factors: dict[str, float]
    """The program multiplies the query or the key by this number, in a wider type, before it makes the scores."""


@dataclass(frozen=True)
class Refused:
    scores: Op
    reason: str


def attention_in(scope: Scope) -> Iterator[Attention | Refused]:
    block = opened(scope.block)
    places = {op: at for at, op in enumerate(block.ops)}
    for op in block.ops:
        if is_plain_product(op) and op.outputs[0].size >= max(value.size for value in op.inputs):
            try:
                region = Region.around(block, op, places)
            except NotFusable:
                continue
            if _is_attention(region):
                try:
                    yield _checked(scope, region)
                except NotFusable as objection:
                    yield Refused(op, str(objection))


def _is_attention(region: Region) -> bool:
    """A loss over logits has a softmax between products too, but multiplies it by one of the same two operands."""
    if not region.keys or not any(op.name in ("exp", "exp2") for op in region.ops):
        return False
    forward = [product for product in region.products if product.weights not in region.backward]
    return bool(forward) and (
        region.cotangent is not None
        or any(not _maker(region, p.result).site.is_backward or _is_repeated(region, p.result) for p in forward)
    )


def _maker(region: Region, placed: Placed) -> Op:
    return region.block.makers[placed.value]


def _is_repeated(region: Region, placed: Placed) -> bool:
    return "rematted_computation" in _maker(region, placed).site.name_stack


def _checked(scope: Scope, region: Region) -> Attention:
    if region.objections:
        raise NotFusable(region.objections[0])
    arrays, results = _roles(region)
    factors = {}
    for role in ("query", "key"):
        arrays[role], factors[role] = _unscaled(scope, region, arrays[role])
    outside = _outside(scope, region)
    grid, shared_heads = _grid(region, arrays, outside)
    added = {mask: _window(scope, mask, grid, lambda mask: mask == 0) for mask in outside.added_masks}
    windows: dict[Placed, int | None] = {mask: window for mask, window in added.items() if window}
    others = [mask for mask in added if mask not in windows]
    outside = replace(
        outside,
        added_masks={mask: outside.added_masks[mask] for mask in windows},
        biases=[*outside.biases, *others],
        masking_biases=[*outside.masking_biases, *others],
    )
    formula = formula_of(region, outside)
    for mask, keeps in formula.keeps.items():
        windows[mask] = _window(scope, mask, grid, functools.partial(jnp.equal, keeps))
    masks = [mask for mask, window in windows.items() if window is None]
    if (outside.masking_biases and len([*windows, *outside.biases]) > 1) or (masks and formula.empty_row is None):
        raise NotFusable(_EMPTY_ROW)
    _check_kernel(arrays, outside, grid, has_extras=bool(masks or outside.biases))
    window = min(filter(None, windows.values()), default=None)
    bias = next((_bias(scope, region, each, each in outside.masking_biases) for each in outside.biases), None)
    return Attention(region.scores, arrays, results, grid, shared_heads, formula, window, masks, bias, factors)


def _unscaled(scope: Scope, region: Region, placed: Placed) -> tuple[Placed, float]:
    """Goes back past a scaling of a 16-bit array in a wider type, which the kernel's own scale can take over."""
    op = region.block.makers.get(placed.value)
    if op and op.name in ("mul", "div") and placed.value.aval.dtype.name not in _HALF_TYPES:
        for array, number in (op.inputs, op.inputs[::-1]) if op.name == "mul" else (op.inputs,):
            source = source_of(region.block, Placed(array, placed.layout)) if array.size == placed.value.size else None
            if source and source.value.aval.dtype.name in _HALF_TYPES:
                least, greatest, _ = scope.computed(number, _extremes) or (0, 0, 0)
                if least == greatest != 0:
                    return source, float(least) ** (1 if op.name == "mul" else -1)
    return placed, 1.0


def _bias(scope: Scope, region: Region, placed: Placed, only_masks: bool) -> Bias:
    reads = (each for each in region.outside.values() if source_of(region.block, each, past_broadcasts=True) == placed)
    extremes = scope.computed(placed.value, _extremes)
    is_mild = extremes is not None and bool(extremes[0] > HUGE and extremes[1] < -HUGE)
    return Bias(placed, only_masks, is_mild, next(reads).value.aval.dtype)


def _roles(region: Region) -> tuple[dict[str, Placed], dict[str, Placed]]:
    """Each array must be the very same wherever it is read, or a derivative rule of the user's has changed it."""
    arrays: dict[str, Placed] = {}
    results: dict[str, Placed] = {}

    def note(role: str, placed: Placed) -> None:
        if arrays.setdefault(role, source := source_of(region.block, placed)) != source:
            raise NotFusable(f"its products do not all read the same {role}")

    def note_operands(product: Op, layout: Layout, with_keys: str, without: str) -> None:
        for operand in operands_of(product, layout):
            note(with_keys if region.keys in operand.layout else without, operand)

    note_operands(region.scores, region.layouts[region.scores.outputs[0]], "key", "query")
    if region.cotangent:
        note_operands(_maker(region, region.cotangent), region.cotangent.layout, "value", "cotangent")
    for product in region.products:
        is_backward = product.weights in region.backward
        read, made = {
            (False, True): ("value", "result"),
            (False, False): ("cotangent", "value"),
            (True, True): ("key", "query"),
            (True, False): ("query", "key"),
        }[is_backward, product.is_over_keys]
        note(read, product.other)
        if results.setdefault(made, product.result) is not product.result:
            raise NotFusable("its weights are also read by another product")
    if not {"query", "key", "value"} <= arrays.keys():
        raise NotFusable("its keys are not those of one operand")
    shapes = {"result": "query", "cotangent": "query", "query": "query", "key": "key", "value": "key"}
    for role, placed in (*arrays.items(), *results.items()):
        if layouts.indices_in(placed.layout) != layouts.indices_in(arrays[shapes[role]].layout):
            raise NotFusable("its keys and its values are shared by different heads")
    return arrays, results


def _outside(scope: Scope, region: Region) -> Outside:
    scalars, masks, added_masks, biases, masking_biases = {}, [], {}, [], []
    for placed in dict.fromkeys(
        source_of(region.block, each, past_broadcasts=True) for each in region.outside.values()
    ):
        value = placed.value
        if value.is_constant and value.size == 1:
            scalars[placed] = (
                float(jnp.asarray(value.constant).reshape(()).item()) if value.shape else float(value.constant)
            )
        elif value.aval.dtype == jnp.bool:
            masks.append(placed)
        elif (extremes := scope.computed(value, _extremes)) is not None and extremes[0] == extremes[1]:
            scalars[placed] = float(extremes[0])
        elif extremes is not None and extremes[2] <= HUGE and extremes[1] == 0:
            added_masks[placed] = float(extremes[2])
        else:
            biases.append(placed)
            levels = (scope.levels(value) or frozenset()) - {0}
            if any(abs(level) >= -HUGE for level in levels):
                if len(levels) > 1:
                    raise NotFusable(_EMPTY_ROW)
                masking_biases.append(placed)
    return Outside(scalars, masks, added_masks, biases, masking_biases)


def _extremes(array: Any) -> Any:
    """Gives the least entry, the greatest, and the greatest that is not zero."""
    array = jnp.asarray(array, "float32")
    return array.min(), array.max(), jnp.where(array == 0, -jnp.inf, array).max()


def _grid(region: Region, arrays: dict[str, Placed], outside: Outside) -> tuple[Layout, layouts.Dimension]:
    """The first index that queries and keys share is the batch. Further indices of the queries are groups of heads."""
    every = [own for own in region.layouts[region.scores.outputs[0]] if own and own != region.keys]
    of_keys = layouts.indices_in(arrays["key"].layout)
    shared = [own for own in every if own[0].of in of_keys]
    free = [own for own in every if own[0].of not in of_keys]
    if not free or not all(own[0].of in layouts.indices_in(arrays["query"].layout) for own in shared):
        raise NotFusable("it has only one query, or its keys have several axes")
    in_masks = layouts.indices_in(own for mask in (*outside.masks, *outside.added_masks) for own in mask.layout)
    rows = max(free, key=lambda own: (own[0].of in in_masks, own[0].size == region.keys[0].size, own[0].size))
    heads = joined([*shared[1:], *(own for own in free if own != rows)])
    return (joined(shared[:1]), heads, rows, region.keys), joined(shared[1:])


def _window(scope: Scope, mask: Placed, grid: Layout, counts: Any) -> int | None:
    """Gives how many keys a row sees at most, if the mask is a constant that is causal, with or without a window."""
    rows, keys = map(layouts.size_of, grid[2:])

    def window(array: Any) -> Any:
        counted = counts(rearranged(array, mask.layout, layout_for(mask, grid)))
        distance = lax.broadcasted_iota("int32", counted.shape, 2) - lax.broadcasted_iota("int32", counted.shape, 3)
        width = counted[0, 0, -1].sum()
        return jnp.where(jnp.all(counted == ((distance >= 0) & (distance < width))), width, 0)

    return int(scope.computed(mask.value, window) or 0) or None if rows == keys else None


def layout_for(placed: Placed, grid: Layout) -> Layout:
    """A mask or a bias may be the same for the whole batch, or for all heads."""
    own = layouts.indices_in(placed.layout)
    return (*(each if own & layouts.indices_in([each]) else () for each in grid[:2]), *grid[2:])


def depth_of(placed: Placed) -> int:
    """A reshape may have cut the depth into pieces, as in a rotary embedding."""
    return math.prod(piece.size for own in placed.layout for piece in own if piece.of == DEPTH)


def _check_kernel(arrays: dict[str, Placed], outside: Outside, grid: Layout, *, has_extras: bool) -> None:
    depths = {depth_of(placed) for placed in arrays.values()}
    depth, dtype = depths.pop(), arrays["query"].value.aval.dtype
    if depths or depth > _DEEPEST or depth % _DEPTH_STEP:
        raise NotFusable(f"cuDNN takes heads of one depth, which is a multiple of {_DEPTH_STEP} up to {_DEEPEST}")
    if has_extras and any(layouts.size_of(own) % 2 for own in grid[2:]):
        raise NotFusable("with a mask or a bias, cuDNN takes only even lengths")
    if dtype.name not in _HALF_TYPES or any(placed.value.aval.dtype != dtype for placed in arrays.values()):
        raise NotFusable(IS_WIDE)
    true_biases = [bias for bias in outside.biases if bias not in outside.masking_biases]
    if len(outside.biases) > 1 or any(bias.value.aval.dtype != dtype for bias in true_biases):
        raise NotFusable(f"cuDNN would round its bias to {dtype.name}")
