"""From a jaxpr to a `Block`, and from a `Block` back to JAX's ops. Only this file knows how JAX versions differ."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from hloscope.fixes.jax.equations import bind
from hloscope.fixes.jax.program import (
    Barrier,
    Block,
    Cond,
    Function,
    Joined,
    Op,
    Primitive,
    Scan,
    Site,
    Value,
    While,
    barrier,
    spliced,
)
from hloscope.frameworks.base import JAX
from hloscope.frameworks.identify import framework_named
from hloscope.frameworks.locator import is_library

_PLAIN_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr")


def block_of(jaxpr: Any, *, is_backward: bool = False, opened: Sequence[bool] = ()) -> Block:
    """Plain calls are inlined. An op with a derivative rule of its own stays one op, so that the rule survives.

    `opened` says of each constant whether it becomes an input, before the others.
    """
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    inputs = [*itertools.compress(jaxpr.constvars, opened), *jaxpr.invars]
    values = {var: Value(var.aval, constant) for var, constant in zip(jaxpr.constvars, constants, strict=True)}
    values |= {var: Value(var.aval) for var in inputs}

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    ops: list[Op] = []
    for equation in jaxpr.eqns:
        is_marked = framework_named(JAX).is_backward(str(equation.source_info.name_stack))
        site = Site(equation.source_info, is_backward or is_marked)
        made, outputs = _translated(equation, tuple(map(read, equation.invars)), site)
        ops += made
        values.update(zip(equation.outvars, outputs, strict=True))
    return Block(tuple(map(read, inputs)), tuple(ops), tuple(map(read, jaxpr.outvars))).pruned()


def _translated(equation: Any, inputs: tuple[Value, ...], site: Site) -> tuple[list[Op], Sequence[Value]]:
    name, params = equation.primitive.name, equation.params
    outputs = tuple(Value(var.aval) for var in equation.outvars)
    if _has_own_context(equation):
        return [Primitive(inputs, outputs, site, equation)], outputs
    if name in _PLAIN_CALLS and not _constrains_placement(params):
        return spliced(
            block_of(params.get("jaxpr") or params["call_jaxpr"], is_backward=site.is_backward), inputs, site
        )
    if name == "remat2" and params["differentiated"] and isinstance(params["prevent_cse"], bool):
        return _recomputed(params, inputs, site)
    return [_op(equation, inputs, outputs, site)], outputs


def _recomputed(params: dict[str, Any], inputs: tuple[Value, ...], site: Site) -> tuple[list[Op], Sequence[Value]]:
    """The backward half of a `jax.checkpoint`, as JAX would lower it."""
    stand_ins: dict[Value, Value] = {}
    fence: list[Op] = [barrier(inputs, site, stand_ins)] if params["prevent_cse"] else []
    body = block_of(params["jaxpr"], is_backward=site.is_backward)
    ops, results = spliced(body, [stand_ins.get(value, value) for value in inputs], site)
    return fence + ops, results


def _has_own_context(equation: Any) -> bool:
    """As under `compute_on` or another mesh. Only the equation holds that, so a call or a loop is kept whole."""
    current = core.new_jaxpr_eqn([], [], equation.primitive, {}, core.no_effects, equation.source_info).ctx
    return bool(equation.ctx != current)


def _constrains_placement(params: dict[str, Any]) -> bool:
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    return any(isinstance(each, jax.sharding.Sharding) for each in shardings) or any(layouts)


def _op(equation: Any, inputs: tuple[Value, ...], outputs: tuple[Value, ...], site: Site) -> Op:
    name, params = equation.primitive.name, equation.params

    def nested(jaxpr: Any) -> Block:
        return block_of(jaxpr, is_backward=site.is_backward)

    if name == "scan":
        counts = _scan_counts(params)
        return Scan(
            inputs,
            outputs,
            site,
            nested(params["jaxpr"]),
            *counts,
            params["length"],
            params["reverse"],
            params["unroll"],
        )
    if name == "cond":
        return Cond(inputs, outputs, site, tuple(map(nested, params["branches"])), params.get("branches_platforms"))
    if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:  # under vmap, each example has its own test
        return While(inputs, outputs, site, nested(params["cond_jaxpr"]), nested(params["body_jaxpr"]))
    if name == "optimization_barrier":
        return Barrier(inputs, outputs, site)
    is_jaxs_own = name == "custom_jvp_call" and is_library(
        params["call_jaxpr"].jaxpr.debug_info.func_filename or "user"
    )
    return Primitive(inputs, outputs, site, equation, nested(params["call_jaxpr"]) if is_jaxs_own else None)


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def run(block: Block, *arguments: Any) -> list[Any]:
    """Applies the block's ops, to tracers or to arrays."""
    held = dict(zip(block.inputs, arguments, strict=True))

    def read(value: Value) -> Any:
        return value.constant if value.is_constant else held[value]

    for op in block.ops:
        held.update(zip(op.outputs, apply(op, list(map(read, op.inputs))), strict=True))
    return list(map(read, block.outputs))


