"""Applies a `Block`'s ops to tracers or arrays, which turns it back into JAX's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any

import jax
import numpy
from jax import lax
from jax.extend import source_info_util

from hloscope.fixes.jax.attention import kernel
from hloscope.fixes.jax.ir import on_cpu, threefry
from hloscope.fixes.jax.ir.program import (
    Barrier,
    Block,
    Cond,
    Function,
    Joined,
    Loop,
    Mapped,
    Op,
    Primitive,
    Scan,
    Site,
    Slot,
    Split,
    Value,
    While,
)
from hloscope.fixes.jax.ir.tracing import block_of
from hloscope.frameworks.loop_names import CHUNK_LOOP
from hloscope.runtime.jax.private.functions import zeros_of


def run(block: Block, *arguments: Any) -> list[Any]:
    held = dict(zip(block.inputs, arguments, strict=True))

    def read(value: Value) -> Any:
        return value.constant if value.is_constant else held[value]

    for op in _with_barriers_joined(block.ops):
        held.update(zip(op.outputs, apply(op, list(map(read, op.inputs))), strict=True))
    return list(map(read, block.outputs))


def _with_barriers_joined(ops: Sequence[Op]) -> list[Op]:
    joined: list[Op] = []
    for op in ops:
        last = joined[-1] if joined else None
        if isinstance(op, Barrier) and isinstance(last, Barrier) and op.group is last.group:
            is_copy = op.inputs[0] in last.outputs  # a recomputed barrier may follow the one that it copies
            if not is_copy:
                joined[-1] = replace(op, inputs=last.inputs + op.inputs, outputs=last.outputs + op.outputs)
                continue
        joined.append(op)
    return joined


def apply(op: Op, arguments: list[Any]) -> Sequence[Any]:
    if isinstance(op, Joined):  # its ops bring their own sites
        return run(op.body, *arguments)
    with _at(op.site):
        return _apply(op, arguments)


@contextlib.contextmanager
def _at(site: Site) -> Iterator[None]:
    """With the op's own name and source line, the rewritten program is explained as well as the original."""
    name_stack = source_info_util.current_name_stack() + site.info.name_stack
    is_current = site.mesh.empty or site.mesh == jax.sharding.get_abstract_mesh()
    mesh = contextlib.nullcontext() if is_current else jax.sharding.use_abstract_mesh(site.mesh)
    with source_info_util.user_context(site.info.traceback, name_stack=name_stack), mesh:
        yield


@singledispatch
def _apply(op: Op, arguments: list[Any]) -> Sequence[Any]:
    raise NotImplementedError(op.name)


@_apply.register
def _primitive(op: Primitive, arguments: list[Any]) -> Sequence[Any]:
    if op.name == "threefry2x32" and op.outputs[0].size >= threefry.LEAST_ENTRIES:
        return threefry.threefry(*arguments)
    if op.name in (kernel.FORWARD, kernel.BACKWARD):
        return kernel.emitted(op.name, op.params["settings"], arguments, _cut_at)
    unnamed = op.site.info.replace(name_stack=source_info_util.new_name_stack())
    return on_cpu.respelled(op.equation.replace(source_info=unnamed), *arguments)


def _cut_at(function: Callable[..., Any], arguments: Sequence[Any], name: str) -> list[Callable[..., Any]]:
    """Traces a function, and cuts it in two at its one op of that name.

    The first half gives that op's results. The second takes them after the function's own arguments.
    """
    block = block_of(jax.make_jaxpr(function)(*arguments))
    (middle,) = (op for op in block.ops if op.name == name)
    rest = tuple(op for op in block.ops if op is not middle)
    halves = Block(block.inputs, block.ops, middle.outputs), Block(block.inputs + middle.outputs, rest, block.outputs)
    return [functools.partial(run, half.pruned()) for half in halves]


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
        lambda state: jax.numpy.any(run(op.test, *for_test, *state)[0]),
        lambda state: run(op.body, *for_body, *state),
        arguments[first_state:],
    )
    return results


