"""These are the questions that several detectors ask about loops, conditionals and fusions."""

from __future__ import annotations

from collections.abc import Iterable

from hloscope.causes.evidence import Evidence
from hloscope.frameworks.base import Kind
from hloscope.memory.flow import Buffer
from hloscope.model.hlo import Instruction

Group = list[tuple[Instruction, list[Buffer]]]
"""A group pairs each construct with the buffers that it is to blame for."""

_COMPARABLE = 8
"""A value this many times smaller than its neighbours is a bias or a mask, not one of the terms."""


def buffers_of(group: Group) -> list[Buffer]:
    return list(dict.fromkeys(buffer for _, buffers in group for buffer in buffers))


def largest_first(evidence: Evidence, group: Group) -> list[Instruction]:
    return [construct for construct, _ in sorted(group, key=lambda pair: -evidence.bytes_at_peak(pair[1]))]


def comparable(buffers: Iterable[Buffer]) -> list[Buffer]:
    listed = list(buffers)
    largest = max((buffer.size_bytes for buffer in listed), default=0)
    return [buffer for buffer in listed if _COMPARABLE * buffer.size_bytes >= largest]


def is_users_loop(evidence: Evidence, loop: Instruction) -> bool:
    """Tells the user's own loops from those that XLA makes of a scatter, or that JAX hides in `solve` and others.

    XLA's loops keep the name of the op that they replace. JAX's own frames are not in the dump, so every op of a loop
    that JAX hides has the location of the one call.
    """
    framework = evidence.framework
    if loop.op_name and framework.kind(loop.op_name) is not Kind.LOOP:
        return False
    if not framework.is_in_inner_function(loop.op_name):
        return True
    locations = {op.location for op in evidence.ops_inside(loop) if framework.is_in_loop(op.op_name)}
    return len((locations | {loop.location}) - {None}) > 1


def loop_state(evidence: Evidence, loop: Instruction) -> list[Buffer]:
    """Gives the values that the loop changes. A value that it only passes through stays the outer buffer."""
    return list(evidence.flow.results.get(loop.name, {}).values())


def is_stack(evidence: Evidence, result: Buffer) -> bool:
    """Tells whether each trip writes one slice of this result of a loop."""
    updated = evidence.attribution.producer(result.merges[0]) if result.merges else result
    ops = evidence.schedule.fused(updated.instruction)
    whole = result.value.shape.logical_bytes  # a kernel may see the stack with its dimensions merged
    return any(op.opcode == "dynamic-update-slice" and op.shape.logical_bytes == whole for op in ops)
