"""Computes the values of a program that depend on none of its arguments, such as a scale or a causal mask."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy

from hloscope.fixes.jax.attention.layouts import moves_entries
from hloscope.fixes.jax.attention.on_rows import ENTRY_BY_ENTRY
from hloscope.fixes.jax.ir.program import Block, Cond, Function, Mapped, Op, Scan, Value
from hloscope.fixes.jax.ir.running import run
from hloscope.fixes.jax.rewrites.recompute import ops_making
from hloscope.runtime.threads import outside_blocks

_LONGEST_WAY_TO_MASK = 10
"""At most this many ops lie between a boolean and the mask that is made of it."""


def _unplaced(op: Op) -> Op:
    """A constant is computed on one device."""
    if op.name in ("pvary", "reshard", "sharding_constraint"):
        return Function(op.inputs, op.outputs, op.site, op.name, lambda operand: operand)
    return op


@dataclass(frozen=True)
class Scope:
    """A block, with the values around it that its inputs stand for on every trip."""

    block: Block
    outer: Scope | None = None
    given: Mapping[Value, Value] = field(default_factory=dict)

    def inside(self, op: Op, block: Block) -> Scope:
        fixed = (
            op.inputs[: op.constant_count] if isinstance(op, Scan) else op.inputs[1:] if isinstance(op, Cond) else ()
        )
        pairs = zip(block.inputs, op.inputs if isinstance(op, Mapped) else fixed, strict=False)
        return Scope(block, self, {own: value for own, value in pairs if own.shape == value.shape})

    def _maker_of(self, value: Value) -> Callable[[], Any] | None:
        ops = ops_making(self.block.ops, [value])
        read = {value, *(each for op in ops for each in op.inputs)}
        inputs = tuple(each for each in self.block.inputs if each in read)
        if any(op.has_effects for op in ops) or any(each not in self.given for each in inputs):
            return None
        makers = [self.outer and self.outer._maker_of(self.given[each]) for each in inputs]
        if None in makers:
            return None
        plain = Block(inputs, tuple(map(_unplaced, ops)), (value,))
        return lambda: run(plain, *(make() for make in makers if make))[0]

    def computed(self, value: Value, summary: Callable[[Any], Any]) -> Any:
        """Gives `summary` of the value, or None if that depends on an argument. A large value is never stored."""
        if (make := self._maker_of(value)) is None:
            return None
        cpu, no_mesh = jax.devices("cpu")[0], jax.sharding.AbstractMesh((), ())
        try:
            with (
                outside_blocks(),
                jax.core.eval_context(),
                jax.default_device(cpu),
                jax.sharding.use_abstract_mesh(no_mesh),
            ):
                return jax.device_get(jax.jit(lambda: summary(make()))())
        except (ValueError, NameError, jax.errors.JaxRuntimeError):  # it needs a mesh, or a device's place in one
            return None

    def levels(self, value: Value, depth: int = _LONGEST_WAY_TO_MASK) -> frozenset[float] | None:
        """Gives every number that an entry can be, if the value is made of booleans and scalars, and else None."""
        if value.aval.dtype == bool:
            return frozenset((0.0, 1.0))
        if value.is_constant:
            return frozenset(map(float, numpy.ravel(value.constant))) if value.size == 1 else None
        if self.outer and value in self.given:
            return self.outer.levels(self.given[value], depth)
        op = self.block.makers.get(value)
        if op is None or not depth or not (moves_entries(op) or op.name in ENTRY_BY_ENTRY):
            return None
        operands = [own for each in op.inputs if (own := self.levels(each, depth - 1))]
        if len(operands) < len(op.inputs):
            return None
        if moves_entries(op):
            return operands[0]
        with numpy.errstate(all="ignore"):
            results = ENTRY_BY_ENTRY[op.name](op, *numpy.meshgrid(*map(list, operands)))
        return frozenset(map(float, numpy.ravel(results)))
