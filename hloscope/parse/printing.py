"""Writes modules, assignments and live ranges back as XLA's text. The inverse of the readers beside it."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.model.assignment import Allocation, Assignment, LiveRanges
from hloscope.model.attributes import Attributes
from hloscope.model.hlo import Frame, Instruction, Module, Source
from hloscope.model.shapes import Shape
from hloscope.parse.attributes import attributes_of


def shape_text(shape: Shape) -> str:
    return f"({', '.join(map(shape_text, shape.elements))})" if shape.is_tuple else shape.text + shape.layout


def module_text(module: Module) -> str:
    """Callees must come before their callers in `module.computations`, as XLA's parser wants. Nothing is escaped."""
    lines = [f"HloModule {module.name}{_attributes(module.attributes)}", "", *_tables(dict(module.frames))]
    for computation in module.computations.values():
        mark = "ENTRY " if computation.name == module.entry_name else ""
        lines.append(f"{mark}{computation.name} {{")
        for instruction in computation.instructions.values():
            mark = "ROOT " if instruction.name == computation.root.name else ""
            lines.append(f"  {mark}{_instruction(instruction)}")
        lines += ["}", ""]
    return "\n".join(lines)


def _instruction(instruction: Instruction) -> str:
    inside = instruction.literal or ", ".join(instruction.operands)
    fields = [f'op_name="{instruction.op_name}"'] if instruction.op_name else []
    if isinstance(instruction.location, Source):
        fields.append(f'source_file="{instruction.location.file}" source_line={instruction.location.line}')
    elif instruction.location:
        fields.append(f"stack_frame_id={instruction.location}")
    metadata = f", metadata={{{' '.join(fields)}}}" if fields else ""
    call = f"{shape_text(instruction.shape)} {instruction.opcode}({inside})"
    return f"{instruction.name} = {call}{_attributes(instruction.attributes)}{metadata}"


def _attributes(attributes: Attributes) -> str:
    return attributes_of(attributes.pairs).before_metadata


def _tables(frames: dict[int, Frame]) -> Iterator[str]:
    if not frames:
        return
    files = {name: at for at, name in enumerate(dict.fromkeys(f.source.file for f in frames.values()), 1)}
    functions = {name: at for at, name in enumerate(dict.fromkeys(f.function for f in frames.values()), 1)}
    for title, names in (("FileNames", files), ("FunctionNames", functions)):
        yield from (title, *(f'{at} "{name}"' for name, at in names.items()), "")
    yield "FileLocations"
    for number, frame in frames.items():
        ids = f"file_name_id={files[frame.source.file]} function_name_id={functions[frame.function]}"
        lines = f"line={frame.source.line} end_line={frame.source.line}"
        yield f"{number} {{{ids} {lines} column={frame.column} end_column={frame.column}}}"
    yield from ("", "StackFrames")
    yield from (
        f"{number} {{file_location_id={number} parent_frame_id={frame.parent + 1}}}" for number, frame in frames.items()
    )
    yield ""


def _marks(allocation: Allocation) -> Iterator[str]:
    if allocation.color:
        yield f"color {allocation.color}"
    if allocation.parameter is not None:
        yield f"parameter {allocation.parameter}"
    if allocation.kind == "constant":
        yield "constant"
    if allocation.kind == "temporary":
        yield "preallocated-temp"
    if allocation.is_live_out:
        yield "maybe-live-out"


def plan_text(assignment: Assignment, live_ranges: LiveRanges | None) -> str:
    """Writes the plan in the older form, where one file holds the allocations and the live ranges."""
    lines, count = ["BufferAssignment:"], 0
    for number, allocation in enumerate(assignment.allocations):
        lines.append(f"allocation {number}: size {allocation.size_bytes}, {', '.join(_marks(allocation))}:")
        for value in allocation.values:
            count += 1
            place = f"(size={value.size_bytes},offset={value.offset_bytes})"
            name = f"{value.name} (phi)" if value.is_phi else value.name
            lines.append(f" value: <{count} {name} @{allocation.color}> {place}: {shape_text(value.shape)}")
    if assignment.thread_local:  # only their names matter, so they share one allocation
        lines.append(f"allocation {len(assignment.allocations)}: size 0, thread-local:")
        lines += (f" value: <0 {name} @0> (size=0,offset=0): f32[]" for name in sorted(assignment.thread_local))
    lines += ["", f"Total bytes used: {sum(allocation.size_bytes for allocation in assignment.allocations)} ", ""]
    if live_ranges is None:
        return "\n".join([*lines, "HloLiveRange not available.", ""])
    lines += [f"HloLiveRange (max {len(live_ranges.sequence)}):", "  InstructionSequence:"]
    lines += (f"    {step}:{name}" for step, name in enumerate(live_ranges.sequence))
    lines.append("  BufferLiveRange:")
    lines += (
        f"    {name}{{{','.join(map(str, index))}}}:{a}-{b}" for (name, index), (a, b) in live_ranges.ranges.items()
    )
    return "\n".join([*lines, "  Live ranges at the peak are left out.", ""])
