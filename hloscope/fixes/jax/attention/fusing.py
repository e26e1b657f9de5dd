"""Puts the kernel in the place of one attention's products. The ops between them are then read by nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hloscope.fixes.jax.attention.finding import HUGE, Attention, Bias, depth_of, layout_for
from hloscope.fixes.jax.attention.kernel import attend
from hloscope.fixes.jax.attention.layouts import Layout, rearranged, whole
from hloscope.fixes.jax.attention.plain_form import Settings, for_each_head
from hloscope.fixes.jax.attention.region import DEPTH
from hloscope.fixes.jax.ir.program import Block, Op, Value
from hloscope.fixes.jax.ir.tracing import traced

_COARSE_SPACING = 8
"""Where neighbouring floats lie this far apart, a sum keeps nothing of the scores."""


def with_kernels(block: Block, found: Sequence[Attention]) -> Block:
    """Each new op stands where the first op that needs it stood, and has the line of the product that it replaces."""
    stand_ins: dict[Value, Value] = {}
    added: list[Op] = []
    for attention in found:
        given = [*attention.arrays.values(), *attention.masks, *([attention.bias.placed] if attention.bias else [])]
        site = attention.scores.site
        ops, results = traced(functools.partial(_products, attention), [each.value for each in given], site)
        stand_ins.update(zip((each.value for each in attention.results.values()), results, strict=True))
        late = {placed.value for role, placed in attention.arrays.items() if role == "cotangent"}
        gradients = [block.makers[each.value] for role, each in attention.results.items() if role != "result"]
        for op in ops:
            is_late = not late.isdisjoint(op.inputs)
            late.update(op.outputs if is_late else ())
            added.append(replace(op, site=(gradients[0].site if is_late else site).for_helper(op.name)))
    makers = {value: op.reading(stand_ins) for op in added for value in op.outputs}
    kept = [op.reading(stand_ins) for op in block.ops]
    makers |= {value: op for op in kept for value in op.outputs}
    outputs = tuple(stand_ins.get(value, value) for value in block.outputs)
    needed = Block(block.inputs, tuple(_in_order([*kept, *dict.fromkeys(makers.values())], makers)), outputs).pruned()
    alive = set(needed.ops)
    first_needs = [makers[stand_ins[op.outputs[0]]] if op.outputs and op.outputs[0] in stand_ins else op for op in kept]
    return needed.with_ops(_in_order([op for op in first_needs if op in alive], makers))


def _in_order(ops: Sequence[Op], makers: dict[Value, Op]) -> list[Op]:
    """Keeps the order of `ops`, but brings forward whatever one of them needs."""
    done: dict[Op, None] = {}
    waiting = list(reversed(ops))
    while waiting:
        missing = [makers[value] for value in waiting[-1].inputs if value in makers and makers[value] not in done]
        if missing:
            waiting += missing
        else:
            done.setdefault(waiting.pop())
    return list(done)


def _products(attention: Attention, *operands: Any) -> list[Any]:
    """Takes the arrays, the masks and the bias as the program has them, and gives the results that it had."""
    (batch, heads, rows, keys), given = attention.grid, iter(operands)
    depth = depth_of(attention.arrays["query"])
    for_queries: Layout = (batch, rows, heads, whole(DEPTH, depth))
    for_keys: Layout = (batch, keys, attention.shared_heads, whole(DEPTH, depth))
    wanted = {"query": for_queries, "key": for_keys, "value": for_keys, "cotangent": for_queries, "result": for_queries}
    arrays = {role: rearranged(next(given), placed.layout, wanted[role]) for role, placed in attention.arrays.items()}
    masks = [
        rearranged(next(given), mask.layout, layout_for(mask, attention.grid)) == attention.formula.keeps[mask]
        for mask in attention.masks
    ]
    bias = None
    if attention.bias:
        placed = attention.bias.placed
        bias = attention.formula.bias_sign * rearranged(next(given), placed.layout, layout_for(placed, attention.grid))
    function = functools.partial(
        _attended, attention, functools.reduce(jnp.logical_and, masks) if masks else None, bias
    )
    roles = ("query", "key", "value")
    result, pull_back = jax.vjp(function, *(arrays[role] for role in roles))
    made = {"result": result}
    if "cotangent" in arrays:
        made |= zip(roles, pull_back(arrays["cotangent"]), strict=True)
    return [
        rearranged(made[role], wanted[role], placed.layout).astype(placed.value.aval.dtype)
        / attention.factors.get(role, 1)
        for role, placed in attention.results.items()
    ]


def _attended(attention: Attention, mask: Any, bias: Any, query: Any, key: Any, value: Any) -> Any:
    """The kernel never sees a row without keys. Such a row attends to all, and then gets what the original gave it."""
    scale = attention.formula.scale * math.prod(attention.factors.values())

    def kernel(query: Any, key: Any, value: Any, mask: Any, bias: Any) -> Any:
        settings = Settings(scale, attention.window, mask is not None, bias is not None)
        return attend(settings, query, key, value, *(each for each in (mask, bias) if each is not None))

    uncertain = attention.bias if attention.bias and not attention.bias.is_mild else None
    if mask is None and not uncertain:
        return kernel(query, key, value, None, bias)
    counted = jnp.ones((1, 1, query.shape[1], key.shape[1]), bool) if mask is None else mask
    if attention.window is not None:
        distance = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
        counted &= (distance >= 0) & (distance < attention.window)
    has_keys = counted.any(-1, keepdims=True)
    counted |= ~has_keys
    if uncertain:
        result = _with_bias(kernel, uncertain, scale, counted, bias, query, key, value)
    else:
        result = kernel(query, key, value, counted, bias)
    if mask is None:
        return result
    empty: Any = jnp.nan if attention.formula.empty_row == "nan" else 0
    if attention.formula.empty_row == "uniform":
        empty = for_each_head(value.astype("float32").mean(1, keepdims=True), query)
    return jnp.where(has_keys.swapaxes(1, 2), result, jnp.asarray(empty, result.dtype))


def _with_bias(
    kernel: Callable[..., Any], kind: Bias, scale: float, counted: Any, bias: Any, query: Any, key: Any, value: Any
) -> Any:
    """Keeps huge entries of a bias from the kernel, whose gradient loses a row that has no others.

    Such a row is shifted, which changes no softmax, and the entries that are still huge become a mask. In the original,
    the sum with a huge entry may have rounded the scores away. The kernel then gets a query of zero, with the
    derivative of the real one. The derivative by the keys takes a second call with keys of zero, unless the bias is
    only a mask, under which all such weights are equal.
    """
    top = jnp.where(counted, bias, -jnp.inf).max(-1, keepdims=True)
    is_shifted = jnp.isfinite(top) & (abs(top) >= -HUGE)
    shifted = jnp.where(is_shifted, bias - top, bias)
    is_low = (shifted <= HUGE) & (shifted < jnp.where(is_shifted, 0, top) + HUGE / 2)
    is_rounded = is_shifted & (abs(top.astype("float32")) * float(jnp.finfo(kind.added_in).eps) >= _COARSE_SPACING)
    rounded_query = jnp.where(is_rounded.swapaxes(1, 2), query - lax.stop_gradient(query), query)
    rest = None if kind.only_masks else jnp.where(is_low | jnp.isinf(top), 0, shifted)
    result = kernel(rounded_query, key, value, counted & ~is_low, rest)
    query, value = lax.stop_gradient((jnp.where(is_rounded.swapaxes(1, 2), query, 0), value))
    if kind.only_masks:
        result += _through_keys(scale, query, key, value).astype(result.dtype)
    else:
        again = kernel(query, key - lax.stop_gradient(key), value, counted & ~is_low, rest)
        result += again - lax.stop_gradient(again)
    return jnp.where(jnp.isinf(top).swapaxes(1, 2), jnp.nan, result)


def _through_keys(scale: float, query: Any, key: Any, value: Any) -> Any:
    """Gives zero, with the derivative by the keys that attention has where all its weights are equal."""
    centred = (value - value.astype("float32").mean(1, keepdims=True)).astype(value.dtype)
    product = functools.partial(jnp.einsum, preferred_element_type="float32")

    def term(key: Any) -> Any:
        moments = product("bsnh,bsnd->bnhd", for_each_head(key, query), for_each_head(centred, query))
        return product("btnh,bnhd->btnd", query, moments * (scale / key.shape[1]))

    zero = jax.custom_jvp(lambda key: jnp.zeros_like(query, "float32"))
    zero.defjvps(lambda change, _, key: term(change))
    return zero(key)
