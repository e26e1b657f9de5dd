"""Finds the modules under a path."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hloscope.dumps.containers import Allowance, measure_archive, split_printed_dump, split_profile, unpack_archive
from hloscope.dumps.files import (
    ARCHIVE_NAME,
    PRINTED_MARK,
    DumpFile,
    ModuleFiles,
    could_be_renamed,
    is_profile,
    is_renamed_proto,
    module_number,
)
from hloscope.dumps.grouping import group_files, head_of, recognise
from hloscope.dumps.near_misses import HOW_TO_DUMP, held_instead
from hloscope.dumps.protos import starts_as_module
from hloscope.dumps.streams import is_archive
from hloscope.dumps.text import MAX_FILE_BYTES
from hloscope.dumps.urls import download, is_url
from hloscope.model.errors import HloscopeError
from hloscope.model.units import format_bytes

MAX_ARCHIVE_NESTING = 2


def find_modules(path: str, *, problems: list[tuple[str, str]] | None = None) -> list[ModuleFiles]:
    """Finds every module in a directory tree, archive or URL, or the one that a file belongs to.

    Finding none is an error.

    With `problems`, a subfolder or inner archive that cannot be read is noted there instead of raising.
    """
    search, local, shown, wanted = _Search(problems), path, None, ""
    if is_url(path):
        local, shown, wanted, search.left_out = download(path)
    elif not os.path.exists(path):
        raise HloscopeError(f"{path}: no such file or directory. Give a dump directory, or one file of a module.")
    elif not os.path.isdir(path):
        local, wanted = os.path.split(path)
    modules = search.file(local, shown, wanted) if wanted else list(search.tree(local, shown, 0, None))
    if not modules and not problems:
        raise HloscopeError(search.why_nothing(path, is_file=bool(wanted)))
    return modules


@dataclass
class _Search:
    """One search, with what it passed by, to say why it found nothing."""

    problems: list[tuple[str, str]] | None
    others: list[DumpFile] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    past_limit: str | None = None

    def file(self, directory: str, shown: str | None, name: str) -> list[ModuleFiles]:
        file = DumpFile(os.path.join(directory, name), shown and f"{shown}/{name}")
        if not os.path.isfile(file.path):
            raise HloscopeError(f"{file}: is a pipe or a device. Save what it gives to a file first.")
        self.others.append(file)
        if ARCHIVE_NAME.search(name) or is_archive(file.path):
            return list(self._archives([file], 0, None))
        if is_profile(name):
            return list(self.tree(split_profile(file), str(file), 1, None))
        if module_number(name) is None and (is_renamed_proto(name) or starts_as_module(file)):
            return _modules_with(file, directory, shown, "renamed.hlo.pb")
        if module_number(name) is not None or recognise(file):
            return _modules_with(file, directory, shown, "renamed")
        inside = split_printed_dump(file)
        return list(self.tree(inside, str(file), 1, None)) if inside else []

    def tree(self, top: str, shown: str | None, depth: int, allowance: Allowance | None) -> Iterator[ModuleFiles]:
        """Follows links, but enters each directory once. Archives and profiles are opened where no module lies."""
        pending, seen = [(top, shown)], set()
        while pending:
            directory, shown = pending.pop()
            if (real := os.path.realpath(directory)) in seen:
                continue
            seen.add(real)
            with self._noting(shown or directory):
                files, folders = _list(directory, shown)
                pending += [(os.path.join(directory, n), shown and f"{shown}/{n}") for n in sorted(folders)[::-1]]
                yield from group_files(directory, files) or self._packed(files, depth, allowance)

    def why_nothing(self, path: str, *, is_file: bool) -> str:
        if self.past_limit:
            return self.past_limit
        if instead := held_instead(self.others, self.left_out):
            return f"{path}: holds {instead}"
        if is_file and not os.path.getsize(self.others[0].path):
            return f"{path}: is empty. Copy it again."
        if is_file and not is_archive(self.others[0].path):
            return f"{path}: not a file of an XLA dump. For an error log, use `hloscope oom`. {HOW_TO_DUMP}"
        if os.path.isdir(path) and not os.listdir(path):
            return f"{path}: the directory is empty. {HOW_TO_DUMP}"
        return f"{path}: holds no XLA dump (module_*.txt, *.hlo.pb or *.xplane.pb files). {HOW_TO_DUMP}"

    def _packed(self, files: Mapping[str, DumpFile], depth: int, allowance: Allowance | None) -> Iterator[ModuleFiles]:
        archives = []
        for name, file in sorted(files.items()):
            self.others.append(file)
            if ARCHIVE_NAME.search(name) and not name.startswith("."):
                archives.append(file)
            elif is_profile(name):
                with self._noting(str(file)):
                    yield from self.tree(split_profile(file), str(file), depth, allowance)
            elif depth <= MAX_ARCHIVE_NESTING and could_be_renamed(name) and PRINTED_MARK in head_of(file):
                with self._noting(str(file)):
                    if inside := split_printed_dump(file):
                        yield from self.tree(inside, str(file), depth + 1, allowance)
        yield from self._archives(archives, depth, allowance)

    def _archives(self, archives: list[DumpFile], depth: int, outer: Allowance | None) -> Iterator[ModuleFiles]:
        """Searches archives. All are measured before one is unpacked, so that too many of them are refused at once."""
        measured = []
        for archive in archives:
            if depth >= MAX_ARCHIVE_NESTING:
                limit = f"more than {MAX_ARCHIVE_NESTING} deep, the limit"
                self.past_limit = f"{archive}: archives are nested {limit}. Unpack the outer one."
                if self.problems is not None:
                    self.problems.append((str(archive), self.past_limit))
                continue
            allowance = outer or Allowance(str(archive))
            with self._noting(str(archive)):
                for name, size_bytes in measure_archive(archive, allowance).items():
                    self.left_out.append(name)
                    if size_bytes > MAX_FILE_BYTES:
                        limit = f"larger than {format_bytes(MAX_FILE_BYTES)}, the limit"
                        self.past_limit = f"{archive}: holds no dump but perhaps {name}, which is {limit}."
                measured.append((archive, allowance))
        for archive, allowance in measured:
            with self._noting(str(archive)):
                allowance.take(0, files=0)  # raises if a later archive has used it up
                yield from self.tree(unpack_archive(archive), str(archive), depth + 1, allowance)

    @contextlib.contextmanager
    def _noting(self, place: str) -> Iterator[None]:
        try:
            yield
        except HloscopeError as error:
            if self.problems is None:
                raise
            self.problems.append((place, str(error)))


def _modules_with(file: DumpFile, directory: str, shown: str | None, listed_as: str) -> list[ModuleFiles]:
    name = os.path.basename(file.path)
    files, number = _list(directory, shown)[0], module_number(name)
    if number is None:
        files.pop(name, None)
        files[listed_as] = file  # so that it is looked at whatever its ending
    else:
        files = {other: found for other, found in files.items() if module_number(other) in (number, None)}
    modules = group_files(directory, files)
    # The file may be one that is not read, such as a proto beside its text, or a copy of one that is.
    holders = [m for m in modules if any(own.path == file.path for own in m.files.values())]
    modules = holders or [m for m in modules if m.number == number]
    return [m for m in modules if f".{m.name}." in name] or modules


def _list(directory: str, shown: str | None) -> tuple[dict[str, DumpFile], list[str]]:
    """Returns a directory's files and subfolders."""
    files, folders = {}, []
    try:
        with os.scandir(directory or ".") as entries:
            for entry in entries:
                # A broken link counts, so that reading it says so. A pipe does not, since it would block.
                if entry.is_file() or (entry.is_symlink() and not os.path.exists(entry.path)):
                    files[entry.name] = DumpFile(os.path.join(directory, entry.name), shown and f"{shown}/{entry.name}")
                elif entry.is_dir() and not entry.name.startswith((".", "__MACOSX")):
                    folders.append(entry.name)
    except OSError as error:
        raise HloscopeError(
            f"{shown or directory}: cannot be listed ({error.strerror}). Check its permissions."
        ) from None
    return files, folders
