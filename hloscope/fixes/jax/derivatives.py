"""Keeps a rewritten function's derivative the same as the original's.

A rewrite may open a call such as `relu` or `softplus`, and the ops inside have another derivative at zero, or none.
A loop over parts would share a maximum's gradient unevenly among ties, and would add up gradients in a narrow type.
So the derivative is always taken of the ops as they were: of the whole program, or, if its results depend on an effect
that must not run again, of each loop's own ops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from hloscope.fixes.jax.program import Block, Op, Primitive
from hloscope.fixes.jax.tracing import run

_Function = Callable[..., Sequence[Any]]


def with_rules_kept(block: Block) -> Block:
    """If the original cannot run again for its derivative, no call is offered for opening."""

    def closed(op: Op) -> Op:
        return replace(op, body=None) if isinstance(op, Primitive) else op

    return block if _without_effects(block) else block.rewritten(lambda each: each.with_ops(map(closed, each.ops)))


def run_with_rules_of(original: Block, rewritten: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    pure, edited = _without_effects(original), functools.partial(run, rewritten)
    return (edited if pure is None else with_derivative_of(functools.partial(run, pure), edited))(*arguments)


def with_derivative_of(original: _Function, edited: _Function) -> _Function:
    """A function that compiles to just what `edited` does, and whose derivative is that of `original`."""

    def derivative(primals: Any, tangents: Any) -> Any:
        given = list(primals[0])
        moving = {at: tangent for at, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)}

        def of_moving(moved: dict[int, Any]) -> list[Any]:
            return list(original(*(moved.get(at, argument) for at, argument in enumerate(given))))

        return jax.jvp(of_moving, ({at: given[at] for at in moving},), (moving,))

    def function(*arguments: Any) -> Sequence[Any]:
        handed_on = jax.custom_jvp(lambda _, results: results)
        handed_on.defjvp(derivative, symbolic_zeros=True)
        still = [lax.stop_gradient(x) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact) else x for x in arguments]
        return list(handed_on(list(arguments), list(edited(*still))))

    return function


def _without_effects(block: Block) -> Block | None:
    """The ops that the results need. None if one has an effect, or if a derivative could pass through a ref."""
    pure = block.with_ops(op for op in block.ops if not op.has_effects).pruned()
    read = {*pure.outputs, *(value for op in pure.ops for value in op.inputs)}
    needs_effect = any(op.has_effects and not read.isdisjoint(op.outputs) for op in block.ops)
    return None if needs_effect or _has_refs(block) else pure


def _has_refs(block: Block) -> bool:
    return any(not value.is_array for op in block.ops for value in op.inputs)
