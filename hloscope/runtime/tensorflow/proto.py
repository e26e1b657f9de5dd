"""Prints TensorFlow's optimised `HloProto` as the text of a dump, so that one reader serves both.

Only what hloscope reads is printed: the result is not meant for XLA's own parser.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2


def proto_as_text(serialised: bytes) -> tuple[str, str, str]:
    """Returns the module's name, its HLO in schedule order, and its buffer assignment."""
    proto = hlo_pb2.HloProto.FromString(serialised)
    return proto.hlo_module.name, "\n".join(_module(proto.hlo_module)), "\n".join(_assignment(proto))


def with_optimised_module(serialised: bytes, optimised_module: Callable[[], bytes]) -> bytes:
    """While XLA dumps, TensorFlow pairs the buffer assignment with the unoptimised module, which has no schedule.

    Up to 2.16 no module has one on a CPU. There the right one must be kept, since another compilation's names differ.
    """
    proto = hlo_pb2.HloProto.FromString(serialised)
    if proto.hlo_module.schedule.sequences:
        return serialised
    other = hlo_pb2.HloModuleProto.FromString(optimised_module())
    own = {each.id for computation in proto.hlo_module.computations for each in computation.instructions}
    assigned = {value.defined_at.instruction_id for value in proto.buffer_assignment.logical_buffers}
    if not other.schedule.sequences and own >= assigned:
        return serialised
    proto.hlo_module.CopyFrom(other)
    return bytes(proto.SerializeToString())


def _shape(shape: Any) -> str:
    if shape.element_type == xla_data_pb2.TUPLE:
        return "(" + ", ".join(map(_shape, shape.tuple_shapes)) + ")"
    dynamic = dict(enumerate(shape.is_dynamic_dimension))
    dimensions = ",".join(f"<={size}" if dynamic.get(at) else str(size) for at, size in enumerate(shape.dimensions))
    return f"{xla_data_pb2.PrimitiveType.Name(shape.element_type).lower()}[{dimensions}]"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _listed(numbers: Any) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def _module(module: Any) -> Iterator[str]:
    yield f"HloModule {module.name}, is_scheduled={'true' if module.schedule.sequences else 'false'}\n"
    callees = {computation.id: computation.name for computation in module.computations}
    for computation in sorted(module.computations, key=lambda c: c.id == module.entry_computation_id):
        entry = "ENTRY " if computation.id == module.entry_computation_id else ""
        yield f"{entry}{computation.name} {{"
        by_id = {instruction.id: instruction for instruction in computation.instructions}
        sequences = module.schedule.sequences
        for number in sequences[computation.id].instruction_ids if computation.id in sequences else by_id:
            root = "ROOT " if number == computation.root_id else ""
            yield f"  {root}{_instruction(by_id[number], by_id, callees)}"
        yield "}\n"


def _instruction(instruction: Any, by_id: dict[int, Any], callees: dict[int, str]) -> str:
    head = f"{instruction.name} = {_shape(instruction.shape)} {instruction.opcode}({_operands(instruction, by_id)})"
    return ", ".join([head, *_calls(instruction, by_id, callees), *_attributes(instruction)])


def _operands(instruction: Any, by_id: dict[int, Any]) -> str:
    if instruction.opcode == "parameter":
        return str(instruction.parameter_number)
    if instruction.opcode != "constant":
        return ", ".join(by_id[number].name for number in instruction.operand_ids)
    integers = [] if instruction.shape.dimensions else [*instruction.literal.s32s, *instruction.literal.s64s]
    return str(integers[0]) if integers else "{...}"


def _calls(instruction: Any, by_id: dict[int, Any], callees: dict[int, str]) -> Iterator[str]:
    opcode, called = instruction.opcode, [callees[number] for number in instruction.called_computation_ids]
    if opcode == "while":
        yield f"condition={called[1]}, body={called[0]}"
    elif opcode == "conditional" and by_id[instruction.operand_ids[0]].shape.element_type == xla_data_pb2.PRED:
        yield f"true_computation={called[0]}, false_computation={called[1]}"
    elif opcode == "conditional":
        yield f"branch_computations={_listed(called)}"
    elif called:
        yield f"{'calls' if opcode in ('fusion', 'async-start') else 'to_apply'}={called[0]}"


def _attributes(instruction: Any) -> list[str]:
    opcode, metadata, parts = instruction.opcode, instruction.metadata, []
    if opcode == "get-tuple-element":
        parts.append(f"index={instruction.tuple_index}")
    elif opcode == "dot":
        parts.append(f"lhs_contracting_dims={_listed(instruction.dot_dimension_numbers.lhs_contracting_dimensions)}")
    elif opcode == "custom-call":
        parts.append(f"custom_call_target={_quoted(instruction.custom_call_target)}")
    if instruction.HasField("convolution_dimension_numbers"):
        numbers = instruction.convolution_dimension_numbers
        kernel = ["0"] * (2 + len(numbers.kernel_spatial_dimensions))
        kernel[numbers.kernel_output_feature_dimension] = "o"
        parts.append(f"dim_labels=_{''.join(kernel)}->")
    if metadata.op_name:
        where = f" source_file={_quoted(metadata.source_file)} source_line={metadata.source_line}"
        parts.append(f"metadata={{op_name={_quoted(metadata.op_name)}{where if metadata.source_file else ''}}}")
    if opcode == "while" and instruction.backend_config:
        parts.append("backend_config=" + " ".join(instruction.backend_config.decode(errors="replace").split()))
    return parts


def _assignment(proto: Any) -> Iterator[str]:
    instructions = {i.id: i for computation in proto.hlo_module.computations for i in computation.instructions}
    entry = next(
        computation
        for computation in proto.hlo_module.computations
        if computation.id == proto.hlo_module.entry_computation_id
    )
    arguments = {instruction.id for instruction in entry.instructions if instruction.opcode == "parameter"}
    values = {value.id: value for value in proto.buffer_assignment.logical_buffers}
    yield "BufferAssignment:"
    for allocation in proto.buffer_assignment.buffer_allocations:
        yield f"allocation {allocation.index}: size {allocation.size}, {', '.join(_marks(allocation))}:"
        for assigned in allocation.assigned:
            location = values[assigned.logical_buffer_id].defined_at
            name, shape = _value(instructions[location.instruction_id], location.shape_index, arguments)
            place = f"size={assigned.size},offset={assigned.offset}"
            yield f" value: <{assigned.logical_buffer_id} {name} @{allocation.color}> ({place}): {shape}"
    yield f"\nTotal bytes used: {sum(a.size for a in proto.buffer_assignment.buffer_allocations)}\n"
    yield "HloLiveRange not available (protos hold no live ranges).\n"


def _marks(allocation: Any) -> list[str]:
    kinds = {
        f"parameter {allocation.parameter_number}": allocation.is_entry_computation_parameter,
        "constant": allocation.is_constant,
        "thread-local": allocation.is_thread_local,
        "maybe-live-out": allocation.maybe_live_out,
    }
    marks = [kind for kind, applies in kinds.items() if applies] or ["preallocated-temp"]
    return [f"color {allocation.color}", *marks] if allocation.color else marks


def _value(instruction: Any, index: Any, arguments: set[int]) -> tuple[str, str]:
    """Returns the name and the shape of the value at `index` of the instruction's result."""
    name, shape = instruction.name, instruction.shape
    if shape.element_type == xla_data_pb2.TUPLE:
        name += _listed(index)
    if instruction.opcode in ("while", "conditional", "parameter") and instruction.id not in arguments:
        name += " (phi)"
    for position in index:
        shape = shape.tuple_shapes[position]
    return name, _shape(shape)
