"""Follows each value from where it is made to where it is read.

Tuples, bitcasts, calls and control flow only hand values on, so they are no uses. XLA's `Used values` list says the
same, but is the largest file of a dump and is often left behind.

One walk through the schedule notes which buffers each instruction's result consists of. Take `t = tuple(a, b)`, `w =
while(t)` and `y = negate(get-tuple-element(w, 1))`, with a body that changes only the first element. Then `t` consists
of [a, b], and `w` of [p, b], where the phi p merges a with what the body makes. So `y` is a use of b itself. Phis and
copies are linked to their origins both ways: `lineage` goes back, and `descent` goes on.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hloscope.frameworks.base import BACKWARD_PASS, Kind, Phase
from hloscope.memory.schedule import Schedule
from hloscope.model.assignment import Allocation, Value
from hloscope.model.hlo import Instruction, split_operand
from hloscope.model.shapes import Shape, ShapeIndex


@dataclass(eq=False, slots=True)
class Buffer:
    """A value with its place and time. The links are filled in by `Flow` and read-only afterwards."""

    value: Value
    allocation: Allocation
    instruction: Instruction | None
    size_bytes: int
    start: int
    end: int
    uses: list[int] = field(default_factory=list)
    """These steps read the buffer, in order."""
    merges: tuple[Buffer, ...] = ()
    """These are the values that flow into a phi, or the original of a copy."""
    successors: tuple[Buffer, ...] = ()
    """The buffer flows into these phis and copies."""
    after_forward: bool = False
    """This is true if the buffer is made by the backward pass, or from its results."""

    def __repr__(self) -> str:
        return f"<{self.value.name} {self.value.shape.text} {self.start}-{self.end}>"

    @property
    def is_temporary(self) -> bool:
        return self.allocation.kind == "temporary"

    @property
    def slot(self) -> tuple[int, int, int]:
        return self.allocation.number, self.value.offset_bytes, self.size_bytes

    @property
    def is_copy(self) -> bool:
        return bool(self.merges) and not self.value.is_phi

    @property
    def is_workspace(self) -> bool:
        """A library's scratch is the last element of its call's result, and is plain bytes that nothing reads.

        A call that takes a slice of a stack may be fused with the slicing.
        """
        call, shape = self.instruction, self.value.shape
        if call is None or call.opcode not in ("custom-call", "fusion") or self.uses or len(shape.dimensions) != 1:
            return False
        return shape.element_type in ("s8", "u8") and self.value.shape_index == (len(call.shape.elements) - 1,)

    @property
    def op_name(self) -> str:
        return self.instruction.op_name if self.instruction else ""


Held = Any
"""What an instruction holds is a Buffer, None, or a list of these that is nested like a tuple shape."""

_HANDS_ON = frozenset({"bitcast", "opt-barrier", "add-dependency", "domain"})
_NO_USE = _HANDS_ON | {"tuple", "get-tuple-element", "parameter", "while", "conditional", "call"}
_MAKE_NO_VALUE = _NO_USE | {"copy"}
"""Any buffer that these define is a phi or a copy of another."""


class Flow:
    def __init__(self, schedule: Schedule, buffers: list[Buffer]) -> None:
        self.schedule = schedule
        self.held: dict[str, Held] = {}
        """This has the buffers that each instruction's result consists of."""
        self.inputs: dict[int, list[Buffer]] = {}
        """This has the buffers that each step reads."""
        self.results: dict[str, dict[ShapeIndex, Buffer]] = {}
        """This has the buffers that each instruction defines, pointer tables aside."""
        self.after_forward = [False] * (len(schedule.steps) + 1)
        for buffer in buffers:
            name, index, _, _, _, shape = buffer.value
            if not shape.is_tuple:
                self.results.setdefault(name, {})[index] = buffer
        for step, instruction in enumerate(schedule.steps):
            if instruction:
                self._visit(step, instruction)

    def operand(self, name: str) -> Held:
        if "#" not in name:
            return self.held.get(name)
        name, path = split_operand(name)
        return element(self.held.get(name), path)

    def root(self, computation: str) -> Held:
        module = self.schedule.module
        return self.held.get(module.computations[computation].root.name) if module else None

    def readers(self, buffer: Buffer) -> list[int]:
        """Gives the steps that compute with the value, also after it has passed through phis and copies."""
        if not buffer.successors:
            return buffer.uses
        family = list(descent(buffer))
        copies = {b.start for b in family if b.is_copy}
        steps = self.schedule.steps
        uses = {use for b in family for use in b.uses} - copies
        return sorted(use for use in uses if (i := steps[use]) and not i.opcode.startswith("copy"))

    def _visit(self, step: int, instruction: Instruction) -> None:
        name, opcode, held = instruction.name, instruction.opcode, self.held
        operands = []
        for operand in instruction.operands:  # quicker than a comprehension, for so few
            operands.append(held.get(operand) or self.operand(operand))
        after_forward = _reads(instruction) and self._record_reads(step, instruction, operands)
        own = self.results.get(name)
        if own is None:
            held[name] = self._passed_on(instruction, operands)
        elif opcode not in _MAKE_NO_VALUE and () in own:  # most instructions
            held[name] = buffer = own[()]
            buffer.after_forward = after_forward
        else:
            passed = self._passed_on(instruction, operands)
            held[name] = _overlay(instruction.shape, (), own, passed)
            for index, buffer in own.items():
                buffer.after_forward = after_forward
                if merged := self._merged(instruction, index, operands, passed):
                    _link(buffer, merged)

    def _record_reads(self, step: int, instruction: Instruction, operands: list[Held]) -> bool:
        """Returns whether the step comes after the forward pass."""
        self.inputs[step] = read = []
        for buffer in leaves(operands):
            if not buffer.uses or buffer.uses[-1] != step:
                buffer.uses.append(step)
                read.append(buffer)
        self.after_forward[step] = after_forward = self._is_after_forward(instruction, read)
        return after_forward

    def _is_after_forward(self, instruction: Instruction, read: list[Buffer]) -> bool:
        framework = self.schedule.framework
        phase = framework.phase(instruction.op_name)
        if (
            instruction.opcode == "copy"
            and read
            and all(buffer.instruction and buffer.instruction.opcode == "parameter" for buffer in read)
        ):
            return False  # it has the name of whichever reader made it necessary, and the forward pass may read it too
        if phase in BACKWARD_PASS:
            # TensorFlow names a forward loop's empty stacks after the gradient that will need them.
            is_empty_stack = framework.kind(instruction.op_name) is Kind.EMPTY_STACK
            return not is_empty_stack and any(buffer.allocation.kind != "constant" for buffer in read)
        if phase is Phase.FORWARD:
            return False
        return any(buffer.after_forward for buffer in read) or any(
            framework.is_backward(region.owner.op_name) for region in self.schedule.enclosing(instruction)
        )

    def _passed_on(self, instruction: Instruction, operands: list[Held]) -> Held:
        opcode = instruction.opcode
        first = operands[0] if operands else None
        if opcode in _HANDS_ON or opcode in ("while", "copy"):
            return first
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element":
            return element(first, (instruction.tuple_index,))
        if opcode == "parameter":
            return self._argument(instruction)
        if opcode in ("call", "conditional", "async-start"):
            root = self.root(instruction.callees()[0]) if instruction.callees() else None
            return [operands, root] if opcode == "async-start" else root
        # A `-start` gives (operands, result, ...), but `copy-start` (result, operand, ...). `-done` takes the result.
        if opcode == "copy-start":
            return [None, first]
        if opcode.endswith("-start"):
            return [first if len(operands) == 1 else operands] if instruction.shape.is_tuple else None
        if opcode.endswith("-done") and isinstance(first, list):
            return element(first, (0 if opcode == "copy-done" else 1,))
        return first if opcode.endswith(("-done", "-update")) else None

    def _argument(self, parameter: Instruction) -> Held:
        caller = self.schedule.callers.get(parameter.computation)
        if caller is None:
            return None
        if caller.opcode == "conditional":
            position = caller.callees().index(parameter.computation) + 1
        else:
            position = parameter.parameter_number
        return self.operand(caller.operands[position]) if position < len(caller.operands) else None

    def _merged(self, instruction: Instruction, index: ShapeIndex, operands: list[Held], passed: Held) -> list[Buffer]:
        if instruction.opcode == "conditional":
            return leaves([element(self.root(callee), index) for callee in instruction.callees()])
        if instruction.opcode == "while":
            states = [self.root(callee) for callee in instruction.callees()[1:]] + [passed]
            return leaves([element(state, index) for state in states])
        if instruction.opcode in ("parameter", "copy"):
            return leaves([element(passed, index)])
        if instruction.opcode == "copy-start" and index == (0,):
            return leaves(operands)
        return []


