"""Turns a jaxpr into a `Block`. With `equations`, this is the only file that knows how JAX versions differ.

Calls of every kind are opened, also those with a derivative rule of their own, because a rewritten program is never
differentiated: `replay` takes the derivative of the original.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from hloscope.fixes.jax.ir import expansions
from hloscope.fixes.jax.ir.equations import has_effects, is_high_level, lowered
from hloscope.fixes.jax.ir.maps import with_maps_joined
from hloscope.fixes.jax.ir.program import Block, Cond, Mapped, Op, Primitive, Scan, Site, Value, While, barrier, spliced
from hloscope.frameworks.identify import FRAMEWORKS
from hloscope.runtime.jax.private.functions import as_in_shard_map

_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2")

_Translated = tuple[list[Op], Sequence[Value]]
"""The ops that stand for one equation, and the values of its results."""


def block_of(jaxpr: Any, *, is_backward: bool = False, opened: Sequence[bool] = ()) -> Block:
    """`opened` says of each constant whether it becomes an input, before the others."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    inputs = [*itertools.compress(jaxpr.constvars, opened), *jaxpr.invars]
    values = {var: Value(var.aval, constant) for var, constant in zip(jaxpr.constvars, constants, strict=True)}
    values |= {var: Value(var.aval) for var in inputs}

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    ops: list[Op] = []
    for equation in jaxpr.eqns:
        names = str(equation.source_info.name_stack)  # an imported program has its own framework's
        is_marked = any(framework.is_backward(names) for framework in FRAMEWORKS)
        with equation.ctx.manager:
            site = Site(equation.source_info, jax.sharding.get_abstract_mesh(), is_backward or is_marked)
        made, outputs = _translated(equation, tuple(map(read, equation.invars)), site)
        ops += made
        values.update(zip(equation.outvars, outputs, strict=True))
    return with_maps_joined(Block(tuple(map(read, inputs)), tuple(ops), tuple(map(read, jaxpr.outvars))).pruned())


def traced(function: Callable[..., Sequence[Any]], inputs: Sequence[Value], site: Site) -> _Translated:
    """Gives the ops of a little JAX code, as if they stood at `site`."""
    avals = [value.aval for value in inputs]
    with jax.sharding.use_abstract_mesh(site.mesh), as_in_shard_map(site.mesh, avals):
        jaxpr = jax.make_jaxpr(function)(*avals)
    return spliced(block_of(jaxpr), inputs, site)


def _translated(equation: Any, inputs: tuple[Value, ...], site: Site) -> _Translated:
    name, params = equation.primitive.name, equation.params
    outputs = tuple(Value(var.aval) for var in equation.outvars)
    whole: _Translated = [Primitive(inputs, outputs, site, equation, False)], outputs

    def nested(jaxpr: Any) -> Block:
        return block_of(jaxpr, is_backward=site.is_backward)

    if _has_own_context(equation, site) or _constrains_placement(params):
        pass
    elif name in _CALLS:
        return _called(nested(params.get("jaxpr") or params["call_jaxpr"]), params, inputs, site)
    elif name == "custom_linear_solve":  # its inputs are the constants of four functions, and the right-hand side
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        return spliced(
            nested(params["jaxprs"].solve), [*inputs[first : first + lengths.solve], *inputs[sum(lengths) :]], site
        )
    elif name == "scan":
        shape = (*_scan_counts(params), params["length"], params["reverse"], params["unroll"])
        return [Scan(inputs, outputs, site, nested(params["jaxpr"]), *shape)], outputs
    elif name == "cond":
        branches = tuple(map(nested, params["branches"]))
        return [Cond(inputs, outputs, site, branches, params.get("branches_platforms"))], outputs
    elif name == "while":
        loop = While(inputs, outputs, site, nested(params["cond_jaxpr"]), nested(params["body_jaxpr"]))
        if not loop.test.outputs[0].shape:
            return [loop], outputs
        if not loop.has_effects:
            return [_with_finished_entries_kept(loop)], outputs
    elif name == "shard_map":
        options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
        options["axis_names"] = params.get("newly_manual_axes", params.get("manual_axes"))
        return [Mapped(inputs, outputs, site, nested(params["jaxpr"]), options)], outputs
    elif name == "optimization_barrier" and all(value.is_array and not value.is_constant for value in inputs):
        stand_ins: dict[Value, Value] = {}
        return barrier(inputs, site, stand_ins), [stand_ins[value] for value in inputs]
    elif is_high_level(equation) and all(value.is_array for value in (*inputs, *outputs)):
        return spliced(nested(lowered(equation)), inputs, site)
    elif expansion := expansions.expansion_of(equation):
        return traced(expansion, inputs, site)
    return ([Primitive(inputs, outputs, site, equation, True)], outputs) if has_effects(equation) else whole


def _called(body: Block, params: dict[str, Any], inputs: tuple[Value, ...], site: Site) -> _Translated:
    """The backward half of a `jax.checkpoint` starts with a barrier, as it does when JAX lowers it."""
    held = params.get("differentiated", False) and params["prevent_cse"]
    stand_ins: dict[Value, Value] = {}
    fence = barrier(
        itertools.compress(inputs, held if isinstance(held, tuple) else [held] * len(inputs)), site, stand_ins
    )
    ops, results = spliced(body, [stand_ins.get(value, value) for value in inputs], site)
    return fence + ops, results


def _with_finished_entries_kept(loop: While) -> While:
    """Spells out what JAX does for a loop under `vmap`: the body computes the test again, and selects by it."""
    count = len(loop.outputs)
    for_test, state = [value.twin() for value in loop.test.inputs[:-count]], loop.body.inputs[-count:]
    tested, (goes_on,) = spliced(loop.test, [*for_test, *state])

    def kept(goes_on: Any, *values: Any) -> list[Any]:
        spread = functools.partial(lax.broadcast_in_dim, goes_on, broadcast_dimensions=range(goes_on.ndim))
        return [
            lax.select(spread(old.shape), new, old) for new, old in zip(values[:count], values[count:], strict=True)
        ]

    selects, outputs = traced(kept, [goes_on, *loop.body.outputs, *state], loop.site)
    body = Block((*for_test, *loop.body.inputs), (*loop.body.ops, *tested, *selects), tuple(outputs))
    return While((*loop.inputs[: len(for_test)], *loop.inputs), loop.outputs, loop.site, loop.test, body)


def _has_own_context(equation: Any, site: Site) -> bool:
    """This holds under `compute_on`, for instance. Only the equation can restore that, so it is kept whole."""
    with jax.sharding.use_abstract_mesh(site.mesh):
        plain = core.new_jaxpr_eqn([], [], equation.primitive, {}, core.no_effects, equation.source_info).ctx
    return bool(equation.ctx != plain)


def _constrains_placement(params: dict[str, Any]) -> bool:
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    return any(isinstance(each, jax.sharding.Sharding) for each in shardings) or any(layouts)


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)
