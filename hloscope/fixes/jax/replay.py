"""A function that traces the user's, rewrites the trace, and runs that in its place."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives

from hloscope.fixes.jax.ir.labels import labelled
from hloscope.fixes.jax.ir.program import Block, Value
from hloscope.fixes.jax.ir.running import run
from hloscope.fixes.jax.ir.ties import with_ties_joined
from hloscope.fixes.jax.ir.tracing import block_of
from hloscope.model.errors import HloscopeError
from hloscope.runtime.jax.private.functions import is_differentiating

_EFFECTS_IN_A_RULE = {"DebugEffect", "OrderedDebugEffect", "NamedAxisEffect"}
"""JAX allows no other effects inside a function with a derivative rule of its own."""


def rewriting(function: Callable[..., Any], rewrite: Callable[[Block], Block]) -> Callable[..., Any]:
    """Each call traces `function` anew, as `jax.jit` would for new shapes, so no stale program can run.

    The trace closes over the arguments, so what is static stays static.
    """

    @functools.wraps(function, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        if is_differentiating():
            return function(*args, **kwargs)
        returned: list[_Split] = []

        def arrays() -> list[Any]:
            # An NNX variable belongs to the trace in which its tree was built.
            own_args, own_kwargs = jax.tree.map(lambda leaf: leaf, (args, kwargs))
            returned.append(_Split(function(*own_args, **own_kwargs)))
            return returned[0].arrays

        jaxpr = jax.make_jaxpr(arrays)()
        try:
            return returned[0].with_arrays(_run_rewritten(jaxpr, rewrite))
        except HloscopeError:
            raise
        except Exception as error:
            raise HloscopeError(
                f"the edits do not apply to these arguments ({first_line(error)}). Call shrink() again with them."
            ) from error

    return rewritten


def _run_rewritten(jaxpr: Any, rewrite: Callable[[Block], Block]) -> Sequence[Any]:
    """Whoever differentiates the result gets the original's derivative, and then only the original runs.

    The rewritten ops would not do. They have lost their own rules, such as that of `relu` at zero, and a loop over
    parts would share a maximum's gradient unevenly among ties.
    """
    is_given = [isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts]
    original = labelled(block_of(jaxpr, opened=is_given).rewritten(with_ties_joined))
    edited = rewrite(original)
    fixed = [None if given else constant for constant, given in zip(jaxpr.consts, is_given, strict=True)]
    positions, inner = list(itertools.compress(itertools.count(), is_given)), jaxpr.jaxpr

    def function(*arguments: Any) -> list[Any]:
        return list(map(_as_typed, run(edited, *arguments), original.outputs))

    def derivative(primals: Any, tangents: Any) -> Any:
        given = dict(zip(positions, primals, strict=True))
        moving = {at: t for at, t in zip(positions, tangents, strict=True) if not isinstance(t, SymbolicZero)}

        def of_moving(moved: dict[int, Any]) -> Any:
            return jax.core.eval_jaxpr(inner, [(given | moved).get(at, own) for at, own in enumerate(fixed)])

        return jax.jvp(of_moving, ({at: given[at] for at in moving},), (moving,))

    arguments = list(itertools.compress(jaxpr.consts, is_given))
    if {type(effect).__name__ for effect in jaxpr.effects} - _EFFECTS_IN_A_RULE:
        return _refusing_derivatives(function(*_refusing_derivatives(arguments)))
    with_rule = jax.custom_jvp(function)
    with_rule.defjvp(derivative, symbolic_zeros=True)
    return list(with_rule(*arguments))


def _refusing_derivatives(values: Sequence[Any]) -> list[Any]:
    def refuse(*_: Any) -> Any:
        raise HloscopeError(
            "a shrunk function with refs or io_callback cannot be differentiated from outside another jit or a loop. "
            "Differentiate it directly, or shrink the function that takes the gradient."
        )

    same = jax.custom_jvp(lambda value: value)
    same.defjvp(refuse)
    return [value if isinstance(value, jax.Ref) else same(value) for value in values]


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _as_typed(result: Any, original: Value) -> Any:
    """A loop's result is never weakly typed, and a caller's next step would be compiled anew for that."""
    wanted, found = original.aval, jax.typeof(result)
    if original.is_array and not any(wanted.sharding.spec) and not any(found.sharding.spec):
        found = found.update(sharding=wanted.sharding)  # a constraint leaves its mesh in the type, which places nothing
    if not original.is_array or found == wanted:
        return result
    if found.update(weak_type=wanted.weak_type) != wanted:
        raise TypeError(f"a result would be {found.str_short()} in place of {wanted.str_short()}")
    convert = primitives.convert_element_type_p
    return convert.bind(result, new_dtype=wanted.dtype, weak_type=wanted.weak_type, sharding=None)


class _Split:
    """A tree's arrays, apart from its other leaves."""

    def __init__(self, tree: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(tree)
        self._positions = [at for at, leaf in enumerate(self._leaves) if isinstance(leaf, (jax.Array, jax.core.Tracer))]
        self.arrays = [self._leaves[at] for at in self._positions]

    def with_arrays(self, arrays: Sequence[Any]) -> Any:
        replaced = dict(zip(self._positions, arrays, strict=True))
        return self._structure.unflatten([replaced.get(at, leaf) for at, leaf in enumerate(self._leaves)])
