"""Parses a module's files, and checks them against each other so that no figure comes from half a file."""

from __future__ import annotations

import re

from hloscope.dumps.files import AFTER, ASSIGNMENT, BEFORE, RANGES, TARGET, VALUES, ModuleFiles
from hloscope.dumps.text import read_text
from hloscope.model.assignment import Assignment, LiveRanges
from hloscope.model.dump import Dump
from hloscope.model.errors import FormatError
from hloscope.model.hlo import Module
from hloscope.model.names import framework_of
from hloscope.parse.assignment import parse_assignment, parse_live_ranges, parse_total
from hloscope.parse.hlo import parse_module
from hloscope.parse.target import parse_target

_ALWAYS_DEFINE = frozenset({"fusion", "dot", "convolution", "copy", "custom-call", "tuple", "constant"})
_NEXT_STEP = "Copy the dump again, or make a new one in an empty directory and let the program finish compiling."


def read_dump(module: ModuleFiles) -> Dump:
    try:
        return _read(module)
    except FormatError as error:
        raise FormatError(f"{error}. {_NEXT_STEP}") from None


def _read(module: ModuleFiles) -> Dump:
    files = module.files
    before, after = (
        parse_module(read_text(files[role]), str(files[role])) if role in files else None for role in (BEFORE, AFTER)
    )
    assignment, ranges, notes = (
        _read_plan(module, bool(after and after.is_scheduled)) if ASSIGNMENT in files else (None, None, [])
    )
    hlo = after or before
    if hlo is None and assignment is None:
        raise FormatError(f"{next(iter(files.values()))}: neither the module's HLO nor its allocations lie beside it")
    if after and assignment:
        _check_against_hlo(module, after, assignment, ranges)
    if before and after:
        _check_same_program(module, before, after)
    if assignment is None:
        notes.append(_why_no_assignment(module))
    elif after is None:
        notes.append("The optimised HLO (after_optimizations.txt) is missing, so causes and source lines are unknown.")
    notes += [module.note] if module.note else []
    name = hlo.name if hlo else module.name
    framework = framework_of(hlo) if hlo else None
    target = parse_target(read_text(files[TARGET])) if TARGET in files else (None, None)
    return Dump(
        str(module.main_file),
        name,
        module.number,
        module.backend or _backend_of(after),
        framework,
        before,
        after,
        assignment,
        ranges,
        tuple(notes),
        *target,
    )


def _read_plan(module: ModuleFiles, is_scheduled: bool) -> tuple[Assignment, LiveRanges | None, list[str]]:
    files, notes = module.files, []
    origin = str(files[ASSIGNMENT])
    text = read_text(files[ASSIGNMENT])
    assignment = parse_assignment(text, origin)
    total = parse_total(text)
    ranges = None
    if RANGES in files:
        ranges = parse_live_ranges(read_text(files[RANGES]), str(files[RANGES]))
    elif total is not None:  # the older, single file
        ranges = parse_live_ranges(text, origin)
    if total is None and VALUES in files:
        total = parse_total(read_text(files[VALUES], head_bytes=512))
        if total is None:
            raise FormatError(f"{files[VALUES]}: cut short before 'Total bytes used'")
    if total is not None and total != assignment.total_bytes:
        raise FormatError(
            f"{origin}: its allocations add up to {assignment.total_bytes:,} bytes where XLA states {total:,}, "
            "so it is cut short or the folder mixes two runs"
        )
    if ranges is None:
        if is_scheduled:
            notes.append("XLA's live ranges are not in this dump, so they are computed from the schedule.")
        else:
            notes.append("The live ranges (-live-range.txt) are missing, so there is no peak, timeline or finding.")
        _check_last_allocation(assignment, origin)
        if total is None and AFTER not in files:
            notes.append("No other file states the total, so a cut between two allocations would go unnoticed.")
    else:
        _check_against_ranges(assignment, ranges, origin)
    return assignment, ranges, notes


def _check_last_allocation(assignment: Assignment, origin: str) -> None:
    for last in assignment.allocations[-1:]:
        if last.color == 0 and last.size_bytes - max(v.offset_bytes + v.size_bytes for v in last.values) > 1 << 14:
            raise FormatError(f"{origin}: the values of allocation {last.number} do not fill it, so it is cut short")


