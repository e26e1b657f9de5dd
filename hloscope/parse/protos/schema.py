"""The fields of XLA's hlo.proto, xla_data.proto and xplane.proto that hloscope reads. Others are passed over.

A message that is declared as `bytes` is decoded only when it is needed. That leaves large constants alone, lets equal
shapes be printed once, and finds a damaged list at its first entry. Enumerations are plain numbers, and maps are lists.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from hloscope.model.errors import FormatError, MissingDependencyError

# Each field is "name number type", with a star after the type if it is repeated.
_MESSAGES = {
    "Hlo": "module 1 bytes, assignment 3 bytes",
    "Module": """name 1 string, computations 3 bytes*, signature 4 Signature, id 5 int64, entry_id 6 int64,
        schedule 7 Schedule, aliases 8 Aliases, output_sharding 12 Sharding, argument_shardings 14 Sharding*,
        devices 15 Devices, stacks 17 Stacks, donors 18 Donors, frontend 19 Frontend, payloads 22 bytes*""",
    "ModuleHead": "name 1 string, id 5 int64, schedule 7 Schedule",
    "Signature": "arguments 1 bytes*, result 2 bytes",
    "Schedule": "sequences 1 ScheduleEntry*",
    "ScheduleEntry": "computation_id 1 int64, instruction_ids 2 Numbers",
    "Numbers": "values 1 int64*",
    "Aliases": "entries 1 Alias*",
    "Alias": "output_index 1 int64*, parameter 2 int64, index 3 int64*, kind 4 int32",
    "Donors": "entries 1 Donor*",
    "Donor": "parameter 1 int64, index 2 int64*",
    "Devices": "replicas 1 int32, partitions 2 int32",
    "Frontend": "entries 1 FrontendEntry*",
    "FrontendEntry": "key 1 string, value 2 bytes",
    "Stacks": "files 1 bytes*, functions 2 bytes*, locations 3 Location*, frames 4 Frame*",
    "Location": "file 1 int32, function 2 int32, line 3 int32, column 4 int32",
    "Frame": "location 1 int32, parent 2 int32",
    "Computation": "name 1 string, instructions 2 bytes*, id 5 int64, root_id 6 int64",
    "Instruction": """name 1 string, opcode 2 string, shape 3 bytes, metadata 7 Metadata, literal 8 bytes,
        parameter 9 int64, kind 11 string, index 13 int64, dimensions 14 int64*, window 15 Window,
        dim_labels 16 Convolution, slice 17 Slice*, dynamic_slice_sizes 20 int64*, padding 21 Padding,
        custom_call_target 28 string, dot 30 Dot, fft_type 31 int32, fft_length 32 int64*, gather 33 Gather,
        slice_sizes 34 int64*, id 35 int64, operand_ids 36 int64*, callee_ids 38 int64*, sharding 40 Sharding,
        config 43 bytes, scatter 48 Scatter, feature_group_count 50 int64, batch_group_count 58 int64,
        is_stable 60 bool, direction 63 string, indices_are_sorted 67 bool, frontend 68 Frontend,
        unique_indices 69 bool, k 81 int64, largest 85 bool, config_payload 99 Payload""",
    "Payload": "value 1 bytes, id 2 int64",
    "Metadata": "op_type 1 bytes, op_name 2 bytes, source_file 3 bytes, source_line 4 int32, frame 15 int32",
    "Shape": "type 2 int32, dimensions 3 int64*, elements 4 Shape*, layout 5 Layout, is_dynamic 6 bool*",
    "Layout": "minor_to_major 1 int64*, tiles 6 Numbers*, bits 7 int64, space 8 int64",
    "Literal": """pred 2 bool*, u8 3 bytes, s32 4 int32*, s64 5 int64*, u32 6 uint32*, u64 7 uint64*, f32 8 float*,
        f64 9 double*, f16 11 bytes, bf16 13 bytes, s8 15 bytes, u16 16 bytes, s16 17 bytes""",
    "Window": "dimensions 1 WindowDimension*",
    "WindowDimension": """size 1 int64, stride 2 int64, low 3 int64, high 4 int64, rhs_dilate 5 int64,
        lhs_dilate 6 int64, rhs_reversal 7 bool""",
    "Convolution": """kernel_input 3 int64, kernel_output 4 int64, kernel_spatial 6 int64*, input_batch 7 int64,
        input_feature 8 int64, output_batch 9 int64, output_feature 10 int64, input_spatial 11 int64*,
        output_spatial 12 int64*""",
    "Slice": "start 1 int64, limit 2 int64, stride 3 int64",
    "Padding": "dimensions 1 PaddingDimension*",
    "PaddingDimension": "low 1 int64, high 2 int64, interior 3 int64",
    # The fields of these three have the names that they have in text.
    "Dot": """lhs_batch_dims 3 int64*, lhs_contracting_dims 1 int64*, rhs_batch_dims 4 int64*,
        rhs_contracting_dims 2 int64*""",
    "Gather": """offset_dims 1 int64*, collapsed_slice_dims 2 int64*, start_index_map 3 int64*,
        index_vector_dim 4 int64, operand_batching_dims 5 int64*, start_indices_batching_dims 6 int64*""",
    "Scatter": """update_window_dims 1 int64*, inserted_window_dims 2 int64*, scatter_dims_to_operand_dims 3 int64*,
        index_vector_dim 4 int64, input_batching_dims 5 int64*, scatter_indices_batching_dims 6 int64*""",
    "Sharding": "tiles 3 int64*, elements 5 Sharding*, named 14 NamedSharding",
    "NamedSharding": "mesh 2 Mesh, dimensions 3 ShardedDimension*",
    "Mesh": "axes 1 Axis*",
    "Axis": "name 1 string, size 2 int64",
    "ShardedDimension": "axes 1 AxisNumber*",
    "AxisNumber": "number 1 int64",
    "Assignment": "values 1 bytes*, allocations 3 bytes*, traces 4 bytes*",
    "Trace": "events 1 TraceEvent*",
    "TraceEvent": "kind 1 int32, value_id 2 int64",
    "Value": "id 1 int64, size 2 int64, position 3 Position",
    "Position": "instruction_name 2 string, index 3 int64*, instruction_id 4 int64",
    "Allocation": """number 1 int64, size 2 int64, is_thread_local 3 bool, is_argument 5 bool, parameter 6 int64,
        is_live_out 7 bool, color 8 int64, slots 9 Slot*, is_constant 12 bool""",
    "Slot": "value_id 1 int64, offset 2 int64, size 3 int64",
    "Profile": "planes 1 bytes*",
    "PlaneName": "name 2 string",
    "Plane": "events 4 EventEntry*, stat_names 5 StatNameEntry*",
    "EventEntry": "value 2 Event",
    "Event": "stats 5 Stat*",
    "Stat": "name_id 1 int64, data 6 bytes",
    "StatNameEntry": "id 1 int64, value 2 PlaneName",
}


def decode(message: str, data: bytes) -> Any:
    """Decodes one of the messages above."""
    classes, decode_error = _library()
    try:
        return classes[f"hloscope.{message}"].FromString(data)
    except (decode_error, UnicodeDecodeError):
        raise FormatError("it does not decode, so it is cut short, damaged or another kind of proto") from None


@cache
def _library() -> tuple[dict[str, Any], type[Exception]]:
    """The classes go into a pool of their own, so they cannot clash with TensorFlow's."""
    try:
        from google.protobuf import descriptor_pb2, message, message_factory
    except ImportError:
        raise MissingDependencyError("Reading a proto", "protobuf") from None
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="hloscope.proto", package="hloscope", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        described = file.message_type.add(name=message_name)
        for name, number, kind in map(str.split, fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field, kind = described.field.add(name=name, number=int(number), label=label), kind.rstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".hloscope.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file]), message.DecodeError