def _reads(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    return not instruction.callees() if opcode == "async-start" else opcode not in _NO_USE


def _link(buffer: Buffer, merged: list[Buffer]) -> None:
    buffer.merges = tuple(dict.fromkeys(merged))
    for earlier in buffer.merges:
        earlier.successors += (buffer,)
        buffer.after_forward = buffer.after_forward or earlier.after_forward


def leaves(held: Held) -> list[Buffer]:
    if not isinstance(held, list):
        return [held] if held else []
    found = []
    for item in held:
        if isinstance(item, list):
            found += leaves(item)
        elif item:
            found.append(item)
    return found


def element(held: Held, index: ShapeIndex) -> Held:
    for position in index:
        if not isinstance(held, list) or position >= len(held):
            return None
        held = held[position]
    return held


def lineage(buffer: Buffer) -> Iterator[Buffer]:
    """Gives the buffer, and what flows into it through phis and copies, nearest first."""
    return _reach(buffer, "merges")


def descent(buffer: Buffer) -> Iterator[Buffer]:
    """Gives the buffer, and the phis and copies that it flows into, nearest first."""
    return _reach(buffer, "successors")


def _reach(buffer: Buffer, link: str) -> Iterator[Buffer]:
    queue, seen = [buffer], {buffer}
    for current in queue:
        yield current
        for other in getattr(current, link):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def _overlay(shape: Shape, index: ShapeIndex, own: dict[ShapeIndex, Buffer], passed: Held) -> Held:
    if not shape.is_tuple:
        return own.get(index) or passed
    return [_overlay(part, (*index, i), own, element(passed, (i,))) for i, part in enumerate(shape.elements)]
