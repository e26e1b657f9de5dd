"""Finds the outputs that could take over an argument's memory."""

from __future__ import annotations

from collections.abc import Callable

from hloscope.frameworks.base import Framework, Kind
from hloscope.memory.flow import Buffer, leaves
from hloscope.memory.timeline import Timeline

NOT_IN_PLACE = ("dot", "convolution", "custom-call", "fft")
"""These ops cannot write over their own operand."""


def donation_pairs(timeline: Timeline, producer_of: Callable[[Buffer], Buffer]) -> dict[Buffer, Buffer]:
    """Pairs each output with an argument of its shape that is not aliased yet, in order as JAX pairs them."""
    spare: dict[str, list[Buffer]] = {}
    for buffer in sorted(timeline.residents, key=lambda b: -(b.allocation.parameter or 0)):
        if buffer.allocation.kind == "argument" and not buffer.allocation.is_live_out:
            spare.setdefault(buffer.value.shape.text, []).append(buffer)
    pairs = {}
    for output in timeline.residents:
        alike = spare.get(output.value.shape.text) if output.allocation.kind == "output" else None
        # A gradient has its weight's shape, but the caller still needs the weight.
        if alike and not _is_gradient(timeline.schedule.framework, producer_of(output)):
            pairs[output] = alike.pop()
    return pairs


def donated_results(timeline: Timeline) -> dict[Buffer, Buffer]:
    """Pairs each donated argument with the result that takes its place."""
    module = timeline.schedule.module
    returned = leaves([timeline.flow.root(module.entry.name)]) if module else []
    results = {result.allocation.number: result for result in returned}
    arguments = (buffer for buffer in timeline.residents if buffer.allocation.kind == "argument")
    return {a: result for a in arguments if (result := results.get(a.allocation.number, a)) is not a}


def _is_gradient(framework: Framework, producer: Buffer) -> bool:
    if producer.op_name and framework.kind(producer.op_name) is not Kind.BOUNDARY:
        return framework.is_backward(producer.op_name)
    return producer.after_forward
