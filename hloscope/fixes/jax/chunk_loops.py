"""Turns each pass of a region into a loop over the parts of its axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax

from hloscope.fixes.jax.axes import summing_type
from hloscope.fixes.jax.derivatives import with_derivative_of
from hloscope.fixes.jax.nested_axes import apply_to_part, unnamed
from hloscope.fixes.jax.program import Block, Function, Op, Value
from hloscope.fixes.jax.regions import Region
from hloscope.fixes.jax.tracing import apply

_EXTREMES = {"max": lax.max, "min": lax.min}


def in_chunks(region: Region, chunks: int) -> Block:
    """Ops keep their order but for waiting for the passes that they need."""
    block, passes = region.block, region.passes
    kept = region.whole | _handed_to_later_passes(region)
    ops: list[Op] = []
    pending = [op for op in block.ops if op not in region.axes]
    for number in sorted({passes[op] for op in region.axes}):
        results = [v for op in block.ops if op in region.axes and passes[op] == number for v in op.outputs if v in kept]
        if results:
            loop = _Loop(region, _ops_for(region, results, kept), results, -(-region.length // chunks)).op()
            ready = _ready_before(pending, loop, region, number)
            ops += [*(op for op in pending if op in ready), loop]
            pending = [op for op in pending if op not in ready]
    return block.with_ops([*ops, *pending]).pruned()


def _ready_before(pending: list[Op], loop: Op, region: Region, number: int) -> set[Op]:
    """What the loop reads, and what came before it anyway. The rest can wait, and then its results are not held."""
    needed, ready = set(loop.inputs), set[Op]()
    for op in reversed(pending):
        if region.passes[op] <= number and (ready or not needed.isdisjoint(op.outputs)):
            ready.add(op)
    return ready


def _handed_to_later_passes(region: Region) -> set[Value]:
    """Small values are stored between passes. Large ones are made again."""
    makers, passes = region.block.makers, region.passes
    read = ((op, value) for op in region.axes for value in op.inputs if makers.get(value) in region.axes)
    return {
        value for op, value in read if value not in region.large and _may_run_later(region, op, passes[makers[value]])
    }


def _may_run_later(region: Region, op: Op, number: int) -> bool:
    return region.passes[op] > number or (region.pass_count > 1 and not region.large.isdisjoint(op.outputs))


def _ops_for(region: Region, results: list[Value], kept: set[Value]) -> list[Op]:
    makers = region.block.makers
    own_pass = region.passes[makers[results[0]]]
    needed, ops = set(results), []
    for op in reversed(region.block.ops):
        if op in region.axes and not needed.isdisjoint(op.outputs):
            ops.append(op)
            parts = (value for number, value in enumerate(op.inputs) if region.is_part(op, number))
            needed.update(v for v in parts if v not in kept or region.passes[makers[v]] == own_pass)
    return ops[::-1]


@dataclass(frozen=True)
class _Loop:
    region: Region
    ops: list[Op]
    results: list[Value]
    size: int
    """Of a part. The last one may be smaller."""

    def op(self) -> Function:
        made = {value for op in self.ops for value in op.outputs}
        read = (
            value
            for op in self.ops
            for number, value in enumerate(op.inputs)
            if value not in made or not self.region.is_part(op, number)
        )
        inputs = tuple(dict.fromkeys(op.inputs[0] if (op := self._transposing(v)) else v for v in read))

        def in_parts(*arrays: Any) -> Sequence[Any]:
            return self._run(dict(zip(inputs, arrays, strict=True)))

        def at_once(*arrays: Any) -> Sequence[Any]:
            whole = self._parts(dict(zip(inputs, arrays, strict=True)), 0, self.region.length)
            return [_as_type_of(value, whole[value]) for value in self.results]

        return Function(inputs, tuple(self.results), unnamed(self.ops[-1].site), with_derivative_of(at_once, in_parts))

    def _transposing(self, value: Value) -> Op | None:
        """XLA folds a transpose into the matmul that reads it only inside the loop. Outside, it would be stored."""
        maker = self.region.block.makers.get(value)
        return maker if maker and maker.name == "transpose" and maker not in self.region.axes else None

    def _whole(self, given: dict[Value, Any], value: Value) -> Any:
        op = self._transposing(value)
        return apply(op, [given[op.inputs[0]]])[0] if op else given[value]

    def _run(self, given: dict[Value, Any]) -> Sequence[Any]:
        count, rest = divmod(self.region.length, self.size)
        totals = lax.fori_loop(
            0,
            count,
            lambda trip, totals: self._add(given, totals, trip * self.size, self.size),
            list(map(self._empty, self.results)),
        )
        if rest:
            totals = self._add(given, totals, count * self.size, rest)
        return list(map(_as_type_of, self.results, totals))

    def _combine(self, value: Value) -> str | None:
        return self.region.axes[self.region.block.makers[value]].combine

    def _empty(self, value: Value) -> Any:
        """With explicit sharding, a loop's state must be sharded as its parts are."""
        dtype = summing_type(value.aval.dtype) if self._combine(value) == "add" else value.aval.dtype
        sharding = value.aval.sharding
        return lax.full(value.shape, 0, dtype, sharding=sharding if any(sharding.spec.partitions) else None)

    def _add(self, given: dict[Value, Any], totals: list[Any], start: Any, size: int) -> list[Any]:
        parts = self._parts(given, start, size)
        updated = []
        for value, total in zip(self.results, totals, strict=True):
            part = lax.convert_element_type(parts[value], total.dtype)
            if (combine := self._combine(value)) == "add":
                updated.append(total + part)
            elif combine:  # the first part starts a maximum, since some types have no infinity
                updated.append(lax.select(start == 0, part, _EXTREMES[combine](total, part)))
            elif (position := self.region.position_in(value)) is not None:
                updated.append(lax.dynamic_update_slice_in_dim(total, part, start, position))
            else:  # such as a loop's counter, which is the same for every part
                updated.append(part)
        return updated

    def _parts(self, given: dict[Value, Any], start: Any, size: int) -> dict[Value, Any]:
        parts: dict[Value, Any] = {}
        for op in self.ops:
            axis, arguments = self.region.axes[op], []
            for number, (value, position) in enumerate(zip(op.inputs, axis.inputs, strict=True)):
                if value in parts and self.region.is_part(op, number):
                    arguments.append(parts[value])
                elif position is None:
                    arguments.append(self._whole(given, value))
                else:
                    arguments.append(lax.dynamic_slice_in_dim(self._whole(given, value), start, size, position))
            parts.update(zip(op.outputs, apply_to_part(op, axis, arguments, start, size), strict=True))
        return parts


def _as_type_of(value: Value, array: Any) -> Any:
    return array if array.dtype == value.aval.dtype else lax.convert_element_type(array, value.aval.dtype)
