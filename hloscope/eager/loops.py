"""Works out what all the trips of a loop hold, from the one trip that a trace runs.

That trip stands for one in the middle of the loop. It lies between two added ops: the entry makes the state that the
earlier trips have left, and the exit hands on the new state. The Python loop that eager mode runs holds the first
state, the last trip's and the new one at once.

Compiled code writes a value from each trip into a stack, where eager mode just keeps each trip's array. So a stack is
replaced by the trip's own value and one more array, the size of all the other trips' values, which lives as long. In
`scan(lambda h, _: (tanh(h),) * 2, h, length=10)` that is 1 + 9 arrays, however many stacks the compiled loop fills with
them. If the program reads the stack as a whole, JAX also gives each value a new axis and joins those: 30 in all.
"""

from __future__ import annotations

from dataclasses import dataclass

from hloscope.eager.ops import Array, Op
from hloscope.frameworks.base import Framework, Kind, Phase
from hloscope.model.hlo import Instruction, Module, Source


@dataclass(frozen=True)
class Trip:
    entry: Op
    ops: list[Op]
    first: list[Array]
    """This is the state that the loop is given. `before` and `after` are the state around the trip."""
    before: list[Array]
    after: list[Array]
    is_counted: bool
    """A loop is counted if its number of trips follows from constants alone."""


def leave_loop(trip: Trip, module: Module, framework: Framework, *, heaviest: bool) -> tuple[list[Array], list[Op]]:
    """Returns the state after the whole loop, and the ops that follow the trip: the exit, and any that join a stack."""
    entry, read = trip.entry, {array for op in trip.ops for array in op.inputs}
    depth = max(op.depth for op in (entry, *trip.ops)) + 1
    leave = Op(entry.instruction, entry.site, entry.name, entry.phase, [], depth, entry.calls)
    pushes = _pushes(trip, module, framework)
    # The backward pass of a scan is no Python loop, and lets go of each cotangent once it has been used.
    is_transposed = entry.is_backward and trip.is_counted and framework.phase(entry.name) is not Phase.RECOMPUTED
    state, added = [], [leave]
    entry.inputs = []
    for first, before, after in zip(trip.first, trip.before, trip.after, strict=True):
        push = pushes.get(after)
        if after is before:
            before.base, first.rows = first, before.rows
            if before in read:
                entry.inputs.append(first)
                leave.inputs.append(first)
            state.append(first)
        elif push and not (is_transposed and framework.scans_by_slicing):
            kept = _keep_each_value(trip, push, before, leave, in_full=trip.is_counted or heaviest)
            if framework.scans_by_slicing:
                added.append(join := Op(push.instruction, push.site, push.name, push.phase, [kept], depth + 1, ()))
                join.is_optional = True
                whole = Array(after.shape, after.size_bytes, join, is_static=False)
                join.outputs, whole.rows = [_scratch(whole), whole], kept
                kept = whole
            state.append(kept)
        else:
            if push:  # the cotangent of a slice is padded to the whole input's size, and added to the sum so far
                push.outputs.insert(0, _scratch(after))
            if before is not first:
                entry.outputs.append(before)
            if not (is_transposed and first.is_static):
                entry.inputs.append(first)
            leave.inputs += [after] if is_transposed else [first, before, after]
            state.append(after.view(leave, is_static=after.is_static and trip.is_counted))
    return state, added


def _pushes(trip: Trip, module: Module, framework: Framework) -> dict[Array, Op]:
    """Finds the arrays of the state that the loop itself adds a value to on each trip, and the op that does it.

    A buffer that the program fills by hand is not among them. It is ordinary state, which each write copies.
    """
    sliced = {op.inputs[0] for op in trip.ops if op.inputs and op.instruction.opcode in ("dynamic-slice", "gather")}
    pushes = {}
    for first, before, after in zip(trip.first, trip.before, trip.after, strict=True):
        op = after.op
        if op is None or before not in op.inputs or not first.is_static or not before.shape.dimensions:
            continue
        if op.instruction.opcode == "dynamic-update-slice" or framework.kind(op.name) is Kind.STACK_ACCESS:
            lines = _line(op.site, module), _line(trip.entry.site, module)
            if framework.is_added_by_loop(*lines, is_read_back=before in sliced):
                pushes[after] = op
    return pushes


def _keep_each_value(trip: Trip, push: Op, stack: Array, leave: Op, *, in_full: bool) -> Array:
    """Takes a push out of the trip, and returns what stands for its values. If not `in_full`, there is one trip."""
    value = max((array for array in push.inputs if array is not stack), key=lambda a: a.size_bytes, default=stack)
    push.is_optional = True
    if value.op and value.op.instruction.opcode == "reshape" and value.op.calls == push.calls and value.op.inputs:
        value.op.is_optional, value = True, value.op.inputs[0]  # the reshape only adds the stack's axis
    value = value.rows or value
    leave.inputs.append(value)
    # What one trip hands on is what the next receives, so the stacks of both hold the same arrays.
    same = [value]
    for pair in zip(trip.before, trip.after, strict=True):
        if value in pair:
            same = list(pair)
    kept = next((array.owner.kept_in for array in same if array.owner.kept_in), None)
    if kept is None:
        rows = stack.shape.dimensions[0] or 1
        is_constant = len(same) == 2 and same[0] is same[1]  # every trip pushes the same array, such as a weight
        others = rows - 1 if in_full and not is_constant else 0
        kept = stack_of(same[-1].owner, stack, stack.size_bytes // rows * others, trip.entry)
        same[0].owner.kept_in = kept
    return kept.view(leave, is_static=False)


def stack_of(value: Array, whole: Array, size_bytes: int, op: Op) -> Array:
    """Makes the array that stands for all the other trips' versions of `value`, as a result of `op`."""
    stack = Array(whole.shape, size_bytes, op, is_static=False)
    stack.is_stack, stack.newest, value.kept_in = True, value, stack
    op.outputs.insert(0, stack)
    return stack


def _scratch(like: Array) -> Array:
    array = Array(like.shape, like.size_bytes, like.op, is_static=False)
    array.last = 0  # it counts during its op, although nothing reads it
    return array


def _line(instruction: Instruction, module: Module) -> Source | None:
    """Returns the instruction's innermost source line, even if that lies in a library."""
    if isinstance(instruction.location, int):
        frame = module.frames.get(instruction.location)
        return frame.source if frame else None
    return instruction.location
