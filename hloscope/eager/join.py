"""Joins the compiled timeline to an eager run, on what survives optimisation: op name, source line and size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Protocol

from hloscope.frameworks.locator import Locator
from hloscope.frameworks.names import primitive
from hloscope.memory.flow import Buffer
from hloscope.memory.timeline import Timeline
from hloscope.model.eager import EagerOp, EagerOps, EagerRun
from hloscope.model.hlo import Instruction, Source


class Origins(Protocol):
    """Says where buffers and instructions come from. `attribution/` implements it, and lies in a later layer."""

    @property
    def locator(self) -> Locator: ...

    def source(self, buffer: Buffer) -> Source | None: ...

    def op_name(self, buffer: Buffer) -> str: ...


class Join:
    def __init__(self, timeline: Timeline, attribution: Origins, run: EagerRun) -> None:
        self._timeline, self._attribution, self._run = timeline, attribution, run
        self._ops = EagerOps.of(run.ops)

    @cached_property
    def step(self) -> int:
        """Finds the eager step that runs the same op as the compiled peak.

        Of several matches, or of all steps when the run never reaches the op, the fullest is taken. That gives the
        smallest excess that the evidence allows.
        """
        fused = self._timeline.schedule.fused(self._timeline.peak_instruction)
        inside = [instruction for instruction in fused if instruction.opcode != "parameter"]
        return max(self._matching_steps(inside), key=self._run.live_bytes.__getitem__)

    def _matching_steps(self, instructions: list[Instruction]) -> Sequence[int]:
        """Finds the steps with the instructions' op names, or else their primitives and pass, or else their lines."""
        ops = self._ops
        wanted = [EagerOp(i.op_name, self._attribution.locator.source(i)) for i in instructions]
        lines = {op.source for op in wanted if op.source}
        on_line = [step for step, source in enumerate(ops.sources) if source in lines]
        candidates = on_line or range(len(ops))
        names = {op.op_name for op in wanted} - {""}
        if by_name := [step for step in candidates if ops.names[step] in names]:
            return by_name
        roles = set(map(self._role, wanted))
        return [step for step in on_line if self._role(ops[step]) in roles] or candidates

    def _role(self, op: EagerOp) -> tuple[Source | None, str, bool]:
        return op.source, primitive(op.op_name), self._timeline.schedule.framework.is_backward(op.op_name)

    @cached_property
    def gap_bytes(self) -> int:
        return max(self._timeline.allocated_bytes - self._run.live_bytes[self.step], 0)

    @cached_property
    def _held(self) -> Counter[tuple[Source | str, int]]:
        names, sources, step = self._ops.names, self._ops.sources, self.step
        live = [array for array in self._run.arrays if array[0] <= step <= array[1]]
        return Counter([(sources[first] or names[first], size_bytes) for first, _, size_bytes, _ in live])

    def excess_bytes(self, buffers: Mapping[Buffer, int]) -> int:
        """Returns the bytes of these buffers that eager mode does not hold, up to the whole gap between the two sides.

        The cap is needed because XLA often keeps one op's result where eager mode keeps its neighbour's.
        """
        return min(self.unmatched_bytes(buffers), self.gap_bytes)

    def unmatched_bytes(self, buffers: Mapping[Buffer, int]) -> int:
        held = self._held.copy()
        excess = 0
        for buffer, size_bytes in buffers.items():
            logical_bytes = buffer.value.shape.logical_bytes
            if not buffer.is_temporary:
                excess += max(size_bytes - logical_bytes, 0)  # only padding is extra
                continue
            key = (self._attribution.source(buffer) or self._attribution.op_name(buffer), logical_bytes)
            if held[key] > 0:
                held[key] -= 1
                size_bytes -= min(logical_bytes, size_bytes)
            excess += size_bytes
        return excess
