"""Works out what all the trips of a loop leave behind, from the one trip that a trace runs."""

from __future__ import annotations

from typing import NamedTuple

from hloscope.eager.ops import Array, Op
from hloscope.frameworks.base import Framework, Kind
from hloscope.model.hlo import Instruction, Module, Source


class Trip(NamedTuple):
    loop: Instruction
    ops: set[Op]
    state_before: list[Array]
    state_after: list[Array]
    is_counted: bool
    """A loop is counted if its number of trips follows from constants alone."""


def stack_results(trip: Trip, module: Module, framework: Framework, *, heaviest: bool) -> list[Array]:
    """Marks and sizes the arrays that each trip pushes a value onto, and returns them."""
    stacks = []
    sliced = {op.inputs[0] for op in trip.ops if op.inputs and op.instruction.opcode in ("dynamic-slice", "gather")}
    for before, after in zip(trip.state_before, trip.state_after, strict=False):
        op = after.op
        if op is None or op not in trip.ops or after is before:
            continue
        after.is_static = after.is_static and trip.is_counted
        if not _is_push(op, before, after, framework):
            continue
        if framework.is_added_by_loop(_line(op.site, module), _line(trip.loop, module), is_read_back=before in sliced):
            op.inputs = [array for array in op.inputs if array is not before]
            after.is_stack = True
            after.size_bytes = _stack_bytes(trip, op, after, heaviest=heaviest)
            stacks.append(after)
        else:
            # Each write copies a buffer that the program fills itself. The last trip's is alive beside the first.
            op.outputs.insert(0, earlier := Array(after.shape, after.size_bytes, op, is_static=False))
            earlier.last = 0  # only this op reads it
    return stacks


def _line(instruction: Instruction, module: Module) -> Source | None:
    """Returns the instruction's innermost source line, even if that lies in a library."""
    if isinstance(instruction.location, int):
        frame = module.frames.get(instruction.location)
        return frame.source if frame else None
    return instruction.location


def trips_of_selects(trip: Trip) -> dict[Op, int]:
    """A loop of the backward pass makes a trip for each row of the stacks that it reads."""
    rows = [array.shape.dimensions[0] for array in trip.state_before if array.is_stack and array.size_bytes]
    return {op: rows[0] for op in trip.ops if op.is_backward and op.instruction.opcode == "select"} if rows else {}


def _is_push(op: Op, before: Array, result: Array, framework: Framework) -> bool:
    if before not in op.inputs:
        return False
    if op.instruction.opcode != "dynamic-update-slice" and framework.kind(op.name) is not Kind.STACK_ACCESS:
        return False
    return bool(result.shape.dimensions) and all(a.is_static for a in op.inputs if a.shape.text == result.shape.text)


def _stack_bytes(trip: Trip, push: Op, stack: Array, *, heaviest: bool) -> int:
    pushed = max(push.inputs, key=lambda array: array.size_bytes, default=None)
    if pushed and pushed in trip.state_after and pushed.op not in trip.ops:
        return 0  # the same array on every trip, such as a weight
    if trip.is_counted or heaviest:
        return stack.size_bytes
    return stack.size_bytes // (stack.shape.dimensions[0] or 1)  # the cheapest run makes one trip
