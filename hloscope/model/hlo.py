"""An HLO module: computations of instructions, with the metadata that leads back to the user's code."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from hloscope.model.attributes import Attributes
from hloscope.model.shapes import Shape, ShapeIndex


class Source(NamedTuple):
    """A line of a source file, as the compiling process saw it."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def short(self) -> str:
        name = self.file.rpartition("\\" if self.file[1:3] == ":\\" else "/")[2]
        return f"{name}:{self.line}"


class Frame(NamedTuple):
    source: Source
    function: str
    parent: int
    """This is the calling frame's id, or 0 for the outermost frame."""
    column: int = 0


class Instruction(NamedTuple):
    """One line of HLO. It is a named tuple, since large modules hold hundreds of thousands."""

    name: str
    opcode: str
    shape: Shape
    operands: Sequence[str]
    """Operands are given by name. `a#1` is element 1 of the tuple `a`, where the text hides a get-tuple-element."""
    literal: str
    """The literal is a constant's value or a parameter's number."""
    attributes: Attributes
    op_name: str
    location: int | Source | None
    """The location is a stack frame id, or a line where the dump has no frame tables."""
    computation: str

    @property
    def parameter_number(self) -> int:
        return int(self.literal) if self.literal.isdecimal() and len(self.literal) < 10 else 0

    @property
    def tuple_index(self) -> int:
        return self.attributes.tuple_index

    def callees(self) -> tuple[str, ...]:
        """Names the called computations in schedule order: condition before body, branches by position, true first."""
        return self.attributes.callees

    def branch_label(self, position: int) -> str:
        """Returns what the user would call this instruction's callee at `position`."""
        if self.opcode == "while":
            return ("condition", "body")[position]
        if len(self.callees()) == 2:
            true_position = 0 if self.attributes.has_true_branch_first else 1
            return "true branch" if position == true_position else "false branch"
        return f"branch {position}"


def split_operand(operand: str) -> tuple[str, ShapeIndex]:
    """Splits an operand into a name and a shape index, so that `a#0#1` gives ("a", (0, 1))."""
    name, _, path = operand.partition("#")
    return name, _shape_index(path)


@lru_cache(maxsize=1 << 12)
def _shape_index(path: str) -> ShapeIndex:
    return tuple(map(int, path.split("#"))) if path else ()


@dataclass(frozen=True, slots=True)
class Computation:
    name: str
    instructions: Mapping[str, Instruction]
    """The instructions are in printed order, which puts operands first."""
    root: Instruction

    def output(self, position: int) -> Instruction | None:
        """Returns what makes that element of the root, if the root is a tuple."""
        if self.root.opcode != "tuple" or position >= len(self.root.operands):
            return None
        return self.instructions.get(self.root.operands[position])


class LazyComputations(Mapping[str, Computation]):
    """Computations that are parsed on first use."""

    @abstractmethod
    def output(self, name: str, position: int) -> Instruction | None:
        """Does what `Computation.output` does, without parsing the rest of the computation."""


CONTROL_FLOW = frozenset({"while", "conditional", "call", "async-start", "call-start"})
_NEVER_NAMED = frozenset({"parameter", "constant", "tuple", "get-tuple-element", "copy"})


@dataclass(frozen=True)
class Module:
    name: str
    attributes: Attributes
    computations: Mapping[str, Computation]
    """A computation is parsed on first use, since most of a large module is fusion bodies that nobody asks about."""
    entry_name: str
    frames: Mapping[int, Frame]

    @property
    def entry(self) -> Computation:
        return self.computations[self.entry_name]

    @cached_property
    def parameters(self) -> Mapping[int, Instruction]:
        """Returns the entry's parameters by number, in printed order."""
        return {i.parameter_number: i for i in self.entry.instructions.values() if i.opcode == "parameter"}

    @property
    def is_scheduled(self) -> bool:
        return self.attributes.is_scheduled

    @property
    def partitions(self) -> int:
        return self.attributes.partitions

    @cached_property
    def has_op_names(self) -> bool:
        """Tells whether the dump has metadata. A module with no op at all has nothing to name."""
        if any(i.op_name for i in self.instructions() if i.opcode not in _NEVER_NAMED):
            return True
        return all(i.opcode in _NEVER_NAMED for i in self.instructions())

    def instructions(self) -> Iterator[Instruction]:
        """Yields the instructions of the computations that `walk` gives, which leaves out fusion bodies."""
        return (instruction for computation, _ in self.walk() for instruction in computation.instructions.values())

    def walk(self) -> list[tuple[Computation, Instruction | None]]:
        """Returns the entry and what it reaches by control flow, each once with its caller. Callers come first."""
        return self._walked

    @cached_property
    def _walked(self) -> list[tuple[Computation, Instruction | None]]:
        walked = []
        pending: list[tuple[str, Instruction | None]] = [(self.entry_name, None)]
        seen = {self.entry_name}
        while pending:
            name, caller = pending.pop()
            computation = self.computations[name]
            walked.append((computation, caller))
            for instruction in computation.instructions.values():
                if instruction.opcode in CONTROL_FLOW:
                    for callee in instruction.callees():
                        if callee not in seen:
                            seen.add(callee)
                            pending.append((callee, instruction))
        return walked

    def stack(self, location: int | Source | None) -> list[Frame]:
        """Returns the call stack, outermost frame first. It is empty where the dump has no frame tables."""
        frames = []
        frame = self.frames.get(location) if isinstance(location, int) else None
        while frame:
            frames.append(frame)
            frame = self.frames.get(frame.parent)
        return frames[::-1]

    def output(self, computation: str, position: int) -> Instruction | None:
        if isinstance(self.computations, LazyComputations):
            return self.computations.output(computation, position)
        return self.computations[computation].output(position)

    def fused(self, instruction: Instruction) -> list[Instruction]:
        """Returns the ops inside a fusion, with nested fusions opened. Any other instruction stands for itself."""
        found, pending, seen = [], [instruction], set()
        while pending:
            current = pending.pop()
            if current.opcode != "fusion":
                found.append(current)
                continue
            for callee in current.callees():
                if callee not in seen:
                    seen.add(callee)
                    pending.extend(reversed(list(self.computations[callee].instructions.values())))
        return found
