"""Finds the op that really made a buffer, behind phis and copies, and its line in the user's code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from hloscope.frameworks.base import Kind
from hloscope.frameworks.locator import Locator
from hloscope.memory.flow import Buffer, descent, lineage
from hloscope.memory.timeline import Timeline
from hloscope.model.hlo import Computation, Instruction, Source
from hloscope.model.shapes import ShapeIndex

_FILLS = frozenset({"broadcast", "constant", "parameter", "tuple", "bitcast", "copy"})
_VIEWS = frozenset({"bitcast", "reshape", "broadcast", "copy", "transpose"})
_USES_TRIED = 4
"""A constant can have thousands of uses, and trying one may mean parsing a fusion."""


class Attribution:
    """This answers, and remembers, where each of a timeline's buffers comes from."""

    def __init__(self, timeline: Timeline, locator: Locator, argument_names: Mapping[int, str]) -> None:
        self._argument_names = argument_names
        self.locator, self.timeline, self._schedule = locator, timeline, timeline.schedule
        self._named: dict[Buffer, Instruction | None] = {}
        self._sources: dict[Buffer, Source | None] = {}
        self._producers: dict[Buffer, Buffer] = {}

    def is_fill(self, buffer: Buffer) -> bool:
        """Tells whether the buffer is one constant repeated, like the zeros that tracing adds."""
        instruction = buffer.instruction
        if instruction is None or instruction.opcode not in ("broadcast", "fusion"):
            return False
        read = self.timeline.flow.inputs.get(self._schedule.step_of.get(instruction.name, -1), ())
        if any(b.value.shape.dimensions for b in read):
            return False
        return all(i.opcode in _FILLS for i in self._schedule.fused(instruction))

    def producer(self, buffer: Buffer) -> Buffer:
        """Gives the value that was really computed, behind phis and copies.

        That is a fill only if there is no other.
        """
        if not buffer.merges:
            return buffer
        if buffer not in self._producers:
            fill = None
            for origin in lineage(buffer):
                if not origin.merges:
                    if not self.is_fill(origin):
                        break
                    fill = fill or origin
            else:
                origin = fill or buffer
            self._producers[buffer] = origin
        return self._producers[buffer]

    def maker(self, buffer: Buffer) -> Buffer:
        """Gives the producer, or for a loop's stack the value that each trip writes there, if that is stored."""
        if not self._schedule.regions:
            return self.producer(buffer)
        producer = self._stack_writer(buffer) or self.producer(buffer)
        pushed = self._pushed(producer)
        if pushed is None or pushed.opcode != "parameter" or producer.instruction is None:
            return producer
        operands = producer.instruction.operands
        position = pushed.parameter_number if producer.instruction.opcode == "fusion" else 1
        value = self.timeline.flow.operand(operands[position]) if position < len(operands) else None
        return self.producer(value) if isinstance(value, Buffer) else producer

    def _stack_writer(self, buffer: Buffer) -> Buffer | None:
        """An empty stack, and the parameters that hold it inside its loop, stand for what the loop writes there."""
        if not (buffer.value.is_phi or buffer.successors):
            return None
        loops = (b for b in descent(buffer) if b.instruction and b.instruction.opcode == "while" and b.merges)
        result = next(loops, None) or self.loop_result(buffer) or buffer
        writer = self.producer(result.merges[0]) if result.merges else None
        return writer if writer and self._pushed(writer) else None

    def loop_result(self, buffer: Buffer) -> Buffer | None:
        """For a value in a loop's condition or body, gives the loop's result that shares its place, if any does."""
        regions = self._schedule.enclosing(buffer.instruction)
        if not regions or regions[-1].owner.opcode != "while":
            return None
        results = self.timeline.flow.results.get(regions[-1].owner.name, {}).values()
        return next((result for result in results if result.slot == buffer.slot), None)

    def _pushed(self, writer: Buffer) -> Instruction | None:
        """If a loop writes a slice of this value, gives the op that makes it, or a parameter if another kernel does."""
        module, instruction = self._schedule.module, writer.instruction
        if module is None or instruction is None or not self._schedule.enclosing(instruction):
            return None
        if instruction.opcode == "dynamic-update-slice":
            return instruction._replace(opcode="parameter")
        if instruction.opcode != "fusion" or not instruction.callees():
            return None
        body = module.computations[instruction.callees()[0]]
        update = _behind_views(body, _output(body, writer.value.shape_index))
        return _behind_views(body, _operand(body, update, 1)) if update.opcode == "dynamic-update-slice" else None

    def named_op(self, buffer: Buffer) -> Instruction | None:
        """Gives the instruction whose metadata describes a buffer: its producer, or else what it serves."""
        if buffer not in self._named:
            self._named[buffer] = self._find_named_op(buffer)
        return self._named[buffer]

    def source(self, buffer: Buffer) -> Source | None:
        if buffer not in self._sources:
            named = self.named_op(buffer)
            self._sources[buffer] = self.locator.source(named) if named else None
        return self._sources[buffer]

    def op_name(self, buffer: Buffer) -> str:
        """Gives the name of the op that made the buffer, or an argument's own name."""
        if buffer.allocation.parameter is not None and buffer.start == 0:
            own = "" if self._is_boundary(buffer.op_name) else buffer.op_name
            return self._argument_names.get(buffer.allocation.parameter, own)
        named = self.named_op(buffer)
        return named.op_name if named else ""

    def located_op(self, instruction: Instruction | None, output: int | None = None) -> Instruction | None:
        """Gives the instruction itself if it has a location, and otherwise the op inside it that has one."""
        if instruction is None:
            return None
        if instruction.opcode == "fusion":
            # A fusion's metadata names just one of its ops, which is wrong for its other outputs.
            module = self._schedule.module
            if module and output is not None and instruction.callees():
                maker = module.output(instruction.callees()[0], output)
                if maker and maker.location:
                    return maker
            inside = [] if instruction.location else self._schedule.fused(instruction)
            if located := [op for op in inside if op.location and op.opcode != "parameter"]:
                return located[-1]
        return instruction if instruction.location or "/" in instruction.op_name else None

    def source_of(self, instruction: Instruction) -> Source | None:
        located = self.located_op(instruction)
        return self.locator.source(located) if located else None

    def region_of(self, buffer: Buffer) -> str:
        """Describes the conditionals and loops around a buffer's real producer."""
        labels = []
        for region in self._schedule.enclosing(self.producer(buffer).instruction):
            source = self.source_of(region.owner)
            labels.append(f"{region.owner.name} {region.label}" + (f" ({source.short})" if source else ""))
        return " > ".join(labels)

    def producers(self, buffers: Iterable[Buffer]) -> list[Instruction]:
        found = (self.producer(buffer).instruction for buffer in buffers)
        return list({instruction.name: instruction for instruction in found if instruction}.values())

    def _is_boundary(self, op_name: str) -> bool:
        return self._schedule.framework.kind(op_name) is Kind.BOUNDARY

    def common_source(self, instructions: list[Instruction]) -> Source | None:
        counts = Counter(source for i in instructions if (source := self.locator.source(i)))
        return counts.most_common(1)[0][0] if counts else None

    def _find_named_op(self, buffer: Buffer) -> Instruction | None:
        producer = self.maker(buffer)
        pushed = self._pushed(producer)
        if pushed and pushed.location and pushed.opcode != "parameter":
            return pushed
        index = producer.value.shape_index
        own = self.located_op(producer.instruction, index[0] if len(index) == 1 else None)
        op = own if own and own.opcode != "parameter" else None
        if op and op.location and not self._is_boundary(op.op_name):
            return op
        if user := self._first_located_user(buffer):
            return op if op and not self.locator.source(user) else user
        regions = self._schedule.enclosing(buffer.instruction)
        return own or (regions[-1].owner if regions else None)

    def _first_located_user(self, buffer: Buffer) -> Instruction | None:
        steps = self._schedule.steps
        for later in descent(buffer):
            served = [later.instruction] if later.value.is_phi else []
            for instruction in served + [steps[use] for use in later.uses[:_USES_TRIED]]:
                if (named := self.located_op(instruction)) and named.location and named.opcode != "parameter":
                    return named
        return None


def _output(body: Computation, index: ShapeIndex) -> Instruction:
    return _operand(body, body.root, index[0]) if index and body.root.opcode == "tuple" else body.root


def _operand(body: Computation, instruction: Instruction, position: int) -> Instruction:
    names = instruction.operands[position : position + 1]
    return body.instructions.get(names[0], instruction) if names else instruction


def _behind_views(body: Computation, instruction: Instruction) -> Instruction:
    while instruction.opcode in _VIEWS and (operand := _operand(body, instruction, 0)) is not instruction:
        instruction = operand
    return instruction
