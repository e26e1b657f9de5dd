"""Cuts a program down to a small one that still shows a finding.

It starts from the slice around the culprit, and then tries smaller and smaller sets of cuts, keeping those after which
the compiler still shows the cause.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hloscope.analysis.explanation import Explanation
from hloscope.model.hlo import Instruction
from hloscope.sharing.program import Body, Program, bypassed, make, tuple_of, zeros_like

MOST = 0.5
"""The cause must hold this share of a reproducer's peak."""
_SMALL_ENOUGH = 40
"""This many instructions fit on a screen, and each further cut costs a compilation."""
_MAX_GROWTH = 4
"""Once a slice shows the cause, a starting point more than this many times larger is not worth the time to shrink."""
# get-tuple-element is left out, so that one element of a tuple becomes a parameter, rather than the whole tuple.
_GLUE = frozenset({"tuple", "constant", "broadcast", "reshape", "convert", "transpose", "copy", "iota"})

Trial = Callable[[Program], float]
"""A trial compiles a program and returns the cause's share of its peak, or 0 if it is gone or compiling fails."""


class OutOfTimeError(Exception):
    """A trial raises this to end the search."""


@dataclass
class Reduction:
    program: Program
    share: float = 0.0
    ran_out_of_time: bool = False


def slices(program: Program, explanation: Explanation) -> Iterator[Program]:
    """Yields starting points, smallest first: the culprit, that with what lies between its parts, and everything."""
    program = _without_custom_calls(program)
    names = _culprit_names(explanation)
    # A culprit inside a loop or a branch is lifted out, unless that construct is the culprit.
    counts = {name: len([i for i in body if i.op_name in names]) for name, body in program.bodies.items()}
    home = program.entry if counts[program.entry] > 1 else max(counts, key=counts.__getitem__)
    body = program.bodies[home]
    core = {i.name for i in body if i.op_name in names and i.opcode != "parameter"}
    for kept in (core, core | _between(body, core)) if core else ():
        if sliced := _slice(body, kept):
            yield program.with_bodies({home: sliced}, home)
    yield program.with_bodies({})


def reduce_program(starts: Iterator[Program], trial: Trial) -> Reduction:
    best = Reduction(next(starts))
    try:
        best.share = trial(best.program)
        for start in starts:
            if best.share >= MOST or (best.share and start.size > _MAX_GROWTH * best.program.size):
                break
            if (share := trial(start)) > best.share:
                best = Reduction(start, share)
        while best.share and _shrink(best, trial):
            pass
    except OutOfTimeError:
        best.ran_out_of_time = True
    return best


def _shrink(best: Reduction, trial: Trial) -> bool:
    """Tries every kind of cut once, and returns whether any was kept.

    Each kind is tried on half of its candidates at a time, then on quarters, and so on down to single ones. Of eight
    results, it drops 1 to 4, then 5 to 8, then pairs of those that are left. A cut is kept if the program gets smaller
    and the compiler still shows the cause.
    """
    size, share = best.program.size, best.share
    for candidates, cut in _CUTS:
        count = len(candidates(best.program))
        while count and (best.program.size > _SMALL_ENOUGH or best.share < MOST):
            count, at = math.ceil(count / 2), 0
            while chosen := candidates(best.program)[at : at + count]:
                smaller = cut(best.program, set(chosen))
                if smaller and smaller.size < best.program.size and (now := trial(smaller)) >= min(best.share, MOST):
                    best.program, best.share = smaller, now
                else:
                    at += count
            count = count if count > 1 else 0
    return (best.program.size, best.share) != (size, share)


def _culprit_names(explanation: Explanation) -> set[str]:
    """Returns the culprit's op names, which survive optimisation.

    A conditional or a loop comes with the backward one that reads its results.
    """
    suspect = explanation.diagnosis.suspects[0]
    schedule = explanation.timeline.schedule
    named = [*suspect.instructions, *explanation.attribution.producers(suspect.buffers)]
    for buffer in suspect.buffers:
        named += filter(None, (schedule.steps[step] for step in explanation.timeline.flow.readers(buffer)))
    if any(instruction.opcode in ("conditional", "while") for instruction in suspect.instructions):
        named += [region.owner for instruction in named for region in schedule.enclosing(instruction)[-1:]]
    unique = {instruction.name: instruction for instruction in named}.values()
    return {
        op.op_name
        for instruction in unique
        for op in (instruction, *schedule.fused(instruction))
        if op.opcode != "parameter"
    } - {""}


