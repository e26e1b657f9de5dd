"""A module's files, and how XLA names them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

BEFORE, AFTER, ASSIGNMENT, VALUES, RANGES, TARGET = "before", "after", "assignment", "values", "ranges", "target"
RECORD_NAME = "hloscope.json"
PRINTED_MARK = "*** Begin module_"
"""--xla_dump_to=- prints this before each file."""
ARCHIVE_NAME = re.compile(r"\.(?:zip|tar|tgz|tbz2?|txz|tar\.\w{2,4})$", re.I)
_COMPRESSED = r"(?: ?\(\d+\))?(?:\.(?:gz|bz2|xz|zst))?$"
PROTO_NAME = re.compile(r"(?<![a-z])hlo(?: ?\(\d+\))?\.pb" + _COMPRESSED, re.I)
PROFILE_NAME = re.compile(r"(?<![a-z])xplane(?: ?\(\d+\))?\.pb" + _COMPRESSED, re.I)

# [1712345678.]module_0007[.jit_step].sm_9.0a_gpu_after_optimizations-buffer-assignment.txt
_MODULE_FILE = re.compile(r"(?:(\d+)\.)?module_(\d{4,12})(\..*)?$")
_STAGE = re.compile(
    r"\.(?:(?:(before_optimizations)|((?:sm_[\d.]+[a-z]?_|\w+_)?gpu_|cpu_)?after_optimizations"
    r"(-buffer-assignment|-buffer-assignment-values|-live-range)?)|(gpu_target_config|target_arguments))"
    # What a browser or a file manager adds to a copy, a second extension, and a compressor's ending.
    r"( ?\(\d+\)|[ -]+[Cc]opy(?: \d+)?)?"
    r"(?!\.hlo\.pbtxt)(?i:(?:\.(?:txt|pbtxt|log|hlo|pb)(?: ?\(\d+\))?)*(?:\.(?:gz|bz2|xz|zst))?)$"
)
_ROLES = {None: AFTER, "-buffer-assignment": ASSIGNMENT, "-buffer-assignment-values": VALUES, "-live-range": RANGES}
# TPU compilers add their revision to the module's name.
_TPU_REVISION = re.compile(r"\.cl_\d+$")
_NEVER_TEXT = re.compile(
    r"\.(?:pb|pb\.\w+|ll|o|so|ptx|cubin|mlir|dot|html|pyc?|ipynb|debug_options|pbtxt|json|png|svg|pdf|csv|md|np[yz])$"
    r"|^repro\.hlo$"  # a bundle's reproducer is not its dump
)


class DumpFile(NamedTuple):
    path: str
    shown: str | None = None
    """If `path` is an unpacked or downloaded copy, this is where the user knows the file from."""
    data: bytes | None = None
    """The content travels with the file only to a worker on another machine."""
    part: str | None = None
    """If the file is a proto, this is the role whose text is read from it."""

    def __str__(self) -> str:
        return self.shown or self.path


@dataclass(frozen=True, slots=True)
class ModuleFiles:
    directory: str
    number: int | None
    name: str
    """The name comes from the file names, which leave it out when it is too long."""
    backend: str | None
    files: Mapping[str, DumpFile]
    note: str | None = None

    @property
    def main_file(self) -> DumpFile:
        return next(self.files[role] for role in (AFTER, ASSIGNMENT, BEFORE, RANGES, VALUES) if role in self.files)


class FileName(NamedTuple):
    number: int
    module: str
    role: str
    backend: str | None
    variant: str
    """A timestamp or a copy's mark tells two runs' files apart in one folder."""


def module_number(file_name: str) -> int | None:
    """Returns the id of the module that any dumped file belongs to."""
    found = _MODULE_FILE.match(file_name)
    return int(found[2]) if found else None


def read_file_name(file_name: str) -> FileName | None:
    """Takes a dumped file's name apart. It returns None for files that are not read, such as those of single passes."""
    found = _MODULE_FILE.match(file_name)
    stage = found and found[3] and _STAGE.search(found[3])
    if not found or not stage:
        return None
    if ".pb" in stage[0].replace(".pbtxt", "") and (stage[3] or stage[4] or not PROTO_NAME.search(file_name)):
        return None
    name, is_tpu = _TPU_REVISION.subn("", found[3][: stage.start()])
    backend = stage[2][-4:-1] if stage[2] else None
    variant = (found[1] or "") + (stage[5] or "")
    role = BEFORE if stage[1] else TARGET if stage[4] else _ROLES[stage[3]]
    return FileName(int(found[2]), name.removeprefix("."), role, "tpu" if is_tpu else backend, variant)


def is_renamed_proto(file_name: str) -> bool:
    return not file_name.startswith(".") and bool(PROTO_NAME.search(file_name)) and module_number(file_name) is None


def is_profile(file_name: str) -> bool:
    return not file_name.startswith(".") and bool(PROFILE_NAME.search(file_name))


def could_be_renamed(file_name: str) -> bool:
    """Tells whether a file's content is worth a look. macOS leaves "._name" files beside copies."""
    return not file_name.startswith(".") and not _NEVER_TEXT.search(file_name) and module_number(file_name) is None