@_apply.register
def _mapped(op: Mapped, arguments: list[Any]) -> Sequence[Any]:
    results: Sequence[Any] = jax.shard_map(lambda *own: tuple(run(op.body, *own)), **op.options)(*arguments)
    return results


@_apply.register
def _barrier(op: Barrier, arguments: list[Any]) -> Sequence[Any]:
    """Inside `shard_map`, a barrier makes each value vary over the mesh axes of all. So like ones get their own."""
    alike: dict[object, dict[int, Any]] = {}
    for at, argument in enumerate(arguments):
        alike.setdefault(jax.typeof(argument).manual_axis_type, {})[at] = argument
    results = {at: each for group in alike.values() for at, each in lax.optimization_barrier(group).items()}
    return [results[at] for at in range(len(arguments))]


@_apply.register
def _function(op: Function, arguments: list[Any]) -> Sequence[Any]:
    return [op.function(*arguments)]


@_apply.register
def _loop(op: Loop, arguments: list[Any]) -> Sequence[Any]:
    carried, split = op.joins.count("carry"), op.split
    count, rest = divmod(split.units, split.size)

    def with_part(body: Block, start: Any, totals: list[Any]) -> list[Any]:
        parts = run(body, start, *totals[:carried], *arguments[carried:])
        return [_joined(*each, start, split) for each in zip(op.joins, totals, parts, strict=True)]

    totals = [*arguments[:carried], *map(_empty, op.outputs[carried:], op.joins[carried:])]
    with jax.named_scope(CHUNK_LOOP):
        totals = lax.fori_loop(0, count, lambda trip, held: with_part(op.parts[0], trip * split.size, held), totals)
        if rest:
            totals = with_part(op.parts[1], count * split.size, totals)
    return [as_type(total, value.aval.dtype) for total, value in zip(totals, op.outputs, strict=True)]


def _empty(value: Value, join: Slot) -> Any:
    """Makes zeros with the value's whole type, since a loop's state must be sharded as its parts are."""
    aval = value.aval.update(weak_type=False)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        return lax.full(aval.shape, 0, aval.dtype)
    return zeros_of(aval.update(dtype=summing_type(aval.dtype)) if join == "add" else aval)


def _joined(join: Slot, total: Any, part: Any, start: Any, split: Split) -> Any:
    if join in (None, "carry"):
        return part
    part = as_type(part, total.dtype)
    if join == "add":
        return total + part
    if isinstance(join, int):
        each, at = total.shape[join] // (split.groups * split.units), join + 1 if split.groups > 1 else join
        grouped = _grouped(total, join, split), _grouped(part, join, split)
        return lax.dynamic_update_slice_in_dim(*grouped, start * each, at).reshape(total.shape)
    # The first part starts a maximum, since some types have no infinity.
    return lax.select(start == 0, part, (lax.max if join == "max" else lax.min)(total, part))


def take(split: Split, position: int, start: Any, whole: Any) -> Any:
    """Gives the part of an array that starts at the unit `start`."""
    shape, at = whole.shape, position + 1 if split.groups > 1 else position
    each = shape[position] // (split.groups * split.units)
    part = lax.dynamic_slice_in_dim(_grouped(whole, position, split), start * each, split.size * each, at)
    return part.reshape((*shape[:position], split.part_of(shape[position]), *shape[position + 1 :]))


def _grouped(array: Any, position: int, split: Split) -> Any:
    shape = array.shape
    parted = (*shape[:position], split.groups, shape[position] // split.groups, *shape[position + 1 :])
    return lax.reshape(array, parted) if split.groups > 1 else array


def summing_type(dtype: Any) -> Any:
    """Narrow floats are summed in float32 and rounded once, as they are in XLA's own products."""
    return numpy.dtype("float32") if jax.dtypes.issubdtype(dtype, numpy.floating) and dtype.itemsize < 4 else dtype


def as_type(array: Any, dtype: Any) -> Any:
    return array if jax.typeof(array).dtype == dtype else lax.convert_element_type(array, dtype)
