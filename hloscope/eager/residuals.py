"""Finds the arrays that JAX makes when it differentiates concrete values, and that tracing leaves out of the module.

- `jax.numpy` copies each differentiated operand while it promotes types, and so does a Flax layer. The copy lasts for
  the call, unless the tape takes it: `a * b` and `a * c` keep two copies of `a`, where traced products share one. Under
  `vmap` or a checkpoint the values are not concrete, and nothing is copied.
- A select with one constant side (`where` with a mask, `relu`) keeps zeros of its result's size as that side's tangent,
  and its mask at full size.
- Tracing moves a residual that is the same on every trip out of its loop. Eager mode makes and keeps it on each trip.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from hloscope.eager.ops import Array, Location, Op
from hloscope.frameworks.base import Framework, Phase
from hloscope.frameworks.names import primitive
from hloscope.model.eager import EagerArray
from hloscope.model.hlo import Module

_FLAX = re.compile(r"[/\\]flax[/\\]")
_MOVE_DATA = ("reshape", "transpose", "broadcast", "slice", "dynamic-slice", "dynamic-update-slice", "gather", "pad")
_COPY_NOTHING = frozenset({*_MOVE_DATA, "convert", "compare", "dot", "convolution", "while"})


def untraced_arrays(
    order: list[Op], tape_ends: list[int], module: Module, framework: Framework, least_bytes: int | None
) -> list[EagerArray]:
    """Lists those arrays. Copies that only last for a call count from `least_bytes` up, or not at all for None."""
    readers: dict[Array, list[Op]] = defaultdict(list)
    concrete, selects, with_gradients = [], [], set()
    forward, backward, is_batched = Phase.FORWARD, Phase.BACKWARD, framework.is_batched
    for op in order:
        if op.is_backward and op.instruction.opcode != "while":
            for view in op.inputs:
                array = view.base
                if array.is_taped or not (array.op or array.is_static):
                    readers[_on_tape(array)].append(op)
            if op.phase is backward:
                with_gradients.add(op.site.location)
                if op.instruction.opcode == "select":
                    selects.append(op)
        elif op.phase is forward and not is_batched(op.name):
            concrete.append(op)
    return [
        *_kept_copies(concrete, readers, tape_ends, module),
        *(() if least_bytes is None else _passing_copies(concrete, with_gradients, least_bytes)),
        *_held_by_selects(selects, tape_ends),
    ]


def _on_tape(array: Array) -> Array:
    """Returns what the backward pass reads in place of an array, which for a loop's value is its outermost stack."""
    array = array.base
    while array.kept_in:
        array = array.kept_in
    return array


def _kept_copies(
    concrete: list[Op], readers: dict[Array, list[Op]], tape_ends: list[int], module: Module
) -> Iterator[EagerArray]:
    """Yields the copies of operands that the tape keeps, and each trip's version of a residual that was hoisted.

    A product's operands are copied and kept if both are differentiated. Its gradient then reads them both.
    """
    copies: dict[Array, list[tuple[Op, Array]]] = defaultdict(list)
    reads = {(taped, op.site.location) for taped, ops in readers.items() for op in ops}
    for op in concrete:
        opcode, location = op.instruction.opcode, op.site.location
        if opcode in ("dot", "convolution"):
            is_copying = bool(_FLAX.search(_function(op, module)[0]))
        else:
            is_copying = opcode in ("multiply", "divide") and primitive(op.name) in ("mul", "div")
        if is_copying and len(op.inputs) == 2:
            kept = [_on_tape(array) for array in op.inputs]
            if (kept[0], location) in reads and (kept[1], location) in reads:
                for taped, array in zip(kept, op.inputs, strict=True):
                    copies[taped].append((op, array))
    for taped, ops in readers.items():
        copied, maker = copies.get(taped, ()), taped.op
        if not copied and ops[0].trips == 1:
            continue
        sizes = [(op.step, op.trips * array.size_bytes) for op, array in copied]
        if maker and len(copied) >= len(ops):  # the tape has only copies, and the array itself stands for the first
            sizes[0] = sizes[0][0], 0 if taped.is_stack else sizes[0][1] - taped.size_bytes
        elif maker and not taped.is_stack and any(_was_hoisted(maker, op, module) for op in ops):
            sizes.append((maker.step, (ops[0].trips - 1) * taped.size_bytes))
        end = tape_ends[ops[-1].step]
        yield from ((step, max(step, end), size, taped.shape.text) for step, size in sizes if size > 0)


def _was_hoisted(maker: Op, reader: Op, module: Module) -> bool:
    """An op outside a loop was written in its body if it has the same function as the gradient that reads it there."""
    is_outside = reader.phase is Phase.BACKWARD and reader.trips > maker.trips
    is_outside = is_outside and reader.instruction.opcode != "dynamic-slice"  # that reads another row on each trip
    return is_outside and _function(reader, module) == _function(maker, module)


def _function(op: Op, module: Module) -> tuple[str, object]:
    """Returns the file and the function that an op was written in. Without frame tables, the line stands for that."""
    location = op.site.location
    if not isinstance(location, int):
        return location or ("", op)
    frame = module.frames.get(location)
    return (frame.source.file, frame.function) if frame else ("", op)


def _passing_copies(concrete: list[Op], with_gradients: set[Location], least_bytes: int) -> Iterator[EagerArray]:
    """Each op copies its differentiated operands, and a function of several ops its arguments too, while it runs.

    An op is differentiated if the backward pass has an op from the same place, or if it reads such an op's result.
    """
    differentiated: set[Op | None] = set()
    for _, group in groupby(concrete, key=attrgetter("site.location", "calls")):
        call, arguments = list(group), {}
        for op in call:
            opcode = op.instruction.opcode
            operands = {view.base: None for view in op.inputs if view.base.op in differentiated}
            if opcode != "compare" and (operands or op.site.location in with_gradients):
                differentiated.add(op)
            for array in operands if opcode not in _COPY_NOTHING else ():
                if array.size_bytes < least_bytes:
                    continue
                yield op.step, op.step, array.size_bytes, array.shape.text
                if opcode == "reduce":  # a reduction converts its operand twice
                    yield op.step, op.step, array.size_bytes, array.shape.text
                elif len(call) > 1 and array.op and array.op.step < call[0].step:
                    arguments[array] = call[0].step, call[-1].step, array.size_bytes, array.shape.text
        yield from arguments.values()


def _held_by_selects(selects: list[Op], tape_ends: list[int]) -> Iterator[EagerArray]:
    """Where both sides have a tangent, two selects share a mask and a cotangent, and the forward pass made no zeros."""
    sides = Counter(frozenset(a.base for a in op.inputs if not a.is_static) for op in selects)
    for select in selects:
        mask, end = select.inputs[0].base, tape_ends[select.step]
        zeros = [a for a in select.inputs[1:] if a.is_static]
        if not zeros or mask.op is None or mask.op.is_backward:
            continue
        if sides[frozenset(a.base for a in select.inputs if not a.is_static)] == 1:
            shape = select.instruction.shape
            yield mask.op.step, end, select.trips * shape.logical_bytes, shape.text
            if not mask.is_taped:
                yield mask.op.step, end, select.trips * mask.size_bytes, mask.shape.text