def apply(op: Op, arguments: list[Any]) -> Sequence[Any]:
    """Under the op's own name and source line, so that the rewritten program is explained as well as the original."""
    if isinstance(op, Joined):  # its ops bring their own
        return run(op.body, *arguments)
    name_stack = source_info_util.current_name_stack() + op.site.info.name_stack
    with source_info_util.user_context(op.site.info.traceback, name_stack=name_stack):
        return _apply(op, arguments)


def with_params(op: Primitive, **changes: Any) -> Primitive:
    return replace(op, equation=op.equation.replace(params={**op.params, **changes}))


@singledispatch
def _apply(op: Op, arguments: list[Any]) -> Sequence[Any]:
    raise NotImplementedError(op.name)


@_apply.register
def _primitive(op: Primitive, arguments: list[Any]) -> Sequence[Any]:
    unnamed = op.site.info.replace(name_stack=source_info_util.new_name_stack())
    return bind(op.equation.replace(source_info=unnamed), *arguments)


@_apply.register
def _scan(op: Scan, arguments: list[Any]) -> Sequence[Any]:
    first_stacked = op.constant_count + op.carry_count
    constants = arguments[: op.constant_count]

    def body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(op.body, *constants, *carry, *slices)
        return results[: op.carry_count], results[op.carry_count :]

    initial, stacks = arguments[op.constant_count : first_stacked], arguments[first_stacked:]
    carry, ys = lax.scan(body, initial, stacks, length=op.length, reverse=op.is_reversed, unroll=op.unroll)
    return [*carry, *ys]


@_apply.register
def _cond(op: Cond, arguments: list[Any]) -> Sequence[Any]:
    branches = [lambda block=block: run(block, *arguments[1:]) for block in op.branches]
    if op.platforms is None:
        return list(lax.switch(arguments[0], branches))
    pairs = zip(op.platforms, branches, strict=True)
    return list(lax.platform_dependent(**{name: branch for names, branch in pairs for name in names or ["default"]}))


@_apply.register
def _while(op: While, arguments: list[Any]) -> Sequence[Any]:
    first_state = len(arguments) - len(op.outputs)
    for_test = arguments[: len(op.test.inputs) - len(op.outputs)]
    for_body = arguments[len(for_test) : first_state]
    results: Sequence[Any] = lax.while_loop(
        lambda state: run(op.test, *for_test, *state)[0],
        lambda state: run(op.body, *for_body, *state),
        arguments[first_state:],
    )
    return results


@_apply.register
def _barrier(op: Barrier, arguments: list[Any]) -> Sequence[Any]:
    results: Sequence[Any] = lax.optimization_barrier(arguments) if arguments else []
    return results


@_apply.register
def _function(op: Function, arguments: list[Any]) -> Sequence[Any]:
    return op.function(*arguments)
