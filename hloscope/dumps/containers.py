"""Unpacks archives, profiles, and dumps that were printed to standard output, into a private temporary folder.

Only regular files are written, under cleaned names, so nothing lands outside that folder. It goes when Python exits.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, NamedTuple

from hloscope.dumps.files import (
    ARCHIVE_NAME,
    RECORD_NAME,
    DumpFile,
    could_be_renamed,
    is_profile,
    is_renamed_proto,
    read_file_name,
)
from hloscope.dumps.protos import proto_bytes, reading
from hloscope.dumps.streams import decompressed, stream_errors
from hloscope.dumps.text import MAX_FILE_BYTES, read_text
from hloscope.model.errors import HloscopeError
from hloscope.model.units import GIB, KIB, format_bytes
from hloscope.parse.protos.module import outline_of
from hloscope.parse.protos.profile import protos_in_profile

MAX_UNPACKED_BYTES = 64 * GIB
MAX_MEMBERS = 2_000_000
_PIECE_BYTES = 4 * KIB
"""Little is read at a time, since zipfile inflates every read of a bzip2 or LZMA member in full."""
# *** Begin module_0000.jit_f.before_optimizations.txt ***
_BEGIN = re.compile(r"\*\*\* Begin (\S{1,400}) \*\*\*\n")
_LONGEST_NAME = 150  # leaves room for the id and the stage in a file name of 255 bytes
_NO_ROOM = "a temporary copy cannot be written ({}). Make room, or set TMPDIR to another place."


class Allowance:
    """What one archive or URL may unpack to, together with the archives inside it."""

    def __init__(self, origin: str) -> None:
        self._origin, self._total_bytes, self._count = origin, 0, 0

    def take(self, size_bytes: int, *, files: int) -> None:
        self._total_bytes += size_bytes
        self._count += files
        if self._count > MAX_MEMBERS:
            raise self.exceeded(f"has more than {MAX_MEMBERS:,} files")
        if self._total_bytes > MAX_UNPACKED_BYTES:
            raise self.exceeded(f"unpacks to more than {format_bytes(MAX_UNPACKED_BYTES)}")

    def check_file(self, name: str, size_bytes: int) -> None:
        if size_bytes > MAX_FILE_BYTES and not ARCHIVE_NAME.search(name):
            raise self.exceeded(f"holds {name}, which is larger than {format_bytes(MAX_FILE_BYTES)}")

    def exceeded(self, problem: str) -> HloscopeError:
        return HloscopeError(f"{self._origin}: {problem}, the limit. Give only the modules that you need.")


class _Member(NamedTuple):
    name: str
    size_bytes: int
    open: Callable[[], IO[bytes] | None] | None
    """This is None for a folder or a symbolic link."""


def measure_archive(archive: DumpFile, allowance: Allowance) -> dict[str, int]:
    """Holds the stated sizes against the limits, before anything is written. Gives the sizes of what is left out."""
    left_out = {}
    with _unpacking(archive):
        for member in _members(archive):
            if is_copied := _is_copied(member):
                allowance.check_file(member.name, member.size_bytes)
            else:
                left_out[member.name] = member.size_bytes
            allowance.take(member.size_bytes if is_copied else 0, files=1)
    return left_out


def unpack_archive(archive: DumpFile) -> str:
    """Unpacks an archive that has been measured. Neither format gives more of a member than its stated size."""
    with temporary_folder() as folder, _unpacking(archive):
        for member in filter(_is_copied, _members(archive)):
            if member.open and (stream := member.open()):
                with stream:
                    copy_into(folder, member.name, iter(partial(stream.read, _PIECE_BYTES), b""))
    return folder


def split_printed_dump(file: DumpFile) -> str | None:
    """Splits what --xla_dump_to=- printed into a folder of files.

    A part without its end line is kept, so that reading it says it is cut.
    """
    _, *pieces = _BEGIN.split(read_text(file))
    if not pieces:
        return None
    seen: Counter[str] = Counter()
    with temporary_folder() as folder:
        for name, text in zip(pieces[::2], pieces[1::2], strict=True):
            seen[name] += 1  # a second process repeats the names
            if is_wanted(name):
                part = text.partition(f"*** End {name} ***")[0].encode()
                copy_into(folder, f"run-{seen[name]}/{name}" if seen[name] > 1 else name, [part])
    return folder


def split_profile(file: DumpFile) -> str:
    """Writes the modules of an *.xplane.pb into a folder, under the names that XLA gives to a dump's protos."""
    seen: Counter[str] = Counter()
    with temporary_folder() as folder, reading(file):
        for proto in dict.fromkeys(protos_in_profile(proto_bytes(file))):
            outline = outline_of(proto)
            module = re.sub(r"[^\w.-]", "_", outline.name, flags=re.ASCII)[:_LONGEST_NAME]
            stage = "after" if outline.is_scheduled or outline.has_assignment else "before"
            name = f"module_{max(outline.number, 0):04}.{module}.{stage}_optimizations.hlo.pb"
            seen[name] += 1  # a module from the compilation cache keeps the id that another process gave it
            copy_into(folder, f"run-{seen[name]}/{name}" if seen[name] > 1 else name, [proto])
    return folder


