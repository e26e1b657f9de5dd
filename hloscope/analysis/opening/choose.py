"""Picks one of several modules: by name, by size, or as the one that a failure belongs to."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hloscope.dumps.files import ASSIGNMENT, BEFORE, ModuleFiles
from hloscope.dumps.text import read_text
from hloscope.frameworks.clusters import cluster_of
from hloscope.frameworks.names import is_module_in_log, is_module_named, short_module_name
from hloscope.model.errors import HloscopeError
from hloscope.parse.shapes import parse_shape

if TYPE_CHECKING:
    from hloscope.model.log import Incident

_MODULES_IN_AN_ERROR = 12
"""An error lists this many modules to choose from, since eager code leaves thousands."""
_ALIGNMENT_BYTES = 256
"""The allocator rounds a request up to a multiple of this."""
_RESERVED_SHARE = 0.05
"""A TPU's compiler adds what it reserves to the sum that it states."""
_HEADER_BYTES = 1 << 20
"""This much of a file holds a module's first line, which lists its arguments."""
# f32[128,1024]
_ARRAY = re.compile(r"\b[a-z]\w{1,12}\[(?:\d{1,12}(?:,\d{1,12}){0,30})?\]", re.ASCII)


def label(module: ModuleFiles) -> str:
    name = cluster_of(module.name) or short_module_name(module.name)
    return name if module.number is None else f"{name} (id {module.number})"


def listing(modules: Sequence[ModuleFiles], most: int) -> str:
    labels = ", ".join(label(module) for module in modules[:most])
    return f"{labels}, ..." if len(modules) > most else labels


def matching(modules: Sequence[ModuleFiles], wanted: str | int) -> list[ModuleFiles]:
    """Finds modules by id, else by whole name, else by a part of the name."""
    text = str(wanted)
    found = _first_matches(
        modules,
        lambda m: text.isdecimal() and m.number == int(text),
        lambda m: is_module_named(m.name, text),
        lambda m: not text.isdecimal() and text in m.name,
    )
    if not found:
        raise HloscopeError(
            f"{modules[0].directory or '.'}: no module matches {text!r}. "
            f"Choose one of: {listing(modules, _MODULES_IN_AN_ERROR)}"
        )
    return found


def _first_matches(modules: Sequence[ModuleFiles], *tests: Callable[[ModuleFiles], bool]) -> list[ModuleFiles]:
    """Returns the modules that pass the first test that any passes."""
    for test in tests:
        if found := list(filter(test, modules)):
            return found
    return []


def failed_module(modules: Sequence[ModuleFiles], incident: Incident) -> tuple[ModuleFiles | None, str]:
    """Returns the module that a failure belongs to, and a sentence on how that is known."""
    named = _named(modules, incident.module) if incident.module else []
    if incident.module and not named:
        return None, f"The dump has no module named {short_module_name(incident.module)}. Is it from the same run?"
    candidates = named or modules
    unfinished = [module for module in candidates if ASSIGNMENT not in module.files]
    if _is_compiling(incident) and unfinished:
        return unfinished[-1], f"Compilation of {label(unfinished[-1])} never finished."
    sized = [module for module in candidates if _asks_for(module, incident)]
    matches = sized or named
    if not matches:
        return None, "No module of the dump has an allocation of the requested size. Is it from the same run?"
    chosen = largest(matches)
    by = " and ".join(way for way, found in (("name", named), ("requested size", sized)) if found)
    others = f" {len(matches) - 1} more match as well." if len(matches) > 1 else ""
    return chosen, f"The module that failed is {label(chosen)}, by {by}.{others}"


def _named(modules: Sequence[ModuleFiles], name: str) -> list[ModuleFiles]:
    return _first_matches(
        modules,
        lambda m: is_module_in_log(m.name, name),
        lambda m: short_module_name(m.name) == short_module_name(name),
    )


def _is_compiling(incident: Incident) -> bool:
    return bool(incident.marks & {"autotuning", "tpu_compile"})


def _asks_for(module: ModuleFiles, incident: Incident) -> bool:
    """A request at run time is for one whole allocation. A TPU's compiler states their sum."""
    if incident.requested_bytes is None or ASSIGNMENT not in module.files:
        return False
    sizes = _skim_allocations(module)
    slack_bytes = incident.rounding_bytes + _ALIGNMENT_BYTES
    if _is_compiling(incident):
        sizes = [*sizes, sum(sizes)]
        slack_bytes += int(incident.requested_bytes * _RESERVED_SHARE)
    return any(abs(size - incident.requested_bytes) <= slack_bytes for size in sizes)


def skim_allocated_bytes(module: ModuleFiles) -> int | None:
    """Adds up the allocations from their headings alone, without checking the file."""
    return sum(_skim_allocations(module)) if ASSIGNMENT in module.files else None


def _skim_allocations(module: ModuleFiles) -> list[int]:
    # The command line starts its second process once the module is chosen, and one module needs no choosing.
    from hloscope.dumps.read import backend_of
    from hloscope.parse.assignment import skim_device_allocations

    return skim_device_allocations(read_text(module.files[ASSIGNMENT]), backend_of(module))


def largest(modules: Sequence[ModuleFiles]) -> ModuleFiles:
    """Picks the module that allocates most, going by the headings of its allocations.

    A module with no assignment counts with its arguments and outputs: the one that matters is the likeliest to have
    come from the cache, or to have failed in compiling.
    """
    if len(modules) == 1:
        return modules[0]

    def rank(module: ModuleFiles) -> tuple[int, bool, bool]:
        if (size_bytes := skim_allocated_bytes(module)) is not None:
            return size_bytes, True, BEFORE in module.files  # a profile beside a dump has its modules again
        header = read_text(module.main_file, head_bytes=_HEADER_BYTES).partition("\n")[0]
        sizes = [parse_shape(text).logical_bytes for text in _ARRAY.findall(header.partition("computation_layout=")[2])]
        return sum(sizes), False, False

    return max(modules, key=rank)
