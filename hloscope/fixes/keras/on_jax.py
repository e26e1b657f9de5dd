"""Recomputes a region on JAX.

The region becomes a function with a custom gradient, which keeps only its inputs and runs it again behind a barrier.
`jax.checkpoint` does the same, except on a CPU up to JAX 0.10. There XLA drops the barrier and merges the two passes,
unless it gets an option that Keras has no way to pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hloscope.analysis.shrinkable import OLDEST_JAX
from hloscope.fixes.keras.scopes import Scope

_KEEPS_BARRIERS_ON_CPU = (0, 11)


def is_tracing(arguments: Sequence[Any]) -> bool:
    return any(isinstance(argument, jax.core.Tracer) for argument in arguments)


def new_scope() -> Scope:
    return Scope()


def recomputed(function: Callable[[], list[Any]], scope: Scope) -> list[Any] | str:
    """Traces `function` once, and gives results whose gradient runs it again, or the reason why it must not."""
    closed = jax.make_jaxpr(function)()
    if _has_effects(closed.jaxpr):
        return "it prints or calls back, which would happen twice"
    is_traced = [isinstance(each, jax.core.Tracer) for each in closed.consts]
    inputs = [each for each, traced in zip(closed.consts, is_traced, strict=True) if traced]

    def run(*inputs: Any) -> list[Any]:
        given = iter(inputs)
        consts = [next(given) if traced else each for each, traced in zip(closed.consts, is_traced, strict=True)]
        return list(jax.core.eval_jaxpr(closed.jaxpr, consts))

    is_held = [id(each) not in scope.weights for each in inputs]

    def backward(inputs: Sequence[Any], cotangents: list[Any]) -> Any:
        held = _after([each for each, wanted in zip(inputs, is_held, strict=True) if wanted], cotangents)
        late = [held.pop(0) if wanted else each for each, wanted in zip(inputs, is_held, strict=True)]
        return jax.vjp(run, *late)[1](cotangents)

    region = jax.custom_vjp(run)
    region.defvjp(lambda *inputs: (run(*inputs), inputs), backward)
    return list(region(*inputs))


def _has_effects(jaxpr: Any) -> bool:
    """Keras also runs on versions of JAX too old for the walk over equations. Their jaxprs print every body."""
    if jax.__version_info__ < OLDEST_JAX:
        return bool(jaxpr.effects) or "pure_callback[" in str(jaxpr)
    from hloscope.fixes.jax.ir.equations import has_effects

    return any(map(has_effects, jaxpr.eqns))


def _after(values: list[Any], cotangents: list[Any]) -> list[Any]:
    """Gives the same values, which XLA cannot use before the cotangents exist. It changes `cotangents` in place."""
    real = [at for at, each in enumerate(cotangents) if each.dtype != jax.dtypes.float0 and each.size]
    if not real:
        return values
    values, barred = jax.lax.optimization_barrier((values, [cotangents[at] for at in real]))
    for at, each in zip(real, barred, strict=True):
        cotangents[at] = each
    if jax.__version_info__ >= _KEEPS_BARRIERS_ON_CPU:
        return values
    return list(jax.lax.platform_dependent(values, barred, cpu=_tied, default=lambda values, _: values))


def _tied(values: list[Any], cotangents: list[Any]) -> list[Any]:
    """Selects on a condition that holds for any number, NaN included, which XLA does not know."""
    first = sum(each.ravel()[0].astype(jnp.float32) for each in cotangents)
    always = ~(jnp.abs(first) < -1)
    return [jnp.where(always, each, jnp.zeros_like(each)) for each in values]