def is_wanted(path: str) -> bool:
    *folders, name = _parts(path) or [""]
    if not name or "__MACOSX" in folders or path.endswith(("/", "\\")):
        return False
    tests = (read_file_name, could_be_renamed, is_renamed_proto, is_profile)
    return name == RECORD_NAME or any(test(name) for test in tests)


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """Yields a folder that lasts until Python exits, unless the block fails."""
    try:
        folder = tempfile.mkdtemp(prefix="hloscope-")
    except OSError as error:
        raise HloscopeError(_NO_ROOM.format(error)) from None
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def copy_into(folder: str, name: str, blocks: Iterable[bytes]) -> None:
    """Writes one file. An error that comes from reading the blocks passes on, for the caller to word."""
    target = os.path.join(folder, *_parts(name))
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(target, "wb") as copy:
            copy.writelines(blocks)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or str(error.filename).startswith(folder):
            raise HloscopeError(_NO_ROOM.format(error)) from None
        raise


def _parts(name: str) -> list[str]:
    """Splits a member's name into parts that stay inside a folder. PowerShell writes zip files with backslashes."""
    parts = re.split(r"[/\\]", name)
    return [part.replace(":", "_") for part in parts if part not in ("", ".", "..") and "\0" not in part]


def _is_copied(member: _Member) -> bool:
    if member.open is None or not is_wanted(member.name):
        return False
    # Anything else of that size is a checkpoint or a data set.
    name = _parts(member.name)[-1]
    return member.size_bytes <= MAX_FILE_BYTES or bool(read_file_name(name) or ARCHIVE_NAME.search(name))


def _members(archive: DumpFile) -> Iterator[_Member]:
    """Yields the members of a zip or tar file. Each can be opened until the next is asked for."""
    import tarfile
    import zipfile

    with open(archive.path, "rb") as raw:
        # zipfile.is_zipfile looks at the end, and so takes a tar file that holds a zip file for one.
        if raw.peek(4).startswith((b"PK\3\4", b"PK\5\6")):
            with zipfile.ZipFile(raw) as zipped:
                for entry in zipped.infolist():
                    is_link = stat.S_ISLNK(entry.external_attr >> 16)
                    yield _Member(entry.filename, entry.file_size, None if is_link else partial(zipped.open, entry))
            return
        sizes: dict[str, int] = {}
        with decompressed(raw) as plain, tarfile.open(fileobj=plain, mode="r:") as tarred:
            for member in tarred:
                # A hard link is read from within the archive: tools that remove duplicates make them.
                size_bytes = sizes.get(os.path.normpath(member.linkname), 0) if member.islnk() else member.size
                sizes[os.path.normpath(member.name)] = size_bytes
                has_content = member.isfile() or member.islnk()
                yield _Member(member.name, size_bytes, partial(tarred.extractfile, member) if has_content else None)


@contextlib.contextmanager
def _unpacking(archive: DumpFile) -> Iterator[None]:
    import tarfile
    import zipfile

    try:
        yield
    # zipfile raises RuntimeError for encrypted members and unknown methods, and tarfile KeyError for broken links.
    except stream_errors(tarfile.TarError, zipfile.BadZipFile, RuntimeError, KeyError, UnicodeError) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise HloscopeError(
            f"{archive}: cannot be unpacked ({reason}). Copy the archive again, or unpack it yourself."
        ) from None
