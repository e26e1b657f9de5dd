"""A module's files, and how XLA names them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from hloscope.model.names import short_module_name

BEFORE, AFTER, ASSIGNMENT, VALUES, RANGES, TARGET = "before", "after", "assignment", "values", "ranges", "target"

# [1712345678.]module_0007[.jit_step].sm_9.0a_gpu_after_optimizations-buffer-assignment.txt
_MODULE_FILE = re.compile(r"(?:\d+\.)?module_(\d{4,})(\..*)?$")
_STAGE = re.compile(
    r"\.(?:(before_optimizations)|((?:sm_[\d.]+[a-z]?_|\w+_)?gpu_|cpu_)?after_optimizations"
    r"(-buffer-assignment|-buffer-assignment-values|-live-range)?)\.txt$"
    r"|\.(gpu_target_config\.pbtxt|target_arguments\.txt)$"
)
_ROLES = {None: AFTER, "-buffer-assignment": ASSIGNMENT, "-buffer-assignment-values": VALUES, "-live-range": RANGES}
# TPU compilers add their revision to the module's name.
_TPU_REVISION = re.compile(r"\.cl_\d+$")


@dataclass(frozen=True)
class DumpFile:
    path: str

    def __str__(self) -> str:
        return self.path


@dataclass(frozen=True)
class ModuleFiles:
    directory: str
    number: int | None
    name: str
    """From the file names, which leave it out when it is too long."""
    backend: str | None
    files: Mapping[str, DumpFile]
    """By role."""

    @property
    def label(self) -> str:
        return short_module_name(self.name) + ("" if self.number is None else f" (id {self.number})")


def module_number(file_name: str) -> int | None:
    """The id of the module that any dumped file belongs to."""
    found = _MODULE_FILE.match(file_name)
    return int(found[1]) if found else None


def group_files(directory: str, file_names: Iterable[str]) -> list[ModuleFiles]:
    """The modules among one directory's files, in order of id."""
    groups: dict[int, dict[str, dict[str, DumpFile]]] = {}
    backends: dict[tuple[int, str], str] = {}
    for file_name in sorted(file_names):
        found = _MODULE_FILE.match(file_name)
        stage = found and found[2] and _STAGE.search(found[2])
        if not found or not stage:
            continue
        number = int(found[1])
        name, is_tpu = _TPU_REVISION.subn("", found[2][: stage.start()])
        name = name.removeprefix(".")
        role = BEFORE if stage[1] else TARGET if stage[4] else _ROLES[stage[3]]
        groups.setdefault(number, {}).setdefault(name, {})[role] = DumpFile(os.path.join(directory, file_name))
        if is_tpu or stage[2]:
            backends[number, name] = "tpu" if is_tpu else stage[2][-4:-1]
    modules = []
    for number, named in sorted(groups.items()):
        # A name is dropped stem by stem, so one module can have files with and without it.
        nameless = named.pop("") if len(named) == 2 and "" in named else {}
        for name, files in named.items():
            if files.keys() - {TARGET}:
                backend = backends.get((number, name)) or backends.get((number, ""))
                modules.append(ModuleFiles(directory, number, name, backend, {**nameless, **files}))
    return modules
