"""Lays a module out as one list of ops on arrays, with every call opened and every tuple taken apart.

A loop or a conditional becomes ops that only hand an array on. For `h = while(h0)`, one op takes h0 and the body's new
h and makes the body's old h, and another takes the body's new h and makes the result. So whatever follows arrays from
op to op passes through control flow with no rule of its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hloscope.frameworks.base import Framework
from hloscope.frameworks.locator import Locator
from hloscope.memory.flow import element
from hloscope.model.hlo import Frame, Instruction, Module, Source, split_operand
from hloscope.model.shapes import Shape

_MOST_DEPTH, _MOST_OPS = 100, 1_000_000
"""Beyond either limit a call stays one op, to stay within Python's stack and because nested calls can multiply."""

_OPENED = frozenset({"call", "fusion", "while", "conditional"})

_Held = Any
"""What an instruction holds is an Array, or a list of these that is nested like a tuple shape."""


@dataclass(eq=False, slots=True)
class Array:
    shape: Shape
    elements: int
    maker: Op
    readers: list[Op]


@dataclass(eq=False, slots=True)
class Op:
    instruction: Instruction
    caller: Op | None
    """This is the call, loop or conditional that the op lies in."""
    number: int
    """This is the op's place in `Program.ops`."""
    inputs: list[Array]
    outputs: list[Array] = field(default_factory=list)


class Loop(NamedTuple):
    numbers: range
    carriers: list[Op]
    """These ops hand the state into each trip."""
    test: list[Array]
    """This is what the condition returns."""


class Program:
    def __init__(self, module: Module, framework: Framework) -> None:
        self.module, self.framework = module, framework
        self.locator = Locator(module, framework)
        self.ops: list[Op] = []
        self.loops: list[Loop] = []
        self.results = set(_arrays([self._run(module.entry_name, [], None, 0)]))

    def name(self, op: Op) -> str:
        """Gives the op's full name. The ops of a called function are named relative to the call."""
        if op.caller is None:
            return op.instruction.op_name
        return self.framework.name_in_call(self.name(op.caller), op.instruction.op_name)

    def stack(self, op: Op) -> tuple[Frame, ...]:
        """Gives the user's frames, outermost first. JAX starts the stack anew inside a called function."""
        own = self.locator.stack(op.instruction)[::-1]
        around = self.stack(op.caller) if op.caller else ()
        return own if own[:1] == around[:1] else around + own

    def line(self, op: Op) -> Source | None:
        stack = self.stack(op)
        return stack[-1].source if stack else None

    def _run(self, name: str, arguments: list[_Held], caller: Op | None, depth: int) -> _Held:
        computation = self.module.computations[name]
        held: dict[str, _Held] = {}
        for instruction in computation.instructions.values():
            opcode = instruction.opcode
            operands = [held[name] if name in held else _hidden(held, name) for name in instruction.operands]
            if opcode == "tuple":
                result = operands
            elif opcode == "get-tuple-element":
                result = element(operands, (0, instruction.tuple_index))
            elif opcode == "opt-barrier":
                result = element(operands, (0,))
            elif opcode == "parameter" and caller:
                result = element(arguments, (instruction.parameter_number,))
            elif opcode in _OPENED and instruction.callees() and depth < _MOST_DEPTH and len(self.ops) < _MOST_OPS:
                result = self._open(Op(instruction, caller, len(self.ops), []), operands, depth + 1)
            else:
                op = self._add(instruction, caller, _arrays(operands))
                result = _results(op, instruction.shape)
            held[instruction.name] = result
        return held[computation.root.name]

    def _open(self, call: Op, operands: list[_Held], depth: int) -> _Held:
        instruction, callees = call.instruction, call.instruction.callees()
        if instruction.opcode == "conditional":
            branches = zip(callees, operands[1:], strict=False)
            return self._merge(call, instruction.shape, [self._run(name, [x], call, depth) for name, x in branches])
        if instruction.opcode != "while":
            return self._run(callees[0], operands, call, depth)
        state = self._merge(call, instruction.shape, operands)
        test, new = (self._run(name, [state], call, depth) for name in (callees[0], callees[-1]))
        for old, array in zip(_arrays([state]), _arrays([new]), strict=False):
            old.maker.inputs.append(array)
            array.readers.append(old.maker)
        carriers = [old.maker for old in _arrays([state])]
        self.loops.append(Loop(range(call.number, len(self.ops)), carriers, _arrays([test])))
        return self._merge(call, instruction.shape, [new])

    def _merge(self, call: Op, shape: Shape, choices: list[_Held]) -> _Held:
        """Adds an op for each array of the shape, which hands on that array of one of the choices."""
        if shape.is_tuple:
            parts = enumerate(shape.elements)
            return [self._merge(call, part, [element(choice, (at,)) for choice in choices]) for at, part in parts]
        return _results(self._add(call.instruction, call.caller, _arrays(choices)), shape)

    def _add(self, instruction: Instruction, caller: Op | None, inputs: list[Array]) -> Op:
        op = Op(instruction, caller, len(self.ops), inputs)
        self.ops.append(op)
        for array in inputs:
            array.readers.append(op)
        return op


def _results(op: Op, shape: Shape) -> _Held:
    if shape.is_tuple:
        return [_results(op, part) for part in shape.elements]
    op.outputs.append(Array(shape, math.prod(shape.dimensions), op, []))
    return op.outputs[-1]


def _hidden(held: dict[str, _Held], operand: str) -> _Held:
    """`a#1` is element 1 of `a`, where the text hides a get-tuple-element."""
    name, path = split_operand(operand)
    return element(held.get(name), path)


def _arrays(held: list[_Held]) -> list[Array]:
    found: list[Array] = []
    for item in filter(None, held):
        found += _arrays(item) if isinstance(item, list) else [item]
    return found
