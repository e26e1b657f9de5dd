"""Finds what brought an axis into the program: a `vmap`, a Jacobian, an argument, a loop, or an op that made it up.

An op's name shows how many vmaps lie around it, but not which of its dimensions they added. What gives a mapped axis
away is that nothing inside its vmap can reduce over it or index it. In `vmap(lambda x: vmap(f)(x).sum())(xs)`, the
inner axis is summed by an op under one vmap, so it can only be the second vmap's. The outer axis is never consumed, so
it is the first's. Among axes that are alike in this, an outer vmap puts its own in front.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hloscope.attribution.arguments import Arguments
from hloscope.attribution.axes.program import Op, Program
from hloscope.attribution.axes.trail import Trail
from hloscope.frameworks.loop_names import is_added_by_shrink
from hloscope.frameworks.names import function_name
from hloscope.frameworks.transformations import VMAP, jacobian_at, scopes_before_vmap, vmaps_around
from hloscope.model.hlo import Frame, Source
from hloscope.model.roles import Role


class Mapper(NamedTuple):
    """A mapper is a call of `vmap`, or of a Jacobian that is built on it."""

    function: str
    line: Source | None
    level: int
    """The outermost vmap has level 1."""
    is_on_line: bool = True
    """This is false if the line is known only to call, or to lie in, a function that was mapped elsewhere."""

    def __str__(self) -> str:
        where = "at" if self.is_on_line else "around"
        return f"{self.function} {where} {self.line.short}" if self.line else self.function


def mapped_depth(trail: Trail) -> int:
    """Counts the vmaps around the seed, or around the large values that lead to it."""
    return max(vmaps_around(trail.program.name(array.maker)) for array in trail.nearby)


def vmap_levels(trails: Sequence[Trail]) -> dict[Trail, int]:
    """Gives the level of the vmap that added each axis, where the trails are those of one array's dimensions."""

    def rank(trail: Trail) -> tuple[int, int]:
        """Gives the outermost level that the axis can have, and its position when it leaves that vmap."""
        name = trail.program.name
        # The gradient of a batched model sums over the batch, in ops that have the names of the mapped ones.
        level = 1 + max((vmaps_around(name(op).partition("transpose(")[0]) for op in trail.consumers()), default=0)
        latest_first = sorted(trail.positions, key=lambda array: -array.maker.number)
        last = next((array for array in latest_first if vmaps_around(name(array.maker)) >= level), trail.seed)
        return level, trail.positions[last]

    ranks = {trail: rank(trail) for trail in trails if mapped_depth(trail)}
    levels: dict[Trail, int] = {}
    for level in range(1, max(map(mapped_depth, ranks), default=0) + 1):
        able = [trail for trail in ranks if trail not in levels and ranks[trail][0] <= level <= mapped_depth(trail)]
        if able:
            levels[min(able, key=lambda trail: ranks[trail][1])] = level
    return levels


def find_mapper(trail: Trail, level: int, quote: Callable[[Source], str | None]) -> Mapper | None:
    """Finds the user's call that added the axis. There is none if a function of JAX's own maps internally."""
    program, function = trail.program, function_name(trail.program.module.name)
    mapped = [op for op in (trail.seed.maker, *trail.axes) if vmaps_around(program.name(op)) >= level]
    if not mapped:
        return None
    # Under a custom derivative a stack starts anew, so the nearest op whose stack reaches the step stands in.
    whole = (op for op in mapped if any(frame.function.rpartition(".")[2] == function for frame in program.stack(op)))
    op = next(whole, mapped[0])
    name, stack = program.name(op), program.stack(op)
    # A Jacobian maps over an identity matrix that it makes itself, so that has the very frame of the user's call.
    for basis in (each for each in trail.axes if each.instruction.opcode == "iota"):
        made_at = program.stack(basis)
        is_beside = made_at and _shared(stack, made_at) == len(made_at) and vmaps_around(program.name(basis)) < level
        if is_beside and made_at[-1].function:
            names = {program.name(each) for each in trail.axes}
            return Mapper(jacobian_at(level, names), made_at[-1].source, level)
    if not stack:
        return Mapper(VMAP, None, level)
    likeliest, *others = _frames_of_vmap(program, stack, level)
    if written := [frame.source for frame in (likeliest, *others) if "vmap" in (quote(frame.source) or "")]:
        return Mapper(VMAP, written[0], level)
    if likeliest is stack[-1] and program.framework.is_in_inner_function(scopes_before_vmap(name, level)):
        return None
    return Mapper(VMAP, likeliest.source, level, is_on_line=quote(likeliest.source) is None)


def _frames_of_vmap(program: Program, stack: tuple[Frame, ...], level: int) -> list[Frame]:
    """Gives the frames that may call the vmap, with the likeliest first.

    A stack omits JAX's own frames. But only mapped ops lie below a vmap's frame, so it is no further out than where the
    last unmapped op parts from the stack. With no such op, it is likeliest to be the last that the mapped ones share.
    """
    mapped, unmapped = {len(stack)}, set()
    for op in {(op.instruction.location, op.instruction.op_name, op.caller): op for op in program.ops}.values():
        name, shared = program.name(op), _shared(stack, program.stack(op))
        if op.instruction.location and "/" in name and shared:
            if vmaps_around(name) >= level:
                mapped.add(shared)
            else:
                unmapped.add(min(shared, len(stack) - 1))
    return [stack[max(unmapped, default=min(mapped) - 1)], *stack[max(unmapped, default=0) :]]


def _shared(stack: tuple[Frame, ...], other: tuple[Frame, ...]) -> int:
    pairs = zip(stack, other, strict=False)
    differing = (at for at, (a, b) in enumerate(pairs) if (a.source, a.column) != (b.source, b.column))
    return next(differing, min(len(stack), len(other)))


def arguments_along(trail: Trail) -> Mapping[int, int]:
    """Gives the axis's position in each argument that has it, by parameter number, with the largest first."""
    found = [array for array in trail.positions if array.maker.instruction.opcode == "parameter"]
    found.sort(key=lambda array: (-array.elements, array.maker.instruction.parameter_number))
    return {array.maker.instruction.parameter_number: trail.positions[array] for array in found}


def describe_origin(trail: Trail, mapper: Mapper | None, arguments: Arguments) -> str:
    """Gives the end of a sentence that begins with "It"."""
    along = arguments_along(trail)
    number = min(along, key=lambda number: arguments.roles.get(number) is not Role.INPUTS, default=None)
    argument = ""
    if number is not None:
        name = arguments.names.get(number)
        argument = f"axis {along[number]} of " + (f"the argument `{name}`" if name else f"argument {number}")
    if mapper and mapper.function != VMAP:
        return f"comes from the {mapper}, which takes the derivatives in all directions at once"
    if mapper:
        return f"comes from the {mapper}" + (f", and is {argument}" if argument else "")
    if argument:
        return f"is {argument}"
    makers = sorted((array.maker for array in trail.positions), key=lambda op: op.number)
    for op in makers:
        loop = _loop_around(op) if op.instruction.opcode == "dynamic-update-slice" and op not in trail.axes else None
        if loop and not is_added_by_shrink(trail.program.name(loop)):
            return f"has one entry for each trip of the loop{_place(trail.program, loop)}"
    return f"is made inside the program{_place(trail.program, next(filter(trail.program.stack, makers), makers[0]))}"


def _loop_around(op: Op) -> Op | None:
    caller = op.caller
    while caller and caller.instruction.opcode != "while":
        caller = caller.caller
    return caller


def _place(program: Program, op: Op) -> str:
    line = program.line(op)
    return f" at {line.short}" if line else ""
