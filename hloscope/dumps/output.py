"""Writes output files whole or not at all, and never over an input or a capture's record."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping

from hloscope.dumps.files import ARCHIVE_NAME, PRINTED_MARK, RECORD_NAME, DumpFile, module_number, read_file_name
from hloscope.dumps.grouping import head_of, recognise
from hloscope.dumps.streams import is_archive
from hloscope.model.errors import HloscopeError


def output_format(path: str | os.PathLike[str], known: Collection[str]) -> str:
    """Returns the format that the file's extension selects."""
    extension = os.path.splitext(path)[1].lower().removeprefix(".")
    if extension not in known:
        choices = ", ".join(f".{name}" for name in known)
        raise HloscopeError(f"{os.fspath(path)}: the extension selects the format. Use one of {choices}.")
    return extension


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> None:
    write_together({os.fspath(path): content})


def write_together(contents: Mapping[str, bytes | str]) -> None:
    """Writes several files by their paths. None is replaced until all of them are on the disk."""
    from pathlib import Path  # `explain` writes nothing, and is spared the time that this import takes

    staged: dict[str, Path] = {}
    with contextlib.ExitStack() as stack:
        for path, content in contents.items():
            data = content.encode(errors="replace") if isinstance(content, str) else content
            real = os.path.realpath(path)
            with _writing(path):
                if kind := _input_at(real, data):
                    raise HloscopeError(f"{path}: is {kind}. Choose another name for the output.")
                if os.path.isfile(path) or not os.path.exists(path):  # a pipe or a device is written in place
                    staged[path] = Path(os.path.dirname(real), f".{os.urandom(16).hex()}.part")
                    staged[path].touch()
                    stack.callback(staged[path].unlink, missing_ok=True)
                staged.get(path, Path(path)).write_bytes(data)
        for path, staging in staged.items():
            with _writing(path):
                staging.replace(os.path.realpath(path))


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HloscopeError(
            f"{path}: cannot be written ({error.strerror}). Choose another place, or make room."
        ) from None


def _input_at(path: str, data: bytes) -> str | None:
    """Names the input that writing `data` would destroy. It goes by content, so that it holds for renamed files."""
    from pathlib import Path

    (folder, name), file = os.path.split(path), DumpFile(path)
    if name == RECORD_NAME and not _is_record(data):
        is_in_dump = any(other.startswith("run-") or read_file_name(other) for other in os.listdir(folder))
        if is_in_dump or (os.path.isfile(path) and _is_record(Path(path).read_bytes())):
            return "where a capture keeps its record"
    if not os.path.isfile(path):
        return None
    is_dumped = module_number(name) is not None and name.endswith((".txt", ".pb", ".pbtxt"))
    if is_dumped or read_file_name(name) or recognise(file) or PRINTED_MARK in head_of(file):
        return "a file of a dump"
    if name.endswith(".py"):
        return "a source file"
    # A bundle may replace an earlier one. `share` sees to it that this is not the one that it read.
    is_bundle = path.lower().endswith(".zip") and data.startswith(b"PK")
    return "an archive" if not is_bundle and (ARCHIVE_NAME.search(path) or is_archive(path)) else None


def _is_record(data: bytes) -> bool:
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError):
        return False
    return isinstance(stored, dict) and "format" in stored and "runs" in stored
