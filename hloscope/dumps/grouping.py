"""Sorts one directory's files into modules: by name where XLA's names survive, and else by content."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from hloscope.dumps import files as roles
from hloscope.dumps.files import DumpFile, FileName, ModuleFiles, could_be_renamed, read_file_name
from hloscope.dumps.pasted import SEARCHED_BYTES
from hloscope.dumps.protos import read_outline
from hloscope.dumps.text import read_text
from hloscope.model.errors import HloscopeError
from hloscope.model.units import MIB
from hloscope.parse.hlo import HEADER

_MIXED = "The folder has different files for this module, from more than one run. Only those of one run are used."
_STARTS = {"BufferAssignment:": roles.ASSIGNMENT, "HloLiveRange": roles.RANGES, "Total bytes used:": roles.VALUES}
# The oldest CPU dumps are not marked as scheduled, but only optimised HLO has fusions or parallel calls.
_OPTIMISED = re.compile(r"kind=k\w+, calls=|to_apply=%?parallel_")
_LONG_HEAD_BYTES = 64 * MIB
"""A file's role is found in bounded time and memory. Only reading the module meets the size limits."""
_MOST_COMPARED = 100
"""A renamed file is compared with only this many others, since a folder may hold thousands."""
# A value's name, in any of the three files of a plan: "<36 cond.1{0} (phi) @0>" or "    cond.1{0}:16-18"
_VALUE_NAME = re.compile(r"<\d+ ([^\s{>]+)|^ +([^\s{:]+)\{[\d,]*\}:\d", re.M)


def group_files(directory: str, files: Mapping[str, DumpFile]) -> list[ModuleFiles]:
    """Sorts a directory's files into modules, in order of id.

    Files under XLA's names are grouped by id and module name. Where a role then has two different files, the group is
    split into runs. Renamed files are recognised by content, optimised HLO first, and each joins a module that lacks
    its role. So "a.txt" with HLO and "b.txt" with a buffer assignment become one module. A proto is
    read only for what the text beside it lacks.
    """
    groups: dict[int, dict[str, list[tuple[FileName, DumpFile]]]] = {}
    loose, loose_protos = [], []
    for file_name, file in sorted(files.items()):
        if name := read_file_name(file_name):
            member = file._replace(part=name.role) if roles.PROTO_NAME.search(file_name) else file
            groups.setdefault(name.number, {}).setdefault(name.module, []).append((name, member))
        elif roles.is_renamed_proto(file_name):
            loose_protos.append(file)
        elif could_be_renamed(file_name) and (found := recognise(file)):
            loose.append((*found, file))
    modules = []
    for _, named in sorted(groups.items()):
        # XLA leaves the module's name out of each file name that would be too long, so only some may have it.
        nameless = named.pop("") if len(named) == 2 and "" in named else []
        for members in named.values():
            modules += _runs_of(directory, _with_protos_parts(members + nameless))
    for role, module_name, file in sorted(loose, key=lambda item: _ORDER.index(item[0])):
        _adopt(modules, directory, role, module_name, file)
    _adopt_protos(modules, directory, loose_protos)
    return modules


def head_of(file: DumpFile, size_bytes: int = SEARCHED_BYTES) -> str:
    """Reads enough of a file to tell what it is, and returns nothing if it cannot be read."""
    try:
        return read_text(file, head_bytes=size_bytes)
    except HloscopeError:
        return ""


def recognise(file: DumpFile) -> tuple[str, str] | None:
    """Returns a file's role, and its module's name if it tells."""
    head = head_of(file)
    if header := HEADER.match(head):
        is_optimised = "is_scheduled=true" in header[2] or _OPTIMISED.search(head_of(file, _LONG_HEAD_BYTES))
        return roles.AFTER if is_optimised else roles.BEFORE, header[1]
    return next(((role, "") for start, role in _STARTS.items() if head.startswith(start)), None)


_ORDER = [roles.AFTER, roles.BEFORE, roles.ASSIGNMENT, roles.RANGES, roles.VALUES]


