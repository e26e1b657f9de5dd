"""Finds the modules under a path, and picks one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from hloscope.dumps.files import AFTER, ASSIGNMENT, BEFORE, ModuleFiles, group_files, module_number
from hloscope.dumps.text import read_text
from hloscope.model.errors import HloscopeError
from hloscope.model.names import short_module_name

HOW_TO_DUMP = "To make a dump, run the program with XLA_FLAGS=--xla_dump_to=DIR."
_DEVICE_ALLOCATION = re.compile(r"\nallocation \d+: (?:0x\w+, )?size (\d{1,19})(?!\d|.*(?:, color [1-9]|thread-local))")


def find_modules(path: str) -> list[ModuleFiles]:
    """Every module in a directory tree, or the one that a file belongs to. Never empty."""
    if os.path.isdir(path):
        modules = list(_walk(path))
        if not modules:
            problem = "holds no XLA text dump (module_*.txt files)" if os.listdir(path) else "is empty"
            raise HloscopeError(f"{path}: the directory {problem}. {HOW_TO_DUMP}")
        return modules
    if not os.path.exists(path):
        raise HloscopeError(f"{path}: no such file or directory. Give a dump directory, or one file of a module.")
    directory, file_name = os.path.split(path)
    number = module_number(file_name)
    modules = [m for m in group_files(directory, os.listdir(directory or ".")) if m.number == number]
    if not modules:
        raise HloscopeError(f"{path}: not a file of an XLA text dump. {HOW_TO_DUMP}")
    return [m for m in modules if f".{m.name}." in file_name] or modules


def _walk(top: str) -> Iterator[ModuleFiles]:
    def refuse(error: OSError) -> None:
        raise HloscopeError(f"{error.filename}: cannot be listed ({error.strerror}). Check its permissions.")

    for directory, subdirectories, file_names in os.walk(top, onerror=refuse):
        subdirectories.sort()
        yield from group_files(directory, file_names)


def matching(modules: Sequence[ModuleFiles], wanted: str | int) -> list[ModuleFiles]:
    """By id, else by whole name, else by a part of the name."""
    text = str(wanted)
    found = (
        [m for m in modules if text.isdecimal() and m.number == int(text)]
        or [m for m in modules if text in (m.name, short_module_name(m.name), m.name.removeprefix("jit_"))]
        or [m for m in modules if not text.isdecimal() and text in m.name]
    )
    if not found:
        listed = ", ".join(m.label for m in modules[:12]) + (", ..." if len(modules) > 12 else "")
        raise HloscopeError(f"{modules[0].directory or '.'}: no module matches {text!r}. Choose one of: {listed}")
    return found


def skim_allocated_bytes(module: ModuleFiles) -> int | None:
    """From the allocations' headings alone, unchecked."""
    if ASSIGNMENT not in module.files:
        return None
    return sum(map(int, _DEVICE_ALLOCATION.findall(read_text(module.files[ASSIGNMENT]))))


def largest(modules: Sequence[ModuleFiles]) -> ModuleFiles:
    """By allocated bytes, skimmed from the headings. Modules with no assignment come last, by length."""
    if len(modules) == 1:
        return modules[0]

    def rank(module: ModuleFiles) -> tuple[int, int]:
        if (size_bytes := skim_allocated_bytes(module)) is not None:
            return 1, size_bytes
        hlo = module.files.get(AFTER) or module.files.get(BEFORE)
        return 0, len(read_text(hlo)) if hlo else 0

    return max(modules, key=rank)
