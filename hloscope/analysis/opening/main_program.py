"""Which module to explain, of those that a command, a block or a notebook cell compiled."""

from __future__ import annotations

from hloscope.analysis.opening.choose import label, skim_allocated_bytes
from hloscope.analysis.opening.paths import Choice, choose_module
from hloscope.dumps.files import ASSIGNMENT, ModuleFiles
from hloscope.dumps.find import find_modules
from hloscope.dumps.read import read_dump
from hloscope.frameworks.base import JAX
from hloscope.frameworks.identify import identify
from hloscope.model.units import format_bytes

# An operation on a program's results needs a few times their size: twice to scale them, and twice for each run to stack
# those of several. One that needs far more than that is the real cost.
_MOST_TIMES_A_PROGRAM = 16


def choose_main_program(folder: str, *, has_failed: bool) -> Choice:
    """Picks the largest module, or the largest whole program if only single operations are larger.

    That happens when a sampler's draws are rescaled. If the code has failed, the single operation may be why.
    """
    choice, modules = choose_module(folder), find_modules(folder)
    is_incomplete = any(ASSIGNMENT not in module.files for module in modules)
    if has_failed or len(modules) == 1 or is_incomplete or not _is_one_operation(choice.files):
        return choice
    top_bytes = skim_allocated_bytes(choice.files) or 0
    sized = [(skim_allocated_bytes(module) or 0, module) for module in modules]
    for size_bytes, program in sorted(sized, key=lambda each: each[0], reverse=True):
        if size_bytes >= top_bytes / _MOST_TIMES_A_PROGRAM and not _is_one_operation(program):
            note = (
                f"{label(program)} is the largest program of {len(modules):,} modules. "
                f"A single operation, {label(choice.files)}, allocates more: {format_bytes(top_bytes)}."
            )
            return Choice(program, (note,), tuple(m.name for m in modules if m.directory == program.directory))
    return choice


def _is_one_operation(module: ModuleFiles) -> bool:
    """JAX compiles each operation outside `jit` as a module, all of whose instructions come from the one call."""
    hlo = read_dump(module).unoptimised
    if hlo is None or identify(hlo).name != JAX:
        return False
    places = {each.location for computation in hlo.computations.values() for each in computation.instructions.values()}
    return len(places - {None}) == 1
