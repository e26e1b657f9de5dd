"""Finds a loop's stacks, the values that hold them, their readers, and whether they exist before they are needed."""

from __future__ import annotations

from hloscope.causes.constructs import is_stack, loop_state
from hloscope.causes.evidence import Evidence
from hloscope.frameworks.base import Phase
from hloscope.memory.flow import Buffer, descent, lineage
from hloscope.memory.replay import release, saving
from hloscope.memory.spans import Span
from hloscope.model.hlo import Instruction

_LAYOUT_ONLY = frozenset({"parameter", "bitcast", "reshape", "transpose", "copy", "tuple"})
_EARLY_SHARE = 1 / 3
"""Stacks count as early if making them late saves this share of them.

Two loops that need their stacks in turn save nearly half, and two that need them together save nothing.
"""


def stacks_of(evidence: Evidence, loop: Instruction) -> list[Buffer]:
    return [result for result in loop_state(evidence, loop) if is_stack(evidence, result)]


def starts_empty(evidence: Evidence, stack: Buffer) -> bool:
    """Tells whether the stack holds nothing but a constant, or no value at all, before its loop."""
    if not stack.merges:
        return False
    first = evidence.attribution.producer(stack.merges[-1])
    read = evidence.flow.inputs.get(first.start, ())
    return first.allocation.parameter is None and not any(b.value.shape.dimensions for b in read)


def carry_bytes(evidence: Evidence, loop: Instruction) -> int:
    """Gives the size of what one trip hands to the next."""
    return sum(result.size_bytes for result in loop_state(evidence, loop) if not is_stack(evidence, result))


def slots(stacks: list[Buffer]) -> int:
    """Gives the number of trips that the stacks have room for."""
    return max(size for stack in stacks for size in (*stack.value.shape.dimensions[:1], 1))


def residuals(evidence: Evidence, loop: Instruction) -> list[Buffer]:
    """Gives the loop's stacks that only the backward pass reads."""
    if evidence.framework.phase(loop.op_name) is Phase.BACKWARD:
        return []
    return [stack for stack in stacks_of(evidence, loop) if _is_read_by_backward(evidence, loop, stack)]


def _is_read_by_backward(evidence: Evidence, loop: Instruction, stack: Buffer) -> bool:
    schedule, readers = evidence.schedule, later_readers(evidence, loop, stack)
    if loop.op_name:
        return bool(readers) and all(evidence.flow.after_forward[step] for step in readers)
    # With no metadata, the backward pass shows as a later loop.
    return bool(readers) and all(schedule.enclosing(schedule.steps[step]) for step in readers)


def later_readers(evidence: Evidence, loop: Instruction, stack: Buffer) -> list[int]:
    """Gives the steps after the loop that compute with the stack, in whichever layout."""
    copies = rearranged(evidence, stack)
    steps = {step for form in (stack, *copies) for step in evidence.flow.readers(form)}
    return sorted(step for step in steps - {copy.start for copy in copies} if step > evidence.schedule.step(loop))


def rearranged(evidence: Evidence, stack: Buffer) -> list[Buffer]:
    """Finds the stack's copies in another order. XLA transposes a whole stack at once, and Diffrax sorts its own."""
    found = []
    for step in evidence.flow.readers(stack):
        opcodes = {op.opcode for op in evidence.schedule.fused(evidence.schedule.steps[step])}
        if "gather" in opcodes or opcodes <= _LAYOUT_ONLY:
            found += [result for result in evidence.results_at(step) if result.size_bytes == stack.size_bytes]
    return found


def later_forms(evidence: Evidence, stacks: list[Buffer]) -> set[Buffer]:
    """Gives the stacks, their rearranged copies, and the phis that those flow into."""
    return {b for stack in stacks for form in (stack, *rearranged(evidence, stack)) for b in descent(form)}


def holders(evidence: Evidence, loop: Instruction, stacks: list[Buffer], among: list[Buffer]) -> list[Buffer]:
    """Picks the values that are these stacks at one time or another."""
    inside, places = evidence.steps_inside(loop), {stack.slot for stack in stacks}
    later = later_forms(evidence, stacks)
    rewritten = [b for b in later if b.instruction and b.instruction.opcode == "while"]
    family = later.union(*map(lineage, rewritten))
    return [b for b in among if b in family or (b.slot in places and b.start in inside)]


class EarlyStacks:
    """Finds the stacks of consecutive loops that are live together without being needed together."""

    def __init__(self, evidence: Evidence, free: list[Buffer]) -> None:
        self._timeline = timeline = evidence.timeline
        self.loops: list[Instruction] = []
        self.needed_at: dict[Buffer, int] = {}
        """This gives the step at which each early stack is first needed, and is empty if none is early."""
        for loop in evidence.constructs("while"):
            if evidence.framework.phase(loop.op_name) is Phase.FORWARD and residuals(evidence, loop):
                continue  # the backward pass needs these together, whenever they are made
            stacks = [stack for stack in stacks_of(evidence, loop) if starts_empty(evidence, stack)]
            held = holders(evidence, loop, stacks, free) if stacks else []
            if evidence.bytes_at_peak(held):
                self.loops.append(loop)
                needed = _first_need(evidence, loop, stacks)
                self.needed_at.update({b: max(needed, self.needed_at.get(b, 0)) for b in held})
        least_bytes = _EARLY_SHARE * evidence.bytes_at_peak(self.needed_at)
        written = [loop for loop in self.loops if evidence.framework.phase(loop.op_name) is not Phase.BACKWARD]
        if len(written) < 2 or saving(timeline, self.edit()) < least_bytes:
            self.loops, self.needed_at = [], {}

    def edit(self) -> list[Span]:
        return [span for b, step in self.needed_at.items() for span in release(self._timeline, b, last=step - 1)]


def _first_need(evidence: Evidence, loop: Instruction, stacks: list[Buffer]) -> int:
    """A stack is first needed when its loop starts. A loop that a checkpoint repeats could wait for its readers."""
    readers = []
    if evidence.framework.phase(loop.op_name) is Phase.RECOMPUTED:
        readers = [step for stack in stacks for step in later_readers(evidence, loop, stack)]
    return min(readers, default=evidence.schedule.first_step(loop))
