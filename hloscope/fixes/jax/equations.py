"""Applies one equation of a jaxpr, and finds the effects inside it, also those that JAX does not declare."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

_ONE_EQUATION = core.DebugInfo("hloscope", "one equation", None, None)


def bind(equation: Any, *arguments: Any) -> Sequence[Any]:
    """This goes through a jaxpr of its own, since the way to bind a primitive's parameters changes between versions."""
    variables = [core.Var(atom.aval) for atom in equation.invars]
    equations = [equation.replace(invars=variables)]
    jaxpr = core.Jaxpr([], variables, equation.outvars, equations, core.no_effects, _ONE_EQUATION)
    results: Sequence[Any] = jax.core.eval_jaxpr(jaxpr, [], *arguments)
    return results


def has_effects(equation: Any) -> bool:
    return bool(equation.effects) or any(effects_in(equation))


def effects_in(equation: Any) -> Iterator[str]:
    """The name of each primitive, at any depth, that must run just as often as it does.

    JAX takes `pure_callback` and `rng_uniform` for pure. But the first runs the user's Python, and the second draws
    other numbers each time.
    """
    inner = [each for jaxpr in _bodies(equation) for each in jaxpr.eqns]
    if "callback" in equation.params or equation.primitive.name == "rng_uniform" or (equation.effects and not inner):
        yield equation.primitive.name
    for each in inner:
        yield from effects_in(each)


def _bodies(equation: Any) -> list[Any]:
    """A high-level primitive, such as a checkpoint under `jax_remat3`, shows its body only once it is lowered."""
    types = [atom.aval for atom in equation.invars]
    if not equation.primitive.is_high(*types, **equation.params):
        return list(core.jaxprs_in_params(equation.params))
    with equation.ctx.manager:
        return [jax.jit(functools.partial(bind, equation)).trace(*types).lojax.jaxpr]
