"""Checks a module's files against each other, so that no figure comes from half a file or from two runs."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.model.assignment import Assignment, LiveRanges, ValueKey
from hloscope.model.errors import FormatError
from hloscope.model.hlo import CONTROL_FLOW, Instruction, Module
from hloscope.model.shapes import ShapeIndex
from hloscope.model.units import KIB

# XLA gives every result a value of its own, unless the op only hands on its operand or its callee's result.
_HANDS_ON = CONTROL_FLOW | {"bitcast", "get-tuple-element", "opt-barrier", "add-dependency", "domain"}
_MOST_ALIGNMENT_BYTES = 16 * KIB
"""A heap ends with its highest value, but for rounding. A TPU rounds up furthest."""


def check_last_allocation(assignment: Assignment, origin: str) -> None:
    for last in assignment.allocations[-1:]:
        filled_bytes = max((value.offset_bytes + value.size_bytes for value in last.values), default=0)
        if last.is_on_device and last.size_bytes - filled_bytes > _MOST_ALIGNMENT_BYTES:
            raise FormatError(f"{origin}: the values of allocation {last.number} do not fill it, so it is cut short")


def check_against_ranges(assignment: Assignment, ranges: LiveRanges, origin: str) -> None:
    keys = _keys(assignment)
    if unassigned := [key for key in ranges.ranges.keys() - keys if key[0] not in assignment.thread_local]:
        name = min(unassigned)[0]
        raise FormatError(f"{origin}: {name} has a live range and no value, so it is cut short or from another run")
    # A reducer's constants are in no schedule.
    exempt = (a for a in assignment.allocations if not a.is_on_device or a.kind == "constant")
    assigned_apart = {(v.instruction, v.shape_index) for a in exempt for v in a.values}
    if timeless := keys - ranges.ranges.keys() - assigned_apart:
        name = min(timeless)[0]
        raise FormatError(f"{origin}: {name} has no live range, so a file is damaged or the folder mixes two runs")


def check_against_hlo(assignment: Assignment, hlo: Module, ranges: LiveRanges | None, origin: str) -> None:
    scheduled = {name: i for computation, _ in hlo.walk() for name, i in computation.instructions.items()}
    disagreeing = set(_with_another_shape(assignment, scheduled))
    if ranges:  # each has a value, so the plan is whole if they are this module's
        disagreeing.update(set(hlo.entry.instructions).difference(ranges.sequence))
    else:
        disagreeing.update(_without_memory(assignment, scheduled, hlo.entry_name))
    if disagreeing:
        raise FormatError(
            f"{origin} and the HLO beside it disagree about {min(disagreeing)}, "
            "so one is cut short or the folder mixes two runs"
        )


def check_same_program(before: Module, after: Module, origin: str) -> None:
    arguments: list[object] = [module.attributes.argument_shapes for module in (before, after)]
    if max(before.partitions, after.partitions) > 1:  # partitioning divides the arguments' shapes
        arguments = [None, None]
    elif None in arguments:  # only then is the entry parsed
        arguments = [{n: p.shape.logical_bytes for n, p in module.parameters.items()} for module in (before, after)]
    if before.name != after.name or arguments[0] != arguments[1]:
        raise FormatError(
            f"{origin} and the optimised HLO beside it differ in name or arguments, so the folder mixes two runs"
        )


def _keys(assignment: Assignment) -> set[ValueKey]:
    return {(v.instruction, v.shape_index) for a in assignment.allocations for v in a.values}


def _with_another_shape(assignment: Assignment, scheduled: dict[str, Instruction]) -> Iterator[str]:
    for allocation in assignment.allocations:
        for value in allocation.values:
            if instruction := scheduled.get(value.instruction):
                shape = instruction.shape.at(value.shape_index) if value.shape_index else instruction.shape
                if shape is None or shape.text != value.shape.text:
                    yield value.instruction


def _without_memory(assignment: Assignment, scheduled: dict[str, Instruction], entry_name: str) -> Iterator[str]:
    """Yields the instructions with a result that lies in no allocation.

    An opcode never seen before is held to this too.
    """
    keys = _keys(assignment)
    for name, instruction in scheduled.items():
        if name not in assignment.thread_local and not keys.issuperset(_own_values(instruction, entry_name)):
            yield name


def _own_values(instruction: Instruction, entry_name: str) -> list[ValueKey]:
    opcode, shape = instruction.opcode, instruction.shape
    is_given = opcode == "parameter" and instruction.computation != entry_name
    if is_given or opcode in _HANDS_ON or opcode.endswith(("-done", "-update")) or not shape.logical_bytes:
        return []
    if opcode.endswith("-start") or opcode in ("tuple", "copy", "send"):  # some of their elements are their operands
        return [(instruction.name, ())]
    parts: list[ShapeIndex] = [(at,) for at, element in enumerate(shape.elements) if element.logical_bytes]
    return [(instruction.name, index) for index in parts or [()]]