def _between(body: Body, core: set[str]) -> set[str]:
    below, above = set(core), set(core)
    for instruction in body:
        if not below.isdisjoint(instruction.operands):
            below.add(instruction.name)
    for instruction in reversed(body):
        if instruction.name in above:
            above.update(instruction.operands)
    return below & above


def _slice(body: Body, core: set[str]) -> Body:
    """Cuts `core` out of a body. What feeds it becomes a parameter, and what the rest reads of it becomes a result."""
    # The elements of its tuples come along, and so do the ops before it that compute nothing.
    kept = set(core)
    for instruction in body:
        if instruction.opcode == "get-tuple-element" and instruction.operands[0] in kept:
            kept.add(instruction.name)
    glue = {instruction.name for instruction in body if instruction.opcode in _GLUE}
    for instruction in reversed(body):
        if instruction.name in kept:
            kept.update(glue.intersection(instruction.operands))
    read = kept & {body[-1].name, *body[-1].operands}.union(*(i.operands for i in body if i.name not in kept))
    results = [i for i in body if i.name in read and not i.shape.is_tuple and i.opcode not in ("constant", "broadcast")]
    sliced = [i if i.name in kept else make(i.name, "parameter", i.shape) for i in body]
    return [*sliced, tuple_of("results", results)] if results else []


def _without_custom_calls(program: Program) -> Program:
    """Replaces custom calls, whose kernels are not at hand, with parameters in the entry and with zeros elsewhere."""
    bodies: dict[str, Body] = {}
    for name, body in program.bodies.items():
        bodies[name] = []
        for instruction in body:
            if instruction.opcode != "custom-call":
                bodies[name].append(instruction)
            elif name == program.entry and all(a.element_type != "token" for a in instruction.shape.arrays()):
                bodies[name].append(make(instruction.name, "parameter", instruction.shape))
            else:
                bodies[name] += zeros_like(instruction)
    return Program(program.name, bodies, program.entry)


def _results(program: Program) -> list[str]:
    root = program.bodies[program.entry][-1]
    return list(root.operands) if root.opcode == "tuple" and len(root.operands) > 1 else []


def _drop_results(program: Program, chosen: set[str]) -> Program | None:
    *body, root = program.bodies[program.entry]
    kept = [instruction for instruction in body if instruction.name in root.operands and instruction.name not in chosen]
    return program.with_bodies({program.entry: [*body, tuple_of(root.name, kept)]}) if kept else None


def _computed(body: Body) -> list[Instruction]:
    return [
        i
        for i in body[:-1]
        if not i.shape.is_tuple and i.opcode not in ("parameter", "constant") and i.shape.element_type != "token"
    ]


def _feeders(program: Program) -> list[str]:
    return [instruction.name for instruction in _computed(program.bodies[program.entry])]


def _make_parameters(program: Program, chosen: set[str]) -> Program:
    body = [make(i.name, "parameter", i.shape) if i.name in chosen else i for i in program.bodies[program.entry]]
    return program.with_bodies({program.entry: body})


def _stand_ins(program: Program) -> dict[str, str]:
    """Maps each op to an operand of its own shape, and each of the entry's parameters to an earlier one."""
    found = {}
    for name, body in program.bodies.items():
        shapes = {instruction.name: instruction.shape.text for instruction in body}
        for instruction in _computed(body):
            if alike := [operand for operand in instruction.operands if shapes[operand] == instruction.shape.text]:
                found[instruction.name] = alike[0]
        first: dict[str, str] = {}
        for each in body[:-1] if name == program.entry else ():
            if each.opcode == "parameter" and first.setdefault(each.shape.text, each.name) != each.name:
                found[each.name] = first[each.shape.text]
    return found


def _bypass(program: Program, chosen: set[str]) -> Program:
    stand_ins = {name: other for name, other in _stand_ins(program).items() if name in chosen}
    return program.with_bodies({name: bypassed(body, stand_ins) for name, body in program.bodies.items()})


def _inner(program: Program) -> list[str]:
    inner = (body for name, body in program.bodies.items() if name != program.entry)
    return [
        i.name for body in inner for i in reversed(_computed(body)) if i.opcode != "broadcast" and i.shape.dimensions
    ]


def _make_zeros(program: Program, chosen: set[str]) -> Program:
    return program.with_bodies(
        {
            name: [new for i in body for new in (zeros_like(i) if i.name in chosen else [i])]
            for name, body in program.bodies.items()
        }
    )


_CUTS: tuple[tuple[Callable[[Program], list[str]], Callable[[Program, set[str]], Program | None]], ...] = (
    (_results, _drop_results),
    (_feeders, _make_parameters),
    (_inner, _make_zeros),
    (lambda program: list(_stand_ins(program)), _bypass),
)
