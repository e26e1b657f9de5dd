"""Finds which arguments each result depends on, and which of them the model reads.

A set of arguments is an integer with a bit for each, and an op's set is the union of its operands'. One more bit marks
whatever has passed through the backward pass. In `w - rate * (mu + grad(loss)(w, x))`, the result has the bits of w,
mu, x and the backward pass. Only w and x reach an op of the model, so mu is optimizer state.

This is worked out on the unoptimised module where that is at hand, since one fusion can hold the end of the backward
pass and the optimizer together.
"""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

from hloscope.frameworks.base import BACKWARD_PASS, Framework, Phase
from hloscope.model.hlo import Instruction, Module, split_operand
from hloscope.model.shapes import Shape

FROM_BACKWARD = 1
"""This is the bit for the backward pass. Parameter n has bit n + 1."""
_OUTSIDE_THE_MODEL = (Phase.UNMARKED, Phase.UPDATE)
_STRUCTURAL = frozenset(
    {"parameter", "tuple", "get-tuple-element", "opt-barrier", "call", "fusion", "conditional", "while"}
)
_TRIPS = 3
"""This many trips let a value pass from one element of a loop's state to another, and on to a result."""
_MOST_DEPTH = 100
"""Deeper calls count as one op, to stay within Python's stack."""

Bits = Any
"""Bits are an int, or a tuple of bits that is nested like a tuple shape."""


class Dependence(NamedTuple):
    results: list[tuple[Shape, int]]
    read_by_model: int
    """These arguments reach the forward or the backward pass."""
    first_readers: dict[int, str]
    """For each parameter number, this names the first op that combines it with another argument's values."""


def bit_of(parameter: int) -> int:
    return 2 << parameter


def parameters_in(bits: int) -> list[int]:
    found = []
    bits >>= 1
    while bits:
        found.append(bits.bit_length() - 1)
        bits ^= 1 << found[-1]
    return found


def trace_dependence(module: Module, framework: Framework) -> Dependence:
    count = max(module.parameters, default=-1) + 1
    walk = _Walk(module, framework, {}, unread=bit_of(count) - 2)
    root = walk.run(module.entry_name, tuple(map(bit_of, range(count))), "", 0)
    return Dependence(_by_array(module.entry.root.shape, root), walk.read_by_model, walk.first_readers)


class _Summary(NamedTuple):
    """A summary is what a function does with arguments that each have a bit of their own. It holds for every call."""

    result: Bits
    read_by_model: int


_Summaries = dict[tuple[str, int, Phase], _Summary]
"""The key is the computation, its number of arguments, and the call's phase."""


