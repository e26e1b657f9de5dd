"""Parses a module's files into a `Dump`, and says what is missing."""

from __future__ import annotations

from hloscope.dumps import checks
from hloscope.dumps.files import AFTER, ASSIGNMENT, BEFORE, RANGES, TARGET, VALUES, ModuleFiles
from hloscope.dumps.text import read_text
from hloscope.model.assignment import Assignment, LiveRanges
from hloscope.model.dump import Dump
from hloscope.model.errors import FormatError
from hloscope.model.hlo import Module
from hloscope.parse.assignment import parse_assignment, parse_live_ranges, parse_total
from hloscope.parse.backend import backend_in
from hloscope.parse.hlo import parse_module
from hloscope.parse.protos.module import TRACED_ORDER
from hloscope.parse.target import parse_device, parse_target

_NEXT_STEP = "Copy the dump again, or make a new one in an empty directory and let the program finish compiling."
_ONLY_UNOPTIMISED = (
    "There is no buffer assignment: only the unoptimised HLO is here. If the dump has more files, give its whole "
    "directory. If it has none, compiling did not finish: the process was killed, reached xla_dump_max_hlo_modules, "
    "or ran out of memory while autotuning (then dump again with --xla_gpu_autotune_level=0 in XLA_FLAGS)."
)
_ONLY_OPTIMISED = (
    "There is no buffer assignment beside this HLO. If the dump has more files, give its whole directory. If it has "
    "none, the module may have come from the compilation cache: dump again with that turned off."
)

TOTAL_HEAD_BYTES = 512
"""The memory report states its total in its first line, and the rest of it is not needed."""


def read_dump(module: ModuleFiles) -> Dump:
    try:
        return _read(module)
    except FormatError as error:
        raise FormatError(f"{error}. {_NEXT_STEP}") from None


def backend_of(module: ModuleFiles) -> str | None:
    """Tells the backend by the files' names, or else by what they hold."""
    if module.backend:
        return module.backend
    if TARGET in module.files:
        return "tpu" if (parse_target(read_text(module.files[TARGET]))[0] or "").startswith("TPU") else "gpu"
    return backend_in(read_text(module.main_file))


def _read(module: ModuleFiles) -> Dump:
    files = module.files
    before, after = _read_hlo(module, BEFORE), _read_hlo(module, AFTER)
    hlo = after or before
    if hlo is None and ASSIGNMENT not in files:
        raise FormatError(f"{next(iter(files.values()))}: neither the module's HLO nor its allocations lie beside it")
    backend = backend_of(module)
    if ASSIGNMENT in files:
        assignment, ranges, notes = _read_plan(module, after, backend)
    else:
        assignment, ranges, notes = None, None, [_ONLY_OPTIMISED if after else _ONLY_UNOPTIMISED]
    if before and after:
        checks.check_same_program(before, after, str(files[BEFORE]))
    spec = read_text(files[TARGET]) if TARGET in files else ""
    device, device_bytes = parse_target(spec)
    return Dump(
        path=str(module.main_file),
        name=hlo.name if hlo else module.name,
        number=module.number,
        backend=backend,
        unoptimised=before,
        optimised=after,
        assignment=assignment,
        live_ranges=ranges,
        notes=tuple(filter(None, [*notes, module.note])),
        device=device,
        device_bytes=device_bytes,
        device_figures=parse_device(spec),
    )


def _read_hlo(module: ModuleFiles, role: str) -> Module | None:
    file = module.files.get(role)
    return parse_module(read_text(file), str(file)) if file else None


def _read_plan(
    module: ModuleFiles, optimised: Module | None, backend: str | None
) -> tuple[Assignment, LiveRanges | None, list[str]]:
    files = module.files
    origin, text = str(files[ASSIGNMENT]), read_text(files[ASSIGNMENT])
    assignment = parse_assignment(text, origin, backend)
    ranges, total = None, parse_total(text)
    if RANGES in files:
        ranges = parse_live_ranges(read_text(files[RANGES]), str(files[RANGES]))
    elif total is not None:  # the older, single file
        ranges = parse_live_ranges(text, origin)
    if total is None and VALUES in files:
        total = parse_total(read_text(files[VALUES], head_bytes=TOTAL_HEAD_BYTES))
        if total is None:
            raise FormatError(f"{files[VALUES]}: cut short before 'Total bytes used'")
    if total is not None and total != assignment.total_bytes:
        raise FormatError(
            f"{origin}: its allocations add up to {assignment.total_bytes:,} bytes where XLA states {total:,}, "
            "so it is cut short or the folder mixes two runs"
        )
    if ranges:
        checks.check_against_ranges(assignment, ranges, origin)
    else:
        checks.check_last_allocation(assignment, origin)
    if optimised:
        checks.check_against_hlo(assignment, optimised, ranges, origin)
    notes = []
    if text.endswith(f"{TRACED_ORDER}\n"):
        notes.append("This proto has no schedule, so the peak is estimated from the order in the heap's trace.")
    elif ranges is None and optimised and optimised.is_scheduled:
        notes.append("XLA's live ranges are not in this dump, so they are computed from the schedule.")
    elif ranges is None:
        notes.append("The live ranges (-live-range.txt) are missing, so there is no peak, timeline or finding.")
    if optimised is None:
        if ranges is None and total is None:
            notes.append("No other file states the total, so a cut between two allocations would go unnoticed.")
        notes.append("The optimised HLO (after_optimizations.txt) is missing, so causes and source lines are unknown.")
    return assignment, ranges, notes
