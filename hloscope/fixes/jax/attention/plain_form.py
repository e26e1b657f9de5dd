"""What the attention kernel computes, in ordinary ops, for wherever cuDNN is not at hand.

Like the kernel, it never holds all the scores. It takes as many rows at a time as a head is deep, so the scores that
it holds are about as many as the keys have entries.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hloscope.frameworks.loop_names import CHUNK_LOOP


class Settings(NamedTuple):
    scale: float
    window: int | None
    """If this is given, attention is causal, and a row sees at most this many keys, its own included."""
    has_mask: bool
    has_bias: bool

    def mask_and_bias(self, extras: Sequence[Any]) -> tuple[Any, Any]:
        return extras[0] if self.has_mask else None, extras[-1] if self.has_bias else None


def forward(settings: Settings, query: Any, key: Any, value: Any, *extras: Any) -> Sequence[Any]:
    def some_rows(take: Callable[..., Any], put: Callable[..., Any], totals: Sequence[Any]) -> Sequence[Any]:
        logits = _logits(settings, take, query, key, extras)
        statistics = jax.nn.logsumexp(logits, -1)
        weights = jnp.exp(logits - statistics[..., None]).astype(query.dtype)
        result = _product("bnts,bsnh->btnh", weights, for_each_head(value, query))
        return put(totals[0], result, 1), put(totals[1], statistics, 2)

    statistics = jnp.zeros_like(query[..., 0], "float32").swapaxes(1, 2)
    return _over_rows(some_rows, query, (jnp.zeros_like(query), statistics))


def backward(settings: Settings, query: Any, key: Any, value: Any, *rest: Any) -> Sequence[Any]:
    *extras, result, statistics, cotangent = rest

    def shared(left: Any, right: Any) -> Any:
        return _product("bnts,btnh->bsnh", left, right).reshape(*key.shape[:3], -1, key.shape[3]).sum(3)

    def some_rows(take: Callable[..., Any], put: Callable[..., Any], totals: Sequence[Any]) -> Sequence[Any]:
        own = take(cotangent, 1)
        weights = jnp.exp(_logits(settings, take, query, key, extras) - take(statistics, 2)[..., None])
        of_weights = _product("btnh,bsnh->bnts", own, for_each_head(value, query))
        mean = _product("btnh,btnh->bnt", own, take(result, 1))
        of_scores = settings.scale * weights * (of_weights - mean[..., None])
        of_query = put(totals[0], _product("bnts,bsnh->btnh", of_scores, for_each_head(key, query)), 1)
        return of_query, totals[1] + shared(of_scores, take(query, 1)), totals[2] + shared(weights, own)

    zeros = (jnp.zeros_like(query), jnp.zeros_like(key, "float32"), jnp.zeros_like(value, "float32"))
    return [each.astype(query.dtype) for each in _over_rows(some_rows, query, zeros)]


def for_each_head(shared: Any, query: Any) -> Any:
    return jnp.repeat(shared, query.shape[2] // shared.shape[2], axis=2)


def _over_rows(some_rows: Callable[..., Sequence[Any]], query: Any, totals: Sequence[Any]) -> Sequence[Any]:
    """`some_rows` gets a function that takes its rows of an array along an axis, and one that puts them into one."""

    def with_rows(start: Any, size: int, totals: Sequence[Any]) -> Sequence[Any]:
        def take(whole: Any, axis: int) -> Any:
            return lax.dynamic_slice_in_dim(whole, start, size, axis)

        def put(whole: Any, part: Any, axis: int) -> Any:
            return lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), start, axis)

        return some_rows(take, put, totals)

    size = min(query.shape[1], query.shape[3])
    count, rest = divmod(query.shape[1], size)
    with jax.named_scope(CHUNK_LOOP):
        totals = lax.fori_loop(0, count, lambda trip, held: with_rows(trip * size, size, held), totals)
        return with_rows(count * size, rest, totals) if rest else totals


def _logits(settings: Settings, take: Callable[..., Any], query: Any, key: Any, extras: Sequence[Any]) -> Any:
    logits = settings.scale * _product("btnh,bsnh->bnts", take(query, 1), for_each_head(key, query))
    mask, bias = settings.mask_and_bias(extras)
    if bias is not None:
        logits += take(bias, 2)
    if settings.window is not None:
        distance = take(jnp.arange(query.shape[1]), 0)[:, None] - jnp.arange(key.shape[1])
        logits = jnp.where((distance >= 0) & (distance < settings.window), logits, -jnp.inf)
    return logits if mask is None else jnp.where(take(mask, 2), logits, -jnp.inf)


def _product(formula: str, left: Any, right: Any) -> Any:
    return jnp.einsum(formula, left.astype("float32"), right.astype("float32"))
