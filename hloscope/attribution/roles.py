"""Finds what each buffer is for: weights, optimizer state, gradients, activations and so on."""

from __future__ import annotations

import math
from functools import cached_property

from hloscope.attribution.arguments import Arguments
from hloscope.attribution.origins import Attribution
from hloscope.frameworks.base import Kind, Phase
from hloscope.memory.flow import Buffer, descent, lineage
from hloscope.model.roles import Role

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-", "ragged-all-to-all", "reduce-scatter", "recv")


class Roles:
    def __init__(self, attribution: Attribution, arguments: Arguments) -> None:
        self._attribution, self.arguments = attribution, arguments
        self._timeline = timeline = attribution.timeline
        self._schedule, self._flow = timeline.schedule, timeline.flow
        self._known: dict[Buffer, Role] = {}

    def of(self, buffer: Buffer) -> Role:
        """An argument's or an output's allocation keeps its role while it is lent to other values."""
        if buffer not in self._known:
            self._known[buffer] = self._find(buffer)
        return self._known[buffer]

    @cached_property
    def at_peak(self) -> dict[Role, int]:
        """Gives the bytes of every role, which add up to the peak."""
        totals = dict.fromkeys(Role, 0)
        for buffer, size_bytes in self._timeline.at_peak.items():
            totals[self.of(buffer)] += size_bytes
        return totals

    def is_from_data(self, buffer: Buffer) -> bool:
        """Tells whether the value depends on the inputs. A cast weight, an iota or a mask does not."""
        return any(origin in self._from_data for origin in (lineage(buffer) if buffer.merges else (buffer,)))

    def waits_for_backward(self, buffer: Buffer) -> bool:
        framework = self._schedule.framework
        made_in = framework.phase(self._attribution.producer(buffer).op_name)
        if made_in is not Phase.RECOMPUTED and self._attribution.producer(buffer).after_forward:
            return False
        return any(
            self._flow.after_forward[step] and self._is_backward_step(step) for step in self._flow.readers(buffer)
        )

    def _find(self, buffer: Buffer) -> Role:
        allocation = buffer.allocation
        if allocation.parameter is not None:
            return self.arguments.roles.get(allocation.parameter, Role.INPUTS)
        if allocation.kind == "constant":
            return Role.CONSTANTS
        if allocation.kind == "output":
            return Role.GRADIENTS if self._is_returned_gradient(buffer) else Role.OUTPUTS
        if buffer.value.shape.is_tuple or buffer.is_workspace:
            return Role.SCRATCH
        if self._is_communicated(buffer):
            return Role.COMMUNICATION
        # An empty stack, or a gradient's zeros, has the role of what a loop makes of it.
        final = self._final_form(buffer)
        if final.after_forward and self.is_like_a_weight(final):
            return Role.GRADIENTS
        # A loop's stack is there for the backward pass whatever it holds.
        if self.waits_for_backward(final) and (final.value.is_phi or final.successors or self.is_from_data(final)):
            return Role.ACTIVATIONS
        return Role.SCRATCH

    def _final_form(self, buffer: Buffer) -> Buffer:
        if not self._schedule.regions:
            return buffer
        is_start = buffer.successors and (buffer.value.is_phi or self._attribution.is_fill(buffer))
        later = (b for b in descent(buffer) if b.instruction and b.instruction.name in self._schedule.regions)
        return (next(later, None) if is_start else None) or self._attribution.loop_result(buffer) or buffer

    def _is_backward_step(self, step: int) -> bool:
        """An optimizer comes after the forward pass too, but what waits for it is no activation."""
        instruction, framework = self._schedule.steps[step], self._schedule.framework
        if instruction is None or framework.is_backward(instruction.op_name) or "/" not in instruction.op_name:
            return True
        around = [region.owner for region in self._schedule.enclosing(instruction)]
        return any(framework.is_backward(op.op_name) for op in around + self._schedule.fused(instruction))

    def _is_returned_gradient(self, buffer: Buffer) -> bool:
        producer, framework = self._attribution.producer(buffer), self._schedule.framework
        is_named = producer.op_name and framework.kind(producer.op_name) is not Kind.BOUNDARY
        is_backward = framework.is_backward(producer.op_name) if is_named else producer.after_forward
        return is_backward and self.is_like_a_weight(buffer)

    def is_like_a_weight(self, buffer: Buffer) -> bool:
        return _outline(buffer) in self._weight_outlines

    @property
    def _arguments(self) -> list[Buffer]:
        return [buffer for buffer in self._timeline.residents if buffer.allocation.parameter is not None]

    @cached_property
    def _weight_outlines(self) -> set[tuple[int, int]]:
        return {_outline(b) for b in self._arguments if self.of(b) is Role.WEIGHTS}

    def _is_communicated(self, buffer: Buffer) -> bool:
        module = self._schedule.module
        if module is None or module.partitions == 1:
            return False
        maker = self._attribution.producer(buffer).instruction
        return any(op.opcode.startswith(_COLLECTIVES) for op in self._schedule.fused(maker))

    @cached_property
    def _from_data(self) -> set[Buffer]:
        # If every argument is differentiated, all of them are the data.
        found = {b for b in self._arguments if self.of(b) is Role.INPUTS} or set(self._arguments)
        inputs, results_of = self._flow.inputs, self._flow.results
        for step, name in enumerate(self._schedule.names):
            if results := results_of.get(name):
                reads_data = not found.isdisjoint(inputs.get(step, ()))
                for buffer in results.values():
                    if reads_data or not found.isdisjoint(buffer.merges):
                        found.add(buffer)
        return found


def _outline(buffer: Buffer) -> tuple[int, int]:
    """Gives what a weight and its gradient share, even if XLA transposes one or merges its dimensions.

    An activation's cotangent may have as many elements, but then has a batch's large dimension too.
    """
    dimensions = buffer.value.shape.dimensions
    return math.prod(dimensions), max(dimensions, default=0)