def _with_protos_parts(members: list[tuple[FileName, DumpFile]]) -> list[tuple[FileName, DumpFile]]:
    """Replaces each proto by the roles that it holds and no text file does."""
    kept = [(name, file) for name, file in members if not file.part]
    in_text = {(name.role, name.variant) for name, _ in kept}
    for name, file in members:
        if file.part and (name.role, name.variant) not in in_text:
            kept.append((name, file))
        if file.part == roles.AFTER and (roles.ASSIGNMENT, name.variant) not in in_text:
            outline = read_outline(file)
            if outline is None or outline.has_assignment:
                kept.append((name._replace(role=roles.ASSIGNMENT), file._replace(part=roles.ASSIGNMENT)))
    return kept


def _adopt_protos(modules: list[ModuleFiles], directory: str, protos: list[DumpFile]) -> None:
    """A renamed proto with a plan is a module of its own, which one with unoptimised HLO may join."""
    unoptimised = []
    for file in protos:
        outline = read_outline(file)
        if outline and not (outline.is_scheduled or outline.has_assignment):
            unoptimised.append((outline.name, file._replace(part=roles.BEFORE)))
            continue
        held = [roles.AFTER] if outline and not outline.has_assignment else [roles.AFTER, roles.ASSIGNMENT]
        parts = {role: file._replace(part=role) for role in held}
        modules.append(ModuleFiles(directory, None, outline.name if outline else "", None, parts))
    for name, file in unoptimised:
        _adopt(modules, directory, roles.BEFORE, name, file)


def _runs_of(directory: str, members: list[tuple[FileName, DumpFile]]) -> list[ModuleFiles]:
    first = members[0][0]
    backend = next((name.backend for name, _ in members if name.backend), None)
    files: dict[str, DumpFile] = {}
    is_mixed = False
    for name, file in members:
        is_mixed = is_mixed or (files.setdefault(name.role, file) is not file and not _is_same(files[name.role], file))
    runs = _by_variant(members) if is_mixed else [files]
    note = _MIXED if is_mixed else None
    return [
        ModuleFiles(directory, first.number, first.module, backend, run, note)
        for run in runs
        if run.keys() - {roles.TARGET}
    ]


def _by_variant(members: list[tuple[FileName, DumpFile]]) -> list[dict[str, DumpFile]]:
    runs: dict[tuple[str, int], dict[str, DumpFile]] = {}
    for name, file in members:
        free = next(n for n in range(len(members)) if name.role not in runs.get((name.variant, n), ()))
        runs.setdefault((name.variant, free), {})[name.role] = file
    return list(runs.values())


def _is_same(one: DumpFile, other: DumpFile) -> bool:
    try:
        return read_text(one) == read_text(other)
    except HloscopeError:
        return False


def _adopt(modules: list[ModuleFiles], directory: str, role: str, name: str, file: DumpFile) -> None:
    """Gives a renamed file to the module that lacks it. Reading the module later checks that they agree."""
    related = [at for at, module in enumerate(modules) if not name or module.name in (name, "")]
    if any(role in modules[at].files and _is_same(modules[at].files[role], file) for at in related[:_MOST_COMPARED]):
        return
    lacking = [at for at in related if role not in modules[at].files]
    if lacking:
        at = lacking[0] if name or len(lacking) == 1 else min(lacking, key=lambda at: _mismatch(modules[at], file))
        modules[at] = replace(modules[at], name=modules[at].name or name, files={**modules[at].files, role: file})
    else:
        modules.append(ModuleFiles(directory, None, name, None, {role: file}))


def _mismatch(module: ModuleFiles, file: DumpFile) -> tuple[int, int]:
    """A plan does not name its module. It belongs to the smallest one that has all of its instructions."""
    names = {one or other for one, other in _VALUE_NAME.findall(head_of(file))}
    known = set(
        re.findall(r"[\w.-]+", head_of(module.files.get(roles.ASSIGNMENT) or module.main_file, _LONG_HEAD_BYTES))
    )
    return len(names - known), len(known)
