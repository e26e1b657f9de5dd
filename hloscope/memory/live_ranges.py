"""Works out live ranges from a scheduled module, by XLA's own rules, for plans that come without them.

The module is laid out in one row of steps, with each callee just before its caller. A value lives from its own step to
the last one that holds or uses it. If `a` is made at step 2, put in a tuple at step 3, and that tuple is a loop's
state, `a` lives until the body starts. Where two values share a slot, the earlier ends as the later starts.
"""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.memory.flow import Buffer, Flow, Held, element
from hloscope.memory.schedule import Schedule
from hloscope.model.assignment import Assignment, LiveRanges, ValueKey
from hloscope.model.hlo import CONTROL_FLOW, Instruction, Module
from hloscope.model.shapes import ShapeIndex


class _Tuple(list[Held]):
    """This holds a tuple's elements, and the pointer table that the tuple itself is."""

    table: Buffer | None = None


class _FlowWithTables(Flow):
    def __init__(self, schedule: Schedule, buffers: list[Buffer]) -> None:
        self._tables: dict[str, dict[ShapeIndex, Buffer]] = {}
        for buffer in buffers:
            if buffer.value.shape.is_tuple:
                self._tables.setdefault(buffer.value.instruction, {})[buffer.value.shape_index] = buffer
        super().__init__(schedule, buffers)

    def _visit(self, step: int, instruction: Instruction) -> None:
        super()._visit(step, instruction)
        if instruction.name in self._tables:
            self.held[instruction.name] = _with_tables(self.held[instruction.name], (), self._tables[instruction.name])


def compute_live_ranges(module: Module, assignment: Assignment) -> LiveRanges:
    sequence, spans = _flatten(module)
    schedule = Schedule(module, sequence)
    buffers = [
        Buffer(value, allocation, instruction, value.size_bytes, step, step)
        for allocation in assignment.allocations
        for value in allocation.values
        if (instruction := schedule.instructions.get(value.instruction))
        for step in [schedule.step_of[instruction.name]]
    ]
    _extend_to_uses(module, _FlowWithTables(schedule, buffers), spans)
    _extend_parameters(module, buffers, spans)
    _trim_aliases(buffers)
    ranges: dict[ValueKey, tuple[int, int]] = {
        (b.value.instruction, b.value.shape_index): (b.start, b.end) for b in buffers
    }
    return LiveRanges(tuple(sequence), ranges)


def _extend_to_uses(module: Module, flow: Flow, spans: dict[str, tuple[int, int]]) -> None:
    for step, instruction in enumerate(filter(None, flow.schedule.steps)):
        is_root = module.computations[instruction.computation].root is instruction
        for buffer in _everything(flow.held[instruction.name]):
            buffer.end = max(buffer.end, spans[instruction.computation][1] if is_root else step)
        for buffer in _used(flow, instruction):
            # A loop's initial state is needed only until the body starts.
            use = _parameter_step(flow.schedule, instruction) if instruction.opcode == "while" else step
            buffer.end = max(buffer.end, use)


def _extend_parameters(module: Module, buffers: list[Buffer], spans: dict[str, tuple[int, int]]) -> None:
    """A parameter lives from its computation's start, and an argument that is not donated to the program's end."""
    for buffer in buffers:
        if buffer.instruction and buffer.instruction.opcode == "parameter":
            buffer.start, end = spans[buffer.instruction.computation]
            if buffer.instruction.computation == module.entry_name and not buffer.allocation.is_live_out:
                buffer.end = end


def _flatten(module: Module) -> tuple[list[str], dict[str, tuple[int, int]]]:
    """Callees come before their caller. A computation's span ends one past its last instruction."""
    sequence: list[str] = []
    spans: dict[str, tuple[int, int]] = {}
    pending: list[tuple[str, str]] = [("enter", module.entry_name)]
    while pending:
        action, name = pending.pop()
        if action == "step":
            sequence.append(name)
        elif action == "leave":
            spans[name] = (spans[name][0], len(sequence))
        elif name not in spans:
            spans[name] = (len(sequence), 0)
            pending.append(("leave", name))
            for instruction in reversed(list(module.computations[name].instructions.values())):
                pending.append(("step", instruction.name))
                if instruction.opcode in CONTROL_FLOW:
                    pending += [("enter", callee) for callee in reversed(instruction.callees())]
    return sequence, spans


def _used(flow: Flow, instruction: Instruction) -> Iterator[Buffer]:
    """A call uses nothing itself: its callee does."""
    for name in instruction.operands if instruction.opcode != "call" else ():
        held = flow.operand(name)
        if instruction.opcode != "get-tuple-element":
            yield from _everything(held)
        elif isinstance(held, _Tuple) and held.table:
            yield held.table


def _parameter_step(schedule: Schedule, loop: Instruction) -> int:
    body = schedule.module.computations[loop.callees()[-1]].instructions.values() if schedule.module else ()
    return next((schedule.step_of[i.name] for i in body if i.opcode == "parameter"), 0)


def _trim_aliases(buffers: list[Buffer]) -> None:
    """Values that share a slot while both are live are one buffer, which each hands on to the next."""
    slots: dict[tuple[int, int, int], list[Buffer]] = {}
    for buffer in buffers:
        slots.setdefault(buffer.slot, []).append(buffer)
    for (_, _, size_bytes), sharing in slots.items():
        sharing.sort(key=lambda buffer: (buffer.start, buffer.end))
        for earlier, later in zip(sharing, sharing[1:], strict=False) if size_bytes else ():
            later.end = max(later.end, earlier.end)
            earlier.end = min(earlier.end, later.start)


def _everything(held: Held) -> Iterator[Buffer]:
    if isinstance(held, _Tuple) and held.table:
        yield held.table
    if isinstance(held, list):
        for item in held:
            yield from _everything(item)
    elif held:
        yield held


def _with_tables(held: Held, index: ShapeIndex, tables: dict[ShapeIndex, Buffer]) -> Held:
    if index not in tables:
        return held
    count = len(tables[index].value.shape.elements)
    result = _Tuple(_with_tables(element(held, (at,)), (*index, at), tables) for at in range(count))
    result.table = tables[index]
    return result
