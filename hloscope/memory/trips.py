"""Counts the trips that a loop makes, where the HLO proves their number."""

from __future__ import annotations

import re
from typing import NamedTuple

from hloscope.model.hlo import Instruction, Module, split_operand
from hloscope.model.shapes import ShapeIndex

_INTEGER = re.compile(r"-?\d{1,18}")
_HANDS_ON = ("copy", "bitcast", "reshape")
_MOST_HOPS = 32
"""A counter is a few copies and fusions away from its loop's state. Anything further is no plain counter."""


class _Place(NamedTuple):
    """An array in an instruction's result, with the fusions and calls that were entered to reach it."""

    instruction: Instruction
    shape_index: ShapeIndex = ()
    callers: tuple[Instruction, ...] = ()


def trip_count(module: Module, loop: Instruction) -> int | None:
    """Gives XLA's own count. Older versions and TPUs state none, so `i = a; i < b; i += c` is recognised too."""
    if (known := loop.attributes.known_trip_count) is not None:
        return known
    if len(loop.callees()) != 2 or not loop.operands:
        return None
    condition, body = (module.computations[name] for name in loop.callees())
    test = _origin(module, _Place(condition.root))
    if test.instruction.attributes.direction != "LT" or len(test.instruction.operands) != 2:
        return None
    counter, bound = _operands(module, test)
    if counter.instruction.opcode != "parameter":
        return None
    state = _Place(loop, counter.shape_index, _calls_around(module, loop))
    start = _integer(_origin(module, _operand(module, state, 0)))
    stride = _increment(module, _origin(module, _Place(body.root, counter.shape_index)), counter.shape_index)
    stop = _integer(bound)
    if start is None or stop is None or stride <= 0:
        return None
    return len(range(start, stop, stride))


def _calls_around(module: Module, instruction: Instruction) -> tuple[Instruction, ...]:
    """Gives the calls around an instruction, outermost first.

    On a CPU, XLA moves a small loop into a call of its own.
    """
    callers = {computation.name: caller for computation, caller in module.walk()}
    calls: list[Instruction] = []
    while (caller := callers.get(instruction.computation)) and caller.opcode == "call":
        calls.insert(0, instruction := caller)
    return tuple(calls)


def _increment(module: Module, result: _Place, counter_index: ShapeIndex) -> int:
    """Gives what a trip adds to the counter, or 0 if that is no constant."""
    if result.instruction.opcode != "add" or len(result.instruction.operands) != 2:
        return 0
    left, right = _operands(module, result)
    for old, added in ((left, right), (right, left)):
        if old.instruction.opcode == "parameter" and old.shape_index == counter_index:
            return _integer(added) or 0
    return 0


def _integer(place: _Place) -> int | None:
    constant = place.instruction
    is_integer = constant.opcode == "constant" and constant.shape.element_type.startswith(("s", "u"))
    return int(constant.literal) if is_integer and _INTEGER.fullmatch(constant.literal) else None


def _operands(module: Module, place: _Place) -> list[_Place]:
    return [_origin(module, _operand(module, place, at)) for at in range(len(place.instruction.operands))]


def _operand(module: Module, place: _Place, position: int) -> _Place:
    name, path = split_operand(place.instruction.operands[position])
    operand = module.computations[place.instruction.computation].instructions[name]
    return _Place(operand, path + place.shape_index, place.callers)


def _origin(module: Module, place: _Place) -> _Place:
    for _ in range(_MOST_HOPS):
        earlier = _handed_on_from(module, place)
        if earlier is None:
            break
        place = earlier
    return place


def _handed_on_from(module: Module, place: _Place) -> _Place | None:
    instruction, index, callers = place
    if instruction.opcode in ("fusion", "call") and instruction.callees():
        return _Place(module.computations[instruction.callees()[0]].root, index, (*callers, instruction))
    position = 0
    if instruction.opcode == "parameter" and callers:
        place, position = _Place(callers[-1], index, callers[:-1]), instruction.parameter_number
    elif instruction.opcode == "get-tuple-element":
        place = _Place(instruction, (instruction.tuple_index, *index), callers)
    elif instruction.opcode == "tuple" and index:
        place, position = _Place(instruction, index[1:], callers), index[0]
    elif instruction.opcode not in _HANDS_ON:
        return None
    return _operand(module, place, position) if position < len(place.instruction.operands) else None
