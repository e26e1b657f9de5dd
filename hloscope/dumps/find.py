"""Finds the modules under a path."""

from __future__ import annotations

import os
from collections.abc import Iterator

from hloscope.dumps.containers import ARCHIVE_NAME, download, is_archive, is_url, split_printed_dump, unpack_archive
from hloscope.dumps.files import DumpFile, ModuleFiles, could_be_renamed, module_number
from hloscope.dumps.grouping import group_files, recognise
from hloscope.dumps.text import read_text
from hloscope.model.errors import HloscopeError

MAX_ARCHIVE_NESTING = 2
HOW_TO_DUMP = "To make a dump, run the program with XLA_FLAGS=--xla_dump_to=DIR."


def find_modules(path: str, *, problems: list[tuple[str, str]] | None = None) -> list[ModuleFiles]:
    """Every module in a directory tree, archive or URL, or the one that a file belongs to. Never empty.

    With `problems`, a subfolder or inner archive that cannot be read is noted there instead of raising.
    """
    local, shown, wanted = path, None, ""
    if is_url(path):
        local, shown, wanted = download(path)
    elif not os.path.exists(path):
        raise HloscopeError(f"{path}: no such file or directory. Give a dump directory, or one file of a module.")
    elif not os.path.isdir(path):
        local, wanted = os.path.split(path)
    if wanted:
        return _modules_of_file(local, shown, wanted, problems)
    modules = list(_walk(local, shown, problems, 0))
    if not modules and not problems:
        problem = "holds no XLA text dump (module_*.txt files)" if os.listdir(local) else "is empty"
        raise HloscopeError(f"{path}: the directory {problem}. {HOW_TO_DUMP}")
    return modules


def _modules_of_file(
    directory: str, shown: str | None, name: str, problems: list[tuple[str, str]] | None
) -> list[ModuleFiles]:
    file = DumpFile(os.path.join(directory, name), shown and f"{shown}/{name}")
    number = module_number(name)
    if not os.path.isfile(file.path):
        modules = []
    elif number is None and not recognise(file):
        inside = unpack_archive(file) if is_archive(file) else split_printed_dump(file)
        modules = list(_walk(inside, str(file), problems, 1)) if inside else []
    else:
        files = _list(directory, shown)[0]
        own = {n: f for n, f in files.items() if number is None or module_number(n) in (number, None)}
        # A renamed file is looked at whatever its ending.
        own = own if number is not None else {**{n: f for n, f in own.items() if n != name}, "renamed": file}
        modules = group_files(directory, own)
        modules = [m for m in modules if file in m.files.values()] or [m for m in modules if m.number == number]
        modules = [m for m in modules if f".{m.name}." in name] or modules
    if not modules:
        raise HloscopeError(
            f"{file}: not a file of an XLA text dump. For an error log, use `hloscope oom`. {HOW_TO_DUMP}"
        )
    return modules


def _list(directory: str, shown: str | None) -> tuple[dict[str, DumpFile], list[str]]:
    """Files and subfolders. A broken link counts as a file, so that reading it says so. A pipe would block."""
    files, folders = {}, []
    try:
        with os.scandir(directory or ".") as entries:
            for entry in entries:
                if entry.is_file() or (entry.is_symlink() and not os.path.exists(entry.path)):
                    files[entry.name] = DumpFile(os.path.join(directory, entry.name), shown and f"{shown}/{entry.name}")
                elif entry.is_dir() and not entry.name.startswith((".", "__MACOSX")):
                    folders.append(entry.name)
    except OSError as error:
        raise HloscopeError(
            f"{shown or directory}: cannot be listed ({error.strerror}). Check its permissions."
        ) from None
    return files, folders


def _walk(top: str, shown: str | None, problems: list[tuple[str, str]] | None, depth: int) -> Iterator[ModuleFiles]:
    """Follows links, but enters each directory once. Archives are opened only where no module lies unpacked."""
    pending, seen = [(top, shown)], set()
    while pending:
        directory, shown = pending.pop()
        try:
            if (real := os.path.realpath(directory)) in seen:
                continue
            seen.add(real)
            files, folders = _list(directory, shown)
            pending += [(os.path.join(directory, n), shown and f"{shown}/{n}") for n in sorted(folders, reverse=True)]
            modules = group_files(directory, files)
            yield from modules
            for name in sorted(files) if not modules and depth < MAX_ARCHIVE_NESTING else ():
                if inside := _opened(name, files[name], problems):
                    yield from _walk(inside, str(files[name]), problems, depth + 1)
        except HloscopeError as error:
            if problems is None:
                raise
            problems.append((shown or directory, str(error)))


def _opened(name: str, file: DumpFile, problems: list[tuple[str, str]] | None) -> str | None:
    try:
        if ARCHIVE_NAME.search(name) and not name.startswith("."):
            return unpack_archive(file)
        if could_be_renamed(name) and "*** Begin module_" in read_text(file, head_bytes=1 << 16):
            return split_printed_dump(file)
    except HloscopeError as error:
        if ARCHIVE_NAME.search(name):
            if problems is None:
                raise
            problems.append((str(file), str(error)))
    return None
