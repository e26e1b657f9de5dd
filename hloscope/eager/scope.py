"""One run of one computation within a trace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

from hloscope.eager.ops import Held, Op, element
from hloscope.frameworks.base import Phase
from hloscope.model.hlo import Instruction, split_operand


@dataclass(slots=True)
class Scope:
    arguments: dict[str, Held]
    """By parameter number, as the text has it."""
    call: Instruction | None = None
    """Lends its source line to instructions that have none."""
    prefix: str = ""
    """The op name of the call, to which names in here may be relative."""
    phase: Phase | None = None
    """The call's, if that is in a forward or a backward pass. It holds for every op in here."""
    ops_by_name: dict[str, Op] = field(default_factory=dict)

    def site(self, instruction: Instruction) -> Instruction:
        return instruction if self.call is None or instruction.location else self.call


def result_named(results: Mapping[str, Held], operand: str) -> Held:
    """`a#1` is element 1 of `a`, where the text hides a get-tuple-element."""
    name, path = split_operand(operand)
    return reduce(element, path, results[name])
