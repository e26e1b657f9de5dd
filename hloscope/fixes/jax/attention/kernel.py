"""Attention and its gradient as two ops of a rewritten program. They become cuDNN's kernels when the program is run.

Until then they are primitives of their own, so that later edits can repeat them or give them a part of the batch.
Queries are [batch, rows, heads, depth], and keys and values may have fewer heads. A mask and a bias are
[batch, heads, rows, keys], where the first two may be one. The forward op also gives each row's logsumexp.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from hloscope.fixes.jax.attention import plain_form
from hloscope.fixes.jax.attention.plain_form import Settings

FORWARD, BACKWARD = "fused_attention", "fused_attention_gradient"
_CUDNN_FORWARD = "dot_product_attention_fwd_wrapper"


def _statistics(query: Any) -> Any:
    batch, rows, heads, _ = query.shape
    spec = (*query.sharding.spec, None, None, None)
    sharding = query.sharding.update(spec=jax.sharding.PartitionSpec(spec[0], spec[2], spec[1]))
    return query.update(shape=(batch, heads, rows), dtype=jnp.dtype("float32"), sharding=sharding)


_forward_p, _backward_p = core.Primitive(FORWARD), core.Primitive(BACKWARD)
_forward_p.multiple_results = _backward_p.multiple_results = True
_forward_p.def_abstract_eval(lambda query, *rest, settings: (query, _statistics(query)))
_backward_p.def_abstract_eval(lambda query, key, value, *rest, settings: (query, key, value))


def attend(settings: Settings, query: Any, key: Any, value: Any, *extras: Any) -> Any:
    """`extras` are the mask and then the bias, where `settings` has them. They get no gradient."""

    def forward(*operands: Any) -> tuple[Any, Any]:
        result, statistics = _forward_p.bind(*operands, settings=settings)
        return result, (*operands, result, statistics)

    def backward(saved: Any, cotangent: Any) -> tuple[Any, ...]:
        return (*_backward_p.bind(*saved, cotangent, settings=settings), *[None] * len(extras))

    function = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    function.defvjp(forward, backward)
    return function(query, key, value, *extras)


def emitted(name: str, settings: Settings, operands: Sequence[Any], cut: Callable[..., Any]) -> Sequence[Any]:
    """Runs one of the two ops. `cut` is `running._cut_at`. Off a GPU, plain ops compute the same."""
    plain = plain_form.forward if name == FORWARD else plain_form.backward
    if jax.default_backend() != "gpu" and not _can_trace_cudnn():
        return plain(settings, *operands)
    count = 3 + settings.has_mask + settings.has_bias

    def whole(*operands: Any) -> Any:
        mask, bias = settings.mask_and_bias(operands[3:count])
        is_windowed = settings.window is not None and settings.window < operands[1].shape[1]
        options = {"local_window_size": ((settings.window or 0) - 1, 0)} if is_windowed else {}

        def cudnn(*arrays: Any) -> Any:
            return jax.nn.dot_product_attention(
                *arrays,
                bias,
                mask,
                scale=settings.scale,
                is_causal=settings.window is not None,
                implementation="cudnn",
                **options,
            )

        return jax.vjp(cudnn, *operands[:3])[1](operands[-1])

    first_half, second_half = cut(whole, [*operands[:count], operands[0]], _CUDNN_FORWARD)
    results: Sequence[Any] = lax.platform_dependent(
        *operands,
        cuda=lambda *same: tuple(
            first_half(*same, same[0]) if name == FORWARD else second_half(*same[:count], same[-1], *same[count:-1])
        ),
        default=lambda *same: tuple(plain(settings, *same)),
    )
    return results


def _can_trace_cudnn() -> bool:
    """Without a GPU that is possible only for a target. Which error JAX raises otherwise depends on its version."""
    small = jax.ShapeDtypeStruct((1, 64, 1, 64), "bfloat16")
    try:
        jax.eval_shape(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"), small)
    except Exception:
        return False
    return True
