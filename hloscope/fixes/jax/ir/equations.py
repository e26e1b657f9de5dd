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
    return _declares_effects(equation) or any(effects_in(equation))


def _declares_effects(equation: Any) -> bool:
    """JAX also counts the use of a mesh axis as an effect, but a collective may be repeated like any other op."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def effects_in(equation: Any) -> Iterator[str]:
    """Yields the name of each primitive, at any depth, that must run just as often as it does.

    JAX takes `pure_callback` and `rng_uniform` for pure. But the first runs the user's Python, and the second draws
    other numbers each time.
    """
    inner = [each for jaxpr in _bodies(equation) for each in jaxpr.eqns]
    is_undeclared = "callback" in equation.params or equation.primitive.name == "rng_uniform"
    is_undeclared = is_undeclared or equation.params.get("has_effects") is True  # an op that was imported verbatim
    if is_undeclared or (_declares_effects(equation) and not inner):
        yield equation.primitive.name
    for each in inner:
        yield from effects_in(each)


def is_high_level(equation: Any) -> bool:
    """Such a primitive, as a checkpoint is under `jax_remat3`, shows its body only once it is lowered."""
    return bool(equation.primitive.is_high(*(atom.aval for atom in equation.invars), **equation.params))


def lowered(equation: Any) -> Any:
    """Gives a jaxpr of plain primitives that does what a high-level equation does."""
    with equation.ctx.manager:
        traced = jax.jit(functools.partial(bind, equation)).trace(*(atom.aval for atom in equation.invars))
        return traced.lojax.jaxpr


def _bodies(equation: Any) -> list[Any]:
    return [lowered(equation)] if is_high_level(equation) else list(core.jaxprs_in_params(equation.params))
