"""Follows what a conditional inside a loop returns for the backward pass, through the stacks of the loops around it.

In `scan(cond(heavy, light))` under `grad`, the conditional returns a residual f32[B], the loop pushes it onto a stack
f32[T,B], and an outer loop may push that onto f32[S,T,B]. The search starts at each stack that only the backward pass
reads, and goes back through the pushes until it reaches a conditional.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hloscope.causes.constructs import is_stack, loop_state
from hloscope.causes.evidence import Evidence
from hloscope.causes.stacks import carry_bytes, slots, stacks_of
from hloscope.frameworks.base import Phase
from hloscope.memory.flow import Buffer, descent, leaves, lineage
from hloscope.memory.replay import release
from hloscope.memory.spans import Span
from hloscope.model.hlo import Instruction


class Stacked(NamedTuple):
    loop: Instruction
    conditionals: list[Instruction]
    stacks: list[Buffer]
    """These results of the loop hold the conditionals' residuals."""
    buffers: set[Buffer]
    """This has every form of the residuals: in the branches, in inner and outer stacks, and as zeros."""


def stacked_residuals(evidence: Evidence) -> Iterator[Stacked]:
    """Gives the stacked residuals of each outermost forward loop that has any."""
    taken: set[Buffer] = set()
    for loop in reversed(evidence.constructs("while")):
        stacks = [b for b in loop_state(evidence, loop) if b not in taken and _waits_as_stack(evidence, loop, b)]
        sources = {stack: found for stack in stacks if (found := _conditionals_behind(evidence, stack))}
        if sources:
            buffers = _forms(evidence, sources)
            taken |= buffers
            conditionals = {c.name: c for found in sources.values() for c in found}
            yield Stacked(loop, list(conditionals.values()), list(sources), buffers)


def checkpointed(evidence: Evidence, stacked: Stacked) -> list[Span]:
    """The stacks go, and each trip's input is stacked unless it is already. One trip's slices are still needed."""
    edits = [span for buffer in stacked.buffers for span in release(evidence.timeline, buffer)]
    last = max(buffer.end for buffer in stacked.buffers)
    input_bytes = slots(stacked.stacks) * carry_bytes(evidence, stacked.loop) * len(stacked.conditionals)
    kept_bytes = sum(b.size_bytes for b in stacks_of(evidence, stacked.loop) if b not in stacked.buffers)
    return [*edits, (evidence.schedule.first_step(stacked.loop), last, max(input_bytes - kept_bytes, 0))]


def _waits_as_stack(evidence: Evidence, loop: Instruction, result: Buffer) -> bool:
    if evidence.framework.phase(loop.op_name) is Phase.BACKWARD:
        return False
    readers = [step for step in evidence.flow.readers(result) if step > evidence.schedule.step(loop)]
    return bool(readers) and all(evidence.flow.after_forward[step] for step in readers) and is_stack(evidence, result)


def _conditionals_behind(evidence: Evidence, stack: Buffer) -> list[Instruction]:
    """Finds the conditionals that compute a value only for this stack, or for an inner stack that is pushed onto it."""
    found, queue = [], [stack]
    for current in queue:
        for value in _pushed(evidence, evidence.attribution.producer(current)):
            maker = value.instruction
            if maker and maker.opcode == "conditional" and _is_residual(evidence, maker, value):
                found.append(maker)
            elif maker and maker.opcode == "while" and value not in queue:
                queue.append(value)
    return found


def _is_residual(evidence: Evidence, conditional: Instruction, result: Buffer) -> bool:
    """A checkpointed branch returns only its inputs, and a real result has other readers than the push."""
    attribution, inside = evidence.attribution, evidence.steps_inside(conditional)
    origin = attribution.producer(result)
    if origin.start not in inside or attribution.is_fill(origin):
        return False
    carried = leaves(
        [evidence.flow.root(region.computation) for region in evidence.schedule.enclosing(conditional)[-1:]]
    )
    is_carried = any(result in lineage(state) for state in carried)
    return not is_carried and _only_push(evidence, evidence.flow.readers(result))


def _only_push(evidence: Evidence, steps: list[int]) -> bool:
    """On a GPU a push is asynchronous, and its second half holds the value too."""
    started = (step for step in steps if (op := evidence.schedule.steps[step]) and not op.opcode.endswith("-done"))
    return all(_does(evidence, step, "dynamic-update-slice") for step in started)


def _pushed(evidence: Evidence, writer: Buffer) -> list[Buffer]:
    """For a stack with one more slice written, gives the values that the slice is made from, behind any copies."""
    if writer.merges or not _does(evidence, writer.start, "dynamic-update-slice"):
        return []
    values = [b for b in evidence.flow.inputs.get(writer.start, ()) if b.size_bytes < writer.size_bytes]
    return [
        next((b for b in lineage(value) if not b.is_copy), value) for value in values if value.value.shape.dimensions
    ]


def _does(evidence: Evidence, step: int, opcode: str) -> bool:
    return any(op.opcode == opcode for op in evidence.schedule.fused(evidence.schedule.steps[step]))


def _forms(evidence: Evidence, stacks: Iterable[Buffer]) -> set[Buffer]:
    queue = list(stacks)
    found = set(queue)
    for buffer in queue:
        pushed = [value for value in _pushed(evidence, buffer) if _is_only_stored(evidence, value)]
        for other in (*buffer.merges, *buffer.successors, *pushed, *_inner_stacks(evidence, buffer)):
            if other not in found and other.is_temporary:
                found.add(other)
                queue.append(other)
    # Inside a loop, a stack is a parameter that shares the place of the loop's result.
    return found | {b for b in evidence.timeline.sizeable if evidence.attribution.loop_result(b) in found}


def _is_only_stored(evidence: Evidence, value: Buffer) -> bool:
    """JAX also moves the zeros of an inner conditional out of the loop, and pushes them from there."""
    is_returned = value.instruction is not None and value.instruction.opcode in ("conditional", "while")
    is_zeros = evidence.attribution.is_fill(evidence.attribution.producer(value))
    return (is_returned or is_zeros) and _only_push(evidence, value.uses)


def _inner_stacks(evidence: Evidence, stack: Buffer) -> list[Buffer]:
    """Finds the slices that the backward pass takes from a stack, where an inner loop slices them again."""

    def slices(buffer: Buffer) -> list[Buffer]:
        steps = {step for b in descent(buffer) for step in b.uses if evidence.flow.after_forward[step]}
        made = [b for step in steps if _does(evidence, step, "dynamic-slice") for b in evidence.results_at(step)]
        return [b for b in made if b.size_bytes < buffer.size_bytes]

    return [part for part in slices(stack) if slices(part)]
