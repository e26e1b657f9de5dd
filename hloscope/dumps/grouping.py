"""Sorts one directory's files into modules: by name where XLA's names survive, and else by content."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from hloscope.dumps import files as roles
from hloscope.dumps.files import DumpFile, FileName, ModuleFiles, could_be_renamed, read_file_name
from hloscope.dumps.text import read_text
from hloscope.model.errors import HloscopeError
from hloscope.parse.hlo import HEADER

_MIXED = "The folder has different files for this module, from more than one run. Only those of one run are used."
_STARTS = {"BufferAssignment:": roles.ASSIGNMENT, "HloLiveRange": roles.RANGES, "Total bytes used:": roles.VALUES}
# A value's name, in any of the three files of a plan: "<36 cond.1{0} (phi) @0>" or "    cond.1{0}:16-18"
_VALUE_NAME = re.compile(r"<\d+ ([^\s{>]+)|^ +([^\s{:]+)\{[\d,]*\}:\d", re.M)


def group_files(directory: str, files: Mapping[str, DumpFile]) -> list[ModuleFiles]:
    """In order of id."""
    groups: dict[int, dict[str, list[tuple[FileName, DumpFile]]]] = {}
    loose = []
    for file_name in sorted(files):
        if name := read_file_name(file_name):
            groups.setdefault(name.number, {}).setdefault(name.module, []).append((name, files[file_name]))
        elif could_be_renamed(file_name) and (found := recognise(files[file_name])):
            loose.append((*found, files[file_name]))
    modules = []
    for _, named in sorted(groups.items()):
        # A name is dropped stem by stem, so one module can have files with and without it.
        nameless = named.pop("") if len(named) == 2 and "" in named else []
        for members in named.values():
            modules += _runs_of(directory, members + nameless)
    for role, module_name, file in sorted(loose, key=lambda item: _ORDER.index(item[0])):
        _adopt(modules, directory, role, module_name, file)
    return modules


def recognise(file: DumpFile) -> tuple[str, str] | None:
    """A file's role, and its module's name if it tells."""
    try:
        head = read_text(file, head_bytes=2048)
        if header := HEADER.match(head):
            # The oldest CPU dumps are not marked as scheduled, but only optimised HLO has fusions or reorders calls.
            is_optimised = "is_scheduled=true" in header[2] or re.search(
                r"kind=k\w+, calls=|to_apply=%?parallel_", read_text(file)
            )
            return roles.AFTER if is_optimised else roles.BEFORE, header[1]
    except HloscopeError:
        return None
    return next(((role, "") for start, role in _STARTS.items() if head.lstrip().startswith(start)), None)


_ORDER = [roles.AFTER, roles.BEFORE, roles.ASSIGNMENT, roles.RANGES, roles.VALUES]


def _runs_of(directory: str, members: list[tuple[FileName, DumpFile]]) -> list[ModuleFiles]:
    first = members[0][0]
    backend = next((name.backend for name, _ in members if name.backend), None)
    files: dict[str, DumpFile] = {}
    is_mixed = False
    for name, file in members:
        is_mixed = is_mixed or (files.setdefault(name.role, file) is not file and not _is_same(files[name.role], file))
    runs = [files]
    if is_mixed:
        by_variant: dict[tuple[str, int], dict[str, DumpFile]] = {}
        for name, file in members:
            free = next(n for n in range(len(members)) if name.role not in by_variant.get((name.variant, n), ()))
            by_variant.setdefault((name.variant, free), {})[name.role] = file
        runs = list(by_variant.values())
    note = _MIXED if is_mixed else None
    return [
        ModuleFiles(directory, first.number, first.module, backend, run, note)
        for run in runs
        if run.keys() - {roles.TARGET}
    ]


def _is_same(one: DumpFile, other: DumpFile) -> bool:
    try:
        return read_text(one) == read_text(other)
    except HloscopeError:
        return False


def _adopt(modules: list[ModuleFiles], directory: str, role: str, name: str, file: DumpFile) -> None:
    """Gives a renamed file to the module that lacks it. Reading the module later checks that they agree."""
    related = [at for at, module in enumerate(modules) if not name or module.name in (name, "")]
    if any(role in modules[at].files and _is_same(modules[at].files[role], file) for at in related[:100]):
        return
    lacking = [at for at in related if role not in modules[at].files]
    if len(lacking) > 1 and not name:
        lacking.sort(key=lambda at: -_shared_names(modules[at], file))
    if lacking:
        module = modules[lacking[0]]
        modules[lacking[0]] = replace(module, name=module.name or name, files={**module.files, role: file})
    else:
        modules.append(ModuleFiles(directory, None, name, None, {role: file}))


def _shared_names(module: ModuleFiles, file: DumpFile) -> float:
    try:
        names = {one or other for one, other in _VALUE_NAME.findall(read_text(file))}
        words = set(re.findall(r"[\w.-]+", read_text(module.files.get(roles.ASSIGNMENT) or module.main_file)))
    except HloscopeError:
        return 0.0
    return len(names & words) / (len(names) or 1) - len(words) * 1e-9  # of equals, the tighter fit
