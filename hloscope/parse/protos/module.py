"""Prints an `HloProto` as a dump's two texts: the HLO in the order of its schedule, and the buffer assignment.

Attributes that have no bearing on memory are left out, so the HLO is not for compiling.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hloscope.model.errors import FormatError
from hloscope.parse import printing
from hloscope.parse.attributes import AttributeText
from hloscope.parse.protos import attributes
from hloscope.parse.protos.order import LOCAL_ID, Event, traced_order
from hloscope.parse.protos.schema import decode
from hloscope.parse.protos.values import checked_name, constant_text, listed, quoted, shape_text
from hloscope.parse.shapes import parse_shape

# An HloProto starts with its module, which starts with its name: field 1 and a length, twice.
_WRAPPED = re.compile(rb"\n[\x80-\xff]{0,9}[\x00-\x7f]\n")
_MUST_ALIAS, _FREE = 2, 1
TRACED_ORDER = "The order of the instructions comes from the heap's trace."
"""This line ends the buffer assignment of a proto that has no schedule."""


class ProtoText(NamedTuple):
    name: str
    hlo: str
    assignment: str
    """This is empty if the proto has none."""


class Outline(NamedTuple):
    name: str
    number: int
    is_scheduled: bool
    has_assignment: bool


class _Definition(NamedTuple):
    name: str
    shape: str
    is_phi: bool


def split_proto(data: bytes) -> tuple[bytes, bytes]:
    """Returns the module and the buffer assignment of an `HloProto`. A bare `HloModuleProto` is its own module."""
    if not _WRAPPED.match(data):
        return data, b""
    proto = decode("Hlo", data)
    return proto.module, proto.assignment


def outline_of(data: bytes) -> Outline:
    """Tells what a proto holds, without decoding its computations."""
    module_data, assignment = split_proto(data)
    module = decode("ModuleHead", module_data)
    return Outline(checked_name(module.name), module.id, bool(module.schedule.sequences), bool(assignment))


def proto_as_text(data: bytes) -> ProtoText:
    module_data, plan_data = split_proto(data)
    module, assignment = decode("Module", module_data), decode("Assignment", plan_data)
    try:
        trace = [] if module.schedule.sequences else list(_trace(assignment))
        printer = _Printer(module, trace)
        hlo = printer.text()
        plan = "\n".join(_assignment(assignment, printer.definitions)) if plan_data else ""
    except LookupError:
        raise FormatError("one of its parts refers to another that it lacks, so it is cut short or damaged") from None
    return ProtoText(printer.name, hlo, f"{plan}{TRACED_ORDER}\n" if trace else plan)


def _trace(assignment: Any) -> Iterator[tuple[bool, Any]]:
    """Yields whether each event frees its value, and where that value is defined."""
    positions = {value.id: value.position for data in assignment.values if (value := decode("Value", data)).size}
    for data in assignment.traces:
        events = decode("Trace", data).events
        yield from ((each.kind == _FREE, positions[each.value_id]) for each in events if each.value_id in positions)


class _Printer:
    def __init__(self, module: Any, trace: list[tuple[bool, Any]]) -> None:
        self.name = checked_name(module.name)
        self.definitions: dict[int | str, _Definition] = {}
        """Printing fills this, by id and by name."""
        self._module = module
        self._orders = {entry.computation_id: entry.instruction_ids.values for entry in module.schedule.sequences}
        self._callees: dict[int, str] = {}
        self._events: dict[int | str, list[tuple[int, bool, tuple[int, ...]]]] = {}
        for at, (is_free, position) in enumerate(trace):
            self._events.setdefault(_definer(position), []).append((at, is_free, tuple(position.index)))
        self._sharded_over = max(map(attributes.devices_in, [module.output_sharding, *module.argument_shardings]))

    def text(self) -> str:
        lines: list[str] = []
        for data in self._module.computations:  # XLA stores callees before their callers
            lines += self._computation(decode("Computation", data))
        if self._module.entry_id not in self._callees:
            raise FormatError("it has no entry computation, so it is cut short or another kind of proto")
        return "\n".join([", ".join(self._header()), "", *_stack_tables(self._module.stacks), *lines])

    def _header(self) -> Iterator[str]:
        module = self._module
        yield f"HloModule {self.name}"
        if self._orders or self._events:
            yield "is_scheduled=true"
        if aliases := ", ".join(map(_alias, module.aliases.entries)):
            yield f"input_output_alias={{ {aliases} }}"
        if donors := ", ".join(f"({each.parameter}, {listed(each.index)})" for each in module.donors.entries):
            yield f"buffer_donor={{ {donors} }}"
        if module.signature.result:
            arguments = ", ".join(map(shape_text, module.signature.arguments))
            yield f"entry_computation_layout={{({arguments})->{shape_text(module.signature.result)}}}"
        if module.devices.replicas > 1:
            yield f"replica_count={module.devices.replicas}"
        # Not every proto lists its devices. Then its shardings and its mesh tell how many there are.
        frontend = attributes.frontend(module.frontend)
        in_mesh = math.prod(AttributeText(frontend).mesh.values())
        if (partitions := module.devices.partitions or max(self._sharded_over, in_mesh)) > 1:
            yield f"num_partitions={partitions}"
        if frontend:
            yield frontend

    def _computation(self, computation: Any) -> Iterator[str]:
        is_entry = computation.id == self._module.entry_id
        yield f"{'ENTRY ' if is_entry else ''}%{checked_name(computation.name)} {{"
        own: dict[int, _Definition] = {}
        instructions = {}
        for data in computation.instructions:
            instruction = decode("Instruction", data)
            opcode, local_id = checked_name(instruction.opcode), instruction.id & LOCAL_ID
            # Control flow defines a value only where several meet.
            is_phi = opcode in ("while", "conditional") or (opcode == "parameter" and not is_entry)
            definition = _Definition(checked_name(instruction.name), shape_text(instruction.shape), is_phi)
            own[local_id] = self.definitions[instruction.id] = self.definitions[definition.name] = definition
            instructions[local_id] = instruction
        order = [number & LOCAL_ID for number in self._orders.get(computation.id, own)]
        if self._events:
            order = traced_order(instructions, self._events_of(instructions))
        if sorted(order) != sorted(own) or len(own) != len(computation.instructions):
            raise FormatError(f"the instructions of {computation.name} are not those of its schedule, so it is damaged")
        root = own[computation.root_id & LOCAL_ID]
        for number in order:
            mark = "ROOT " if own[number] is root else ""
            yield f"  {mark}%{own[number].name} = {own[number].shape} {self._operation(instructions[number], own)}"
        yield "}\n"
        self._callees[computation.id] = f"%{computation.name}"

    def _events_of(self, instructions: dict[int, Any]) -> list[Event]:
        timed = [
            (at, Event(is_free, number, index))
            for number, instruction in instructions.items()
            for at, is_free, index in self._events.get(instruction.id) or self._events.get(instruction.name, [])
        ]
        return [event for _, event in sorted(timed)]

    def _operation(self, instruction: Any, own: dict[int, _Definition]) -> str:
        opcode, operands = instruction.opcode, [own[number & LOCAL_ID] for number in instruction.operand_ids]
        if opcode == "parameter":
            inside = str(instruction.parameter)
        elif opcode == "constant":
            inside = constant_text(instruction)
        else:
            inside = ", ".join(f"%{operand.name}" for operand in operands)
        parts = [f"{opcode}({inside})", *attributes.attributes(instruction)]
        if callees := [self._callees[number] for number in instruction.callee_ids]:
            has_predicate = bool(operands) and operands[0].shape.startswith("pred")
            parts.append(attributes.calls(opcode, callees, has_predicate=has_predicate))
        parts.append(attributes.metadata(instruction.metadata))
        if config := self._config(instruction):
            parts.append(f"backend_config={attributes.setting(config)}")
        if instruction.HasField("sharding"):
            self._sharded_over = max(self._sharded_over, attributes.devices_in(instruction.sharding))
        return ", ".join(filter(None, parts))

    def _config(self, instruction: Any) -> bytes:
        """Newer XLA may store each distinct configuration once, in the module."""
        payload, shared = instruction.config_payload, self._module.payloads
        if instruction.HasField("config_payload") and not payload.value and shared:
            return bytes(shared[payload.id])
        return bytes(payload.value or instruction.config)


def _alias(alias: Any) -> str:
    kind = "must-alias" if alias.kind == _MUST_ALIAS else "may-alias"
    return f"{listed(alias.output_index)}: ({alias.parameter}, {listed(alias.index)}, {kind})"


def _stack_tables(stacks: Any) -> Iterator[str]:
    if not stacks.frames:
        return
    for title, names in (("FileNames", stacks.files), ("FunctionNames", stacks.functions)):
        yield from (title, *(f"{at} {quoted(name)}" for at, name in enumerate(names, 1)), "")
    yield "FileLocations"
    for at, place in enumerate(stacks.locations, 1):
        ids = f"file_name_id={place.file} function_name_id={place.function}"
        yield f"{at} {{{ids} line={place.line} column={place.column}}}"
    yield from ("", "StackFrames")
    for at, frame in enumerate(stacks.frames, 1):
        yield f"{at} {{file_location_id={frame.location} parent_frame_id={frame.parent + 1}}}"
    yield ""


def _assignment(assignment: Any, definitions: dict[int | str, _Definition]) -> Iterator[str]:
    values = {}
    for data in assignment.values:
        value = decode("Value", data)
        values[value.id] = _value(value.position, definitions)
    yield "BufferAssignment:"
    total_bytes = 0
    for at, data in enumerate(assignment.allocations):
        allocation = decode("Allocation", data)
        if allocation.number != at:
            raise FormatError(f"allocation {allocation.number} stands where {at} is due, so it is damaged")
        total_bytes += allocation.size
        yield f"allocation {at}: size {allocation.size}, {', '.join(_marks(allocation))}:"
        for slot in allocation.slots:
            name, shape = values[slot.value_id]
            place = f"size={slot.size},offset={slot.offset}"
            yield f" value: <{slot.value_id} {name} @{allocation.color}> ({place}): {shape}"
    yield f"\nTotal bytes used: {total_bytes}\n"
    yield "HloLiveRange not available (protos hold no live ranges).\n"


def _marks(allocation: Any) -> list[str]:
    kinds = {
        f"parameter {allocation.parameter}": allocation.is_argument,
        "constant": allocation.is_constant,
        "thread-local": allocation.is_thread_local,
        "maybe-live-out": allocation.is_live_out,
    }
    marks = [kind for kind, applies in kinds.items() if applies] or ["preallocated-temp"]
    return [f"color {allocation.color}", *marks] if allocation.color else marks


def _definer(position: Any) -> int | str:
    """Older XLA says by name which instruction defines a value, and newer XLA by id."""
    return str(position.instruction_name) or int(position.instruction_id)


def _value(position: Any, definitions: dict[int | str, _Definition]) -> tuple[str, str]:
    """Returns the name and the shape of the value at a position in an instruction's result."""
    name, text, is_phi = definitions[_definer(position)]
    shape = parse_shape(text)
    if shape.is_tuple:
        name += listed(position.index)
    for at in position.index:
        shape = shape.elements[at]
    return f"{name} (phi)" if is_phi else name, printing.shape_text(shape)
