"""Estimates eager mode's memory from the unoptimised module: no fusion, no in-place reuse, and a gradient tape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from hloscope.memory.eager_order import program_order
from hloscope.memory.eager_trace import BACKWARD, FORWARD, Array, Op, Trace
from hloscope.memory.sources import Locator
from hloscope.memory.timeline import series
from hloscope.model.eager import EagerArray, EagerOp, EagerRun, EagerSide
from hloscope.model.hlo import Module, Source

OpKey = tuple[str, Source | None, int]
"""What survives optimisation: op name, source line and size."""


@dataclass(frozen=True)
class Estimate:
    side: EagerSide
    dynamic_ops: Mapping[str, int]
    """Names of the ops whose result's size depends on data, with the bound."""
    dynamic_origins: tuple[Source | None, ...]
    """The lines where such sizes arise."""
    constant_sizes: frozenset[int]
    _order: list[Op]
    """The dearest run."""

    @cached_property
    def repeated(self) -> frozenset[OpKey]:
        """Ops that the program computes again from the same operands, after letting go of the first result."""
        numbers: dict[Array, object] = {}
        first: dict[object, Op] = {}
        again, taped = set(), set()
        ops = self.side.dearest.ops
        for op in self._order:
            instruction, result = op.instruction, op.outputs[-1] if op.outputs else None
            if result is None or result.is_static:
                continue
            operands = tuple([numbers.get(array, array) for array in op.inputs if not array.is_static])
            twin = first.setdefault((instruction.opcode, instruction.attributes, result.shape.text, operands), op)
            if result.taped:
                taped.add((*ops[op.step], result.size_bytes))
            if twin is not op and _same_constants(op, twin):
                numbers[result] = numbers.get(twin.outputs[-1], twin.outputs[-1])
                if twin.outputs[-1].last < op.step:
                    again |= {(*ops[o.step], result.size_bytes) for o in (op, twin)}
        return frozenset(again - taped)


def estimate_eager(module: Module, framework: str | None, locator: Locator) -> Estimate:
    dear = Trace(module, framework, dearest=True)
    order = program_order(dear)
    runs = [_run(dear, order, locator)]
    if dear.unknowns:
        cheap = Trace(module, framework, dearest=False)
        runs.append(_run(cheap, program_order(cheap), locator))
    side = EagerSide("estimated", min(runs, key=lambda run: run.peak_bytes), runs[0], tuple(sorted(dear.unknowns)))
    return Estimate(
        side,
        dear.dynamic,
        tuple(dict.fromkeys(map(locator.source, dear.dynamic_origins))),
        frozenset(dear.constants.values()),
        order,
    )


def _same_constants(one: Op, other: Op) -> bool:
    constants = [[a.literal for a in op.inputs if a.is_static] for op in (one, other)]
    return constants[0] == constants[1] and None not in constants[0]


def _run(trace: Trace, order: list[Op], locator: Locator) -> EagerRun:
    end = len(order)
    release = _release_steps(order)
    for step, op in enumerate(order):
        tape_end, call_start, call_end = release[step]
        for view in op.inputs:
            array = view.base
            maker = array.op
            if maker is None:
                continue
            last = call_end if maker.step < call_start else step
            if op.phase == BACKWARD and maker.phase != BACKWARD and not array.is_static:
                last, array.taped = tape_end, True
            if last > array.last:
                array.last = last
    for array in trace.results:
        array.base.last = end
    made = []
    for step, op in enumerate(order):
        # What a joined op makes only for itself never exists outside its kernel.
        for array in op.outputs:
            if array.last >= 0 or array is op.outputs[-1]:
                made.append(EagerArray(step, max(array.last, step), array.size_bytes, array.shape.text))
    ops = [EagerOp(op.name, locator.source(op.site)) for op in order] + [EagerOp("return", None)]
    spans = [(a.first, a.last, a.size_bytes) for a in made]
    spans += [(0, end, trace.resident_bytes), (end, end, trace.unmade_result_bytes)]
    return EagerRun(ops, series(spans, end + 1), made)


def _release_steps(order: list[Op]) -> list[tuple[int, int, int]]:
    """For each step: where its backward pass ends, and where the library call that it is part of starts and ends.

    A function such as `softmax` is several ops from one place in the user's code, and its caller holds the arguments
    until it returns.
    """
    starts = list(range(len(order)))
    for step in range(1, len(order)):
        location = order[step].site.location
        if isinstance(location, int) and location == order[step - 1].site.location and order[step].phase != BACKWARD:
            starts[step] = starts[step - 1]
    steps = []
    tape_end = call_end = -1
    for step in reversed(range(len(order))):
        phase = order[step].phase
        if phase == BACKWARD and tape_end < 0:
            tape_end = step
        elif phase == FORWARD:
            tape_end = -1  # any backward ops before this belong to an earlier training step
        if step + 1 == len(order) or starts[step + 1] != starts[step]:
            call_end = step
        steps.append((tape_end, starts[step], call_end))
    return steps[::-1]
