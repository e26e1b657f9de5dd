"""Chooses the branch that each conditional takes in a trace."""

from __future__ import annotations

from hloscope.eager.ops import Array, Held, arrays
from hloscope.model.hlo import Instruction, Module

_WRITE_NOTHING = ("parameter", "tuple", "get-tuple-element", "broadcast", "reshape", "copy")


class Branches:
    def __init__(self, module: Module, *, heaviest: bool) -> None:
        self._module = module
        self._pick = max if heaviest else min
        self._choices: dict[Array, int] = {}
        self._written: dict[str, int] = {}

    def choose(self, conditional: Instruction, predicate: Held) -> int:
        """Returns a branch's position. Conditionals that share a predicate, as the two passes do, take the same."""
        written = [self._written_bytes(callee) for callee in conditional.callees()] or [0]
        choice = written.index(self._pick(written))
        if found := arrays([predicate]):
            choice = self._choices.setdefault(_before_conversions(found[0]), choice)
        return min(choice, len(written) - 1)

    def _written_bytes(self, name: str) -> int:
        """Adds up what a computation writes, placeholders aside, as a cheap guide to which branch needs more."""
        if name not in self._written:
            self._written[name] = 0
            for instruction in self._module.computations[name].instructions.values():
                if instruction.opcode in ("call", "conditional", "while"):
                    self._written[name] += max(map(self._written_bytes, instruction.callees()), default=0)
                elif instruction.opcode not in _WRITE_NOTHING:
                    self._written[name] += instruction.shape.logical_bytes
        return self._written[name]


def _before_conversions(predicate: Array) -> Array:
    """Returns the predicate as the user gave it, since each conditional converts and clamps it for itself."""
    while (op := predicate.op) and op.instruction.opcode in ("convert", "clamp") and op.inputs:
        predicate = next((array for array in op.inputs if not array.is_static), op.inputs[0])
    return predicate
