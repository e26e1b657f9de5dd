"""A trace consists of the ops that eager mode dispatches, the arrays between them, and the scopes they run in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hloscope.frameworks.base import BACKWARD_PASS, Phase
from hloscope.model.errors import FormatError
from hloscope.model.hlo import Instruction, Source
from hloscope.model.shapes import Shape

Location = int | Source | None


class Op:
    __slots__ = (
        "calls",
        "depth",
        "follows_backward",
        "inputs",
        "instruction",
        "is_backward",
        "is_optional",
        "name",
        "outputs",
        "phase",
        "producers",
        "site",
        "step",
        "trips",
        "visit",
    )

    def __init__(
        self,
        instruction: Instruction,
        site: Instruction,
        name: str,
        phase: Phase,
        inputs: list[Array],
        depth: int,
        calls: tuple[Location, ...],
    ) -> None:
        self.instruction = instruction
        """This is the last of the instructions that the op was lowered to."""
        self.site = site
        """The op's source line is that of this instruction, which may be the call around the op."""
        self.name = name
        self.phase = phase
        self.is_backward = phase in BACKWARD_PASS
        self.inputs = inputs
        self.outputs: list[Array] = []
        self.depth = depth
        """The depth is the length of the longest chain of ops that leads to this one."""
        self.calls = calls
        """These are the locations of the calls, conditionals and loops around the op, outermost first."""
        self.trips = 1
        """The loops around the op run it this many times, as far as that is known."""
        self.is_optional = False
        """An optional op runs only if its result is read, even in a forward pass."""
        # order.py fills in the rest.
        self.step = -1
        self.visit = 0
        self.follows_backward = False
        """This is true if the op is part of the backward pass, or reads what was made from its results."""
        self.producers: Sequence[Op] = ()


class Array:
    __slots__ = (
        "base",
        "is_stack",
        "is_static",
        "is_taped",
        "kept_in",
        "last",
        "literal",
        "newest",
        "op",
        "rows",
        "shape",
        "size_bytes",
    )

    def __init__(self, shape: Shape, size_bytes: int, op: Op | None, is_static: bool) -> None:
        self.shape = shape
        self.size_bytes = size_bytes
        self.op = op
        self.is_static = is_static
        """A static array follows from constants alone."""
        self.base = self
        """A view shares the memory of its base."""
        self.literal: str | None = None
        """Only a scalar constant has a literal, which is its value."""
        self.is_stack = False
        """A stack stands for the versions of one value that a loop's other trips made."""
        self.newest: Array | None = None
        """For a stack, this is the traced trip's own version, which lives as long as the stack."""
        self.kept_in: Array | None = None
        """For a loop's value, this is the stack of its other versions."""
        self.rows: Array | None = None
        """For an array that a scan took apart or put together, this is the stack of its separate rows."""
        # lifetimes.py fills in the rest.
        self.is_taped = False
        self.last = -1

    @property
    def owner(self) -> Array:
        """Returns the array at the end of a chain of views. Once a trace is finished, that is each view's base."""
        array = self
        while array.base is not array:
            array = array.base
        return array

    def view(self, op: Op | None, *, is_static: bool) -> Array:
        """Returns a new value in the same memory, which is ready once `op` has run."""
        view = Array(self.shape, self.size_bytes, op, is_static)
        view.base, view.is_stack, view.rows = self, self.is_stack, self.rows
        return view


Held = Any
"""An instruction's result is an Array, or a list of them nested like a tuple shape."""


@dataclass(slots=True)
class Scope:
    """One run of one computation within a trace."""

    arguments: dict[str, Held]
    """The keys are parameter numbers, as the text has them."""
    call: Instruction | None = None
    """The call lends its source line to instructions that have none."""
    prefix: str = ""
    """The op names of the computation may be relative to this one, which is the call's."""
    phase: Phase | None = None
    """If the call lies in a forward or a backward pass, so does every op of the computation."""
    calls: tuple[Location, ...] = ()
    ops_by_name: dict[str, Op] = field(default_factory=dict)

    def site(self, instruction: Instruction) -> Instruction:
        return instruction if self.call is None or instruction.location else self.call


def arrays(held: Held) -> list[Array]:
    if not isinstance(held, list):
        return [held]
    for item in held:
        if isinstance(item, list):
            return [array for part in held for array in arrays(part)]
    return held


def element(held: Held, position: int) -> Held:
    if not isinstance(held, list) or position >= len(held):
        raise FormatError("an instruction takes an element that its operand does not have")
    return held[position]