class _Walk:
    def __init__(self, module: Module, framework: Framework, summaries: _Summaries, unread: int) -> None:
        self._module, self._framework, self._summaries, self._unread = module, framework, summaries, unread
        self._known: dict[tuple[str, Bits, Phase], Bits] = {}
        self.read_by_model = 0
        self.first_readers: dict[int, str] = {}

    def run(self, name: str, arguments: tuple[Bits, ...], caller: str, depth: int) -> Bits:
        key = (name, arguments, self._framework.phase(caller))
        if key not in self._known:
            computation = self._module.computations[name]
            held: dict[str, Bits] = {}
            for instruction in computation.instructions.values():
                if instruction.opcode in _STRUCTURAL and depth < _MOST_DEPTH:
                    operands = [_operand(held, operand) for operand in instruction.operands]
                    held[instruction.name] = self._structural(instruction, operands, arguments, caller, depth)
                else:
                    held[instruction.name] = self._op(instruction, held, caller) if instruction.operands else 0
            self._known[key] = held[computation.root.name]
        return self._known[key]

    def _call(self, name: str, arguments: tuple[Bits, ...], caller: str, depth: int) -> Bits:
        """Each layer calls the same functions, so one is walked again only to find an argument's first reader."""
        if any(isinstance(bits, tuple) or bits & self._unread for bits in arguments):
            return self.run(name, arguments, caller, depth)
        key = (name, len(arguments), self._framework.phase(caller))
        if key not in self._summaries:
            walk = _Walk(self._module, self._framework, self._summaries, unread=0)
            result = walk.run(name, tuple(map(bit_of, range(len(arguments)))), caller, depth)
            self._summaries[key] = _Summary(result, walk.read_by_model)
        summary = self._summaries[key]
        self.read_by_model |= _substituted(summary.read_by_model, arguments)
        return _substituted(summary.result, arguments)

    def _op(self, instruction: Instruction, held: dict[str, Bits], caller: str) -> int:
        bits = 0
        for operand in instruction.operands:
            part = held.get(operand)
            if type(part) is not int:
                part = _union([_operand(held, operand)])
            bits = bits | part if bits else part  # `|` would copy the first operand's long number
        name = self._framework.name_in_call(caller, instruction.op_name) if caller else instruction.op_name
        if bits & self._unread and (bits >> 1).bit_count() > 1:
            self.first_readers.update(dict.fromkeys(parameters_in(bits & self._unread), name))
            self._unread &= ~bits
        phase = self._framework.phase(name)
        if phase in _OUTSIDE_THE_MODEL:
            return bits
        self.read_by_model |= bits
        return bits | FROM_BACKWARD if phase in BACKWARD_PASS and not bits & FROM_BACKWARD else bits

    def _structural(
        self, instruction: Instruction, operands: list[Bits], arguments: tuple[Bits, ...], caller: str, depth: int
    ) -> Bits:
        opcode = instruction.opcode
        if opcode == "parameter":
            return _element(arguments, instruction.parameter_number)
        if opcode == "tuple":
            return tuple(operands)
        if not instruction.callees():
            whole = operands[0] if operands else 0
            return _element(whole, instruction.tuple_index) if opcode == "get-tuple-element" else whole
        if opcode == "call":
            caller = self._framework.name_in_call(caller, instruction.op_name)
            return self._call(instruction.callees()[0], tuple(operands), caller, depth + 1)
        if opcode == "fusion" and self._is_plain(instruction, bits := _union(operands)):
            self.read_by_model |= bits
            return bits | FROM_BACKWARD if self._framework.is_backward(instruction.op_name) else bits
        return self._called(instruction, tuple(operands), caller, depth + 1)

    def _is_plain(self, fusion: Instruction, bits: int) -> bool:
        """Tells whether the ops inside could add nothing, which spares parsing them."""
        is_in_model = self._framework.phase(fusion.op_name) not in _OUTSIDE_THE_MODEL
        return is_in_model and not fusion.shape.is_tuple and not bits & self._unread

    def _called(self, instruction: Instruction, operands: tuple[Bits, ...], caller: str, depth: int) -> Bits:
        callees, result = instruction.callees(), 0
        if instruction.opcode == "conditional":
            for callee, operand in zip(callees, operands[1:], strict=False):
                result = _merged(result, self.run(callee, (operand,), caller, depth))
            return result
        if instruction.opcode != "while":
            return self.run(callees[0], operands, caller, depth)
        state = _element(operands, 0)
        for _ in range(_TRIPS):  # a state that no longer changes is looked up, not run
            state = _merged(state, self.run(callees[-1], (state,), caller, depth))
        return state


def _operand(held: dict[str, Bits], operand: str) -> Bits:
    """`a#1` is element 1 of `a`, where the text hides a get-tuple-element."""
    if operand in held:
        return held[operand]
    name, path = split_operand(operand)
    return reduce(_element, path, held[name])


def _substituted(summarised: Bits, arguments: tuple[int, ...]) -> Bits:
    if isinstance(summarised, tuple):
        return tuple([_substituted(part, arguments) for part in summarised])
    bits = summarised & FROM_BACKWARD
    for number in parameters_in(summarised):
        bits |= arguments[number]
    return bits


def _union(parts: list[Bits] | tuple[Bits, ...]) -> int:
    bits = 0
    for part in parts:
        bits |= part if isinstance(part, int) else _union(part)
    return bits


def _element(bits: Bits, position: int) -> Bits:
    """An op that returns a tuple has one set for all its elements."""
    if isinstance(bits, int):
        return bits
    return bits[position] if position < len(bits) else 0


def _merged(one: Bits, other: Bits) -> Bits:
    lengths = [len(bits) for bits in (one, other) if not isinstance(bits, int)]
    if not lengths:
        return one | other
    return tuple(_merged(_element(one, at), _element(other, at)) for at in range(max(lengths)))


def _by_array(shape: Shape, bits: Bits) -> list[tuple[Shape, int]]:
    if not shape.is_tuple:
        return [(shape, _union([bits]))]
    return [pair for at, part in enumerate(shape.elements) for pair in _by_array(part, _element(bits, at))]