def _check_against_ranges(assignment: Assignment, ranges: LiveRanges, origin: str) -> None:
    keys = {(v.instruction, v.shape_index) for a in assignment.allocations for v in a.values}
    # A reducer's constants are in no schedule.
    exempt = (a for a in assignment.allocations if a.color or a.kind == "constant")
    assigned_apart = {(v.instruction, v.shape_index) for a in exempt for v in a.values}
    if unassigned := [key for key in ranges.ranges.keys() - keys if key[0] not in assignment.thread_local]:
        name = min(unassigned)[0]
        raise FormatError(f"{origin}: {name} has a live range and no value, so it is cut short or from another run")
    if timeless := keys - ranges.ranges.keys() - assigned_apart:
        name = min(timeless)[0]
        raise FormatError(f"{origin}: {name} has no live range, so a file is damaged or the folder mixes two runs")


def _check_against_hlo(module: ModuleFiles, hlo: Module, assignment: Assignment, ranges: LiveRanges | None) -> None:
    scheduled = {name: i for computation, _ in hlo.walk() for name, i in computation.instructions.items()}
    disagreeing = set(hlo.entry.instructions).difference(ranges.sequence) if ranges else set()
    defined = set()
    for allocation in assignment.allocations:
        for value in allocation.values:
            defined.add(value.instruction)
            if instruction := scheduled.get(value.instruction):
                shape = instruction.shape.at(value.shape_index) if value.shape_index else instruction.shape
                if shape is None or shape.text != value.shape.text:
                    disagreeing.add(value.instruction)
    defined |= assignment.thread_local
    for instruction in scheduled.values():
        is_argument = instruction.opcode == "parameter" and instruction.computation == hlo.entry_name
        if (is_argument or instruction.opcode in _ALWAYS_DEFINE) and instruction.name not in defined:
            disagreeing.add(instruction.name)
    if disagreeing:
        raise FormatError(
            f"{module.files[ASSIGNMENT]} and the HLO beside it disagree about {min(disagreeing)}, "
            "so one is cut short or the folder mixes two runs"
        )


def _check_same_program(module: ModuleFiles, before: Module, after: Module) -> None:
    def arguments(hlo: Module) -> object:
        if all("entry_computation_layout=" in each.header for each in (before, after)):  # spares parsing the entry
            signature = hlo.header.partition("entry_computation_layout=")[2].partition("->")[0]
            return re.findall(r"\w+\[[^\]]*\]", signature)
        parameters = (i for i in hlo.entry.instructions.values() if i.opcode == "parameter")
        return sorted((i.literal, i.shape.logical_bytes) for i in parameters)

    # Partitioning divides the arguments' shapes.
    if before.name != after.name or (
        max(before.partitions, after.partitions) == 1 and arguments(before) != arguments(after)
    ):
        raise FormatError(
            f"{module.files[BEFORE]} and the optimised HLO beside it differ in name or arguments, "
            "so the folder mixes two runs"
        )


def _backend_of(module: Module | None) -> str | None:
    """For files that have lost their names: the GPU and TPU compilers leave marks of their own."""
    if module is None:
        return None
    text = module.header + "".join(
        instruction.config + instruction.attributes for instruction in module.entry.instructions.values()
    )
    return (
        "tpu" if ":T(" in text else "gpu" if "operation_queue_id" in text or "fingerprint_before_lhs" in text else "cpu"
    )


def _why_no_assignment(module: ModuleFiles) -> str:
    if AFTER not in module.files:
        return (
            "There is no buffer assignment because compilation never finished: the process ran out of memory while "
            "autotuning, was killed, or reached xla_dump_max_hlo_modules. If autotuning failed, dump again with "
            "--xla_gpu_autotune_level=0 in XLA_FLAGS."
        )
    return (
        "There is no buffer assignment. A hit in the compilation cache leaves only the optimised HLO: dump again "
        "with JAX_ENABLE_COMPILATION_CACHE=false, and keep all the files."
    )
