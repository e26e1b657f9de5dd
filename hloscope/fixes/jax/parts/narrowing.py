"""Makes the ops for one part of an axis: copies with smaller shapes, and the slices that feed them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy
from jax import lax

from hloscope.fixes.jax.ir.program import Block, Function, Mapped, Op, Primitive, Scan, Site, Slot, Split, Value, While
from hloscope.fixes.jax.ir.running import as_type, summing_type, take
from hloscope.fixes.jax.parts.axes import ON_KEYS, Axis
from hloscope.fixes.jax.parts.indexed import on_indexed_part
from hloscope.fixes.jax.parts.nested_axes import ports

_SIZES = ("shape", "new_sizes", "limit_indices")
"""These parameters have an entry for each axis of the result."""


@dataclass
class Narrower:
    """Collects the ops of one block. `start` is the block's input that holds the first unit of the part."""

    split: Split
    start: Value = field(default_factory=lambda: Value(jax.core.ShapedArray((), numpy.dtype("int32"))))
    ops: list[Op] = field(default_factory=list)
    known: dict[tuple[Value, Slot], Value] = field(default_factory=dict)
    """The forms in which the block has the original's values. A value that is not here is read whole."""

    def shaped(self, value: Value, slot: Slot) -> Value:
        """Gives a new value with the type of one part."""
        if isinstance(slot, int):
            return value.resized(slot, self.split.part_of(value.shape[slot]))
        return Value(value.aval.update(dtype=summing_type(value.aval.dtype))) if slot == "add" else value.twin()

    def read(self, value: Value, slot: Slot, site: Site) -> Value:
        """Gives the value in the form that a reader wants, which is made from the whole one if need be."""
        if (value, slot) not in self.known:
            whole = self.known.get((value, None), value)
            if slot is None:
                return whole
            function = functools.partial(take, self.split, slot) if isinstance(slot, int) else _in_first_part
            kind = "take" if isinstance(slot, int) else "first"
            self.known[value, slot] = self._helper(kind, function, (self.start, whole), self.shaped(value, slot), site)
        return self.known[value, slot]

    def add(self, op: Op, axis: Axis) -> None:
        inputs = tuple(self.read(value, slot, op.site) for value, slot in zip(op.inputs, axis.inputs, strict=True))
        outputs = tuple(map(self.shaped, op.outputs, axis.outputs))
        self.known.update(zip(zip(op.outputs, axis.outputs, strict=True), outputs, strict=True))
        part = replace(op, inputs=inputs, outputs=outputs)
        if isinstance(op, Primitive) and axis.is_indexed:
            function = functools.partial(on_indexed_part, op, int(axis.inputs[0] or 0), self.split)
            part = Function((self.start, *inputs), outputs, op.site, op.name, function)
        elif isinstance(part, Primitive):
            part = self._with_wide_product(self._with_own_sizes(part, op, axis))
        elif isinstance(part, Scan) and not axis.inside and not self._passes_axis_inside(op, axis):
            part = replace(part, length=self.split.part_of(part.length))
        elif op.bodies:
            part = self._with_own_bodies(part, op, axis)
        self.ops.append(part)

    def _helper(
        self, kind: str, function: Callable[..., Any], inputs: tuple[Value, ...], made: Value, site: Site
    ) -> Value:
        self.ops.append(Function(inputs, (made,), site.for_helper(kind), kind, function))
        return made

    def _with_own_sizes(self, part: Primitive, whole: Op, axis: Axis) -> Primitive:
        params, at, result = dict(part.params), axis.outputs[0], part.outputs[0]
        positions: dict[str, Slot] = {} if part.name in ON_KEYS else dict.fromkeys(_SIZES, at)
        if part.name == "dynamic_slice":
            positions["slice_sizes"] = at
        if part.name == "gather" and axis.inputs[1] is None:  # it is an axis of the window, and not of the indices
            positions["slice_sizes"] = axis.inputs[0]
        for name, position in positions.items():
            if name in params and isinstance(position, int):
                sizes = params[name]
                params[name] = (*sizes[:position], self.split.part_of(sizes[position]), *sizes[position + 1 :])
        if axis.pieces:
            name = "batch_group_count" if params["batch_group_count"] > 1 else "feature_group_count"
            params[name] = self.split.part_of(params[name])
        narrow, wide = whole.outputs[0].aval.dtype, result.aval.dtype
        if narrow != wide:  # a part that was rounded before the sum could underflow, overflow, or fail to cancel
            stated = next((name for name in ("preferred_element_type", "new_dtype") if name in params), None)
            if stated:
                params[stated] = wide
            else:
                widen = functools.partial(as_type, dtype=wide)
                inputs = (
                    self._helper("widen", widen, (value,), self.shaped(value, "add"), part.site)
                    if value.aval.dtype == narrow
                    else value
                    for value in part.inputs
                )
                part = replace(part, inputs=tuple(inputs))
            if part.name == "scatter-add":  # its rule for adding two entries has the narrow type
                params["update_jaxpr"] = jax.make_jaxpr(lax.add)(*[numpy.zeros((), wide)] * 2).jaxpr
        return part if params == part.params else replace(part, equation=part.equation.replace(params=params))

    def _with_wide_product(self, part: Primitive) -> Op:
        """XLA's CPU code sums a small product of 8-bit floats in their own type, where it sums a large one widely."""
        narrow = part.outputs[0].aval.dtype
        if "preferred_element_type" not in part.params or narrow.itemsize > 1 or summing_type(narrow) == narrow:
            return part
        wide = self.shaped(part.outputs[0], "add")
        equation = part.equation.replace(params={**part.params, "preferred_element_type": wide.aval.dtype})
        self.ops.append(replace(part, outputs=(wide,), equation=equation))
        rounding = functools.partial(as_type, dtype=narrow)
        return Function((wide,), part.outputs, part.site.for_helper("round"), "convert_element_type", rounding)

    def _passes_axis_inside(self, op: Op, axis: Axis) -> bool:
        """This is false for the axis of a scan's trips, which is the first axis of its stacks."""
        inputs, outputs = ports(op)
        pairs = zip((*inputs, *outputs), (*axis.inputs, *axis.outputs), strict=True)
        return any(isinstance(slot, int) and slot >= port.leading for port, slot in pairs)

    def _with_own_bodies(self, part: Op, whole: Op, axis: Axis) -> Op:
        """Each body gets the start of the part as its first input."""
        inputs, outputs = ports(whole)
        given = {
            v: _inner(slot, port.leading) for port, slot in zip(inputs, axis.inputs, strict=True) for v in port.inner
        }
        wanted = [_inner(slot, port.leading) for port, slot in zip(outputs, axis.outputs, strict=True)]
        bodies = []
        for block in whole.bodies:
            inner = Narrower(self.split)
            inner.known = {(v, given[v]): inner.shaped(v, given[v]) for v in block.inputs if given[v] is not None}
            own_inputs = tuple(inner.read(value, given[value], whole.site) for value in block.inputs)
            for op in block.ops:
                if op in axis.inside:
                    inner.add(op, axis.inside[op])
                else:
                    inner.ops.append(op.reading({v: inner.known.get((v, None), v) for v in op.inputs}))
            if isinstance(whole, While) and block is whole.test:  # it gives a part of the test, or all of it
                forms = [made for (value, _), made in inner.known.items() if value is block.outputs[0]]
                own_outputs = tuple(forms[:1]) or block.outputs
            else:
                own_outputs = tuple(inner.read(*each, whole.site) for each in zip(block.outputs, wanted, strict=True))
            bodies.append(Block((inner.start, *own_inputs), tuple(inner.ops), own_outputs))
        return _with_first_input(part, self.start).with_blocks(bodies)


def _inner(slot: Slot, leading: int) -> Slot:
    return slot - leading if isinstance(slot, int) else slot


def _with_first_input(op: Op, value: Value) -> Op:
    """Adds an input that each body of the op gets before its others."""
    if isinstance(op, Scan):
        return replace(op, inputs=(value, *op.inputs), constant_count=op.constant_count + 1)
    if isinstance(op, While):
        count = len(op.test.inputs) - len(op.outputs)
        return replace(op, inputs=(value, *op.inputs[:count], value, *op.inputs[count:]))
    if isinstance(op, Mapped):
        options = {**op.options, "in_specs": (jax.sharding.PartitionSpec(), *op.options["in_specs"])}
        return replace(op, inputs=(value, *op.inputs), options=options)
    first = len(op.inputs) - len(op.bodies[0].inputs)  # a conditional's index stays in front
    return replace(op, inputs=(*op.inputs[:first], value, *op.inputs[first:]))


def _in_first_part(start: Any, whole: Any) -> Any:
    """Turns a whole term of a sum into shares of it."""
    term = as_type(whole, summing_type(jax.typeof(whole).dtype))
    return lax.select(start == 0, term, lax.full_like(term, 0))
