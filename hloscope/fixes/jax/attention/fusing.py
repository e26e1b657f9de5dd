"""Puts the kernel in the place of one attention's products. The ops between them are then read by nothing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from hloscope.fixes.jax.attention.finding import HUGE, Attention, layout_for
from hloscope.fixes.jax.attention.kernel import Settings, attend
from hloscope.fixes.jax.attention.layouts import Layout, rearranged, whole
from hloscope.fixes.jax.attention.region import DEPTH
from hloscope.fixes.jax.ir.program import Block, Op, Value
from hloscope.fixes.jax.ir.tracing import traced


def with_kernels(block: Block, found: Sequence[Attention]) -> Block:
    """Each new op stands where the first op that needs it stood, and has the line of the product that it replaces."""
    stand_ins: dict[Value, Value] = {}
    added: list[Op] = []
    for attention in found:
        given = [*attention.arrays.values(), *attention.masks, *filter(None, [attention.bias])]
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
    depth = next(piece.size for own in attention.arrays["query"].layout for piece in own if piece.of == DEPTH)
    for_queries: Layout = (batch, rows, heads, whole(DEPTH, depth))
    for_keys: Layout = (batch, keys, attention.shared_heads, whole(DEPTH, depth))
    wanted = {"query": for_queries, "key": for_keys, "value": for_keys, "cotangent": for_queries, "result": for_queries}
    arrays = {role: rearranged(next(given), placed.layout, wanted[role]) for role, placed in attention.arrays.items()}
    masks = [
        rearranged(next(given), mask.layout, layout_for(mask, attention.grid)) == attention.formula.keeps[mask]
        for mask in attention.masks
    ]
    bias = attention.bias and rearranged(next(given), attention.bias.layout, layout_for(attention.bias, attention.grid))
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
        for role, placed in attention.results.items()
    ]


def _attended(attention: Attention, mask: Any, bias: Any, query: Any, key: Any, value: Any) -> Any:
    """The kernel never sees a row without keys. Such a row attends to all, and then gets what the original gave it."""
    settings = Settings(attention.formula.scale, attention.window, mask is not None, bias is not None)
    if bias is not None:  # the kernel's gradient loses a row whose logits are all huge, and a shift changes no softmax
        top = bias.max(-1, keepdims=True)
        bias = jnp.where(jnp.isfinite(top) & (top <= HUGE), bias - top, bias)
    biases = () if bias is None else (bias,)
    if mask is None:
        return attend(settings, query, key, value, *biases)
    if attention.window is not None:
        distance = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
        mask &= (distance >= 0) & (distance < attention.window)
    has_keys = mask.any(-1, keepdims=True)
    result = attend(settings, query, key, value, mask | ~has_keys, *biases)
    empty: Any = jnp.nan if attention.formula.empty_row == "nan" else 0
    if attention.formula.empty_row == "uniform":
        empty = jnp.repeat(value.astype("float32").mean(1, keepdims=True), query.shape[2] // value.shape[2], axis=2)
    return jnp.where(has_keys.swapaxes(1, 2), result, jnp.asarray(empty, result.dtype))
