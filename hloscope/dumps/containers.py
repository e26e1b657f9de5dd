"""Unpacks archives, URLs and dumps that were printed to standard output into a private temporary folder.

Only regular files are written, under cleaned names, so nothing lands outside that folder. It goes when Python exits.
"""

from __future__ import annotations

import atexit
import os
import re
import shutil
from collections.abc import Iterator
from typing import IO

from hloscope.dumps.files import DumpFile, could_be_renamed, read_file_name
from hloscope.dumps.record import FILE_NAME
from hloscope.dumps.streams import decompressed, is_stream_error
from hloscope.dumps.text import MAX_FILE_BYTES, read_text
from hloscope.model.errors import HloscopeError, MissingDependencyError
from hloscope.model.units import GIB, format_bytes

MAX_UNPACKED_BYTES = 64 * GIB
MAX_MEMBERS = 2_000_000
ARCHIVE_NAME = re.compile(r"\.(?:zip|tar|tgz|tbz2?|txz|tar\.\w{2,4})$", re.I)
_URL = re.compile(r"[a-z][a-z0-9+.-]+(?:::.*?)?://", re.I)
# *** Begin module_0000.jit_f.before_optimizations.txt ***
_BEGIN = re.compile(r"\*\*\* Begin (\S{1,400}) \*\*\*\n")


def is_url(path: str) -> bool:
    return bool(_URL.match(path)) and not os.path.exists(path)


def is_archive(file: DumpFile) -> bool:
    import zipfile

    try:
        return (
            bool(ARCHIVE_NAME.search(file.path))
            or zipfile.is_zipfile(file.path)
            or "ustar" in read_text(file, head_bytes=512)[200:]
        )
    except HloscopeError:
        return False


def unpack_archive(archive: DumpFile) -> str:
    import tarfile
    import zipfile

    folder = _Folder(str(archive))
    try:
        for name, size_bytes, stream in (_zip_members if zipfile.is_zipfile(archive.path) else _tar_members)(
            archive.path
        ):
            folder.add(name, size_bytes, stream)
    except Exception as error:
        # zipfile raises the last two for encrypted members and unknown methods.
        if not is_stream_error(error) and not isinstance(
            error, (tarfile.TarError, zipfile.BadZipFile, RuntimeError, NotImplementedError)
        ):
            raise
        reason = str(error).partition("\n")[0].rstrip(":")
        raise HloscopeError(
            f"{archive}: cannot be unpacked ({reason}). Copy the archive again, or unpack it yourself."
        ) from None
    return folder.path


def split_printed_dump(file: DumpFile) -> str | None:
    """For what --xla_dump_to=- printed. A part without its end line is kept, so that reading it says it is cut."""
    import io

    text = read_text(file)
    begins = list(_BEGIN.finditer(text))
    if not begins:
        return None
    folder = _Folder(str(file))
    seen: dict[str, int] = {}
    for begin, following in zip(begins, [*begins[1:], None], strict=True):
        part = (
            text[begin.end() : following.start() if following else None]
            .partition(f"*** End {begin[1]} ***")[0]
            .encode()
        )
        seen[begin[1]] = run = seen.get(begin[1], 0) + 1  # a second process repeats the names
        folder.add(f"run-{run}/" * (run > 1) + begin[1], len(part), io.BytesIO(part))
    return folder.path


def download(url: str) -> tuple[str, str, str]:
    """The local folder, the URL that it stands for, and the file in it that was asked for, if any."""
    try:
        import fsspec

        system, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise MissingDependencyError(f"Reading {url} ({error})", "'fsspec[http]' (or gcsfs, s3fs)") from None
    except ValueError as error:
        raise HloscopeError(f"{url}: is not a URL that fsspec can read ({error}).") from None
    folder, path, name = _Folder(url), path.rstrip("/"), ""
    try:
        # A web server answers for a directory with a page of links.
        if system.isfile(path) and not _is_page(system, path):
            top, _, name = path.rpartition("/")
            paths = (
                [path, *(p for p in system.ls(top + "/", detail=False) if p != path)]
                if read_file_name(_unquoted(name))
                else [path]
            )
        else:
            top, paths = path, system.find(path + "/")
        if not paths:
            raise FileNotFoundError("nothing is there")
        for found in paths:
            relative = _unquoted(found.removeprefix(top)) if "://" in found else found.removeprefix(top)
            if found == path or (
                _is_wanted(relative.rpartition("/")[2]) and (not name or read_file_name(relative[1:]))
            ):
                with system.open(found, "rb", block_size=0 if "://" in found else None) as stream:
                    folder.add(relative, 0, stream, is_asked_for=found == path)
    except HloscopeError:
        raise
    except Exception as error:  # each file system has exceptions of its own
        raise HloscopeError(
            f"{url}: cannot be read ({type(error).__name__}: {error}). Check the URL and your access."
        ) from None
    return folder.path, url.rstrip("/").rpartition("/")[0] if name else url.rstrip("/"), _unquoted(name)


def _is_page(system: object, path: str) -> bool:
    with system.open(path, "rb", block_size=0 if "://" in path else None) as stream:  # type: ignore[attr-defined]
        return bool(stream.read(64).lstrip().lower().startswith((b"<!doctype", b"<html")))


def _unquoted(text: str) -> str:
    from urllib.parse import unquote

    return unquote(text.partition("?")[0])


def _is_wanted(name: str) -> bool:
    return bool(name) and (bool(read_file_name(name)) or could_be_renamed(name) or name == FILE_NAME)


class _Folder:
    def __init__(self, origin: str) -> None:
        import tempfile

        self.path, self._origin = tempfile.mkdtemp(prefix="hloscope-"), origin
        self._total_bytes = self._count = 0
        atexit.register(shutil.rmtree, self.path, ignore_errors=True)

    def add(self, name: str, declared_bytes: int, stream: IO[bytes] | None, *, is_asked_for: bool = False) -> None:
        parts = [
            part.replace(":", "_")
            for part in re.split(r"[/\\]", name)
            if part not in ("", ".", "..") and "\0" not in part
        ]
        self._count += 1
        self._check(self._count > MAX_MEMBERS, f"has more than {MAX_MEMBERS:,} files")
        if stream is None or not parts or "__MACOSX" in parts or not (is_asked_for or _is_wanted(parts[-1])):
            return
        limit_bytes = MAX_UNPACKED_BYTES if is_asked_for or ARCHIVE_NAME.search(name) else MAX_FILE_BYTES
        if declared_bytes > limit_bytes and not read_file_name(parts[-1]):
            return  # a checkpoint or a data set
        too_large = f"holds {name}, which is larger than {format_bytes(limit_bytes)}"
        self._check(declared_bytes > limit_bytes, too_large)
        target = os.path.join(self.path, *parts)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(target, "wb") as copy:
            while block := stream.read(1 << 20):
                self._total_bytes += copy.write(block)
                self._check(copy.tell() > limit_bytes, too_large)
                self._check(
                    self._total_bytes > MAX_UNPACKED_BYTES, f"unpacks to more than {format_bytes(MAX_UNPACKED_BYTES)}"
                )

    def _check(self, is_exceeded: bool, problem: str) -> None:
        if is_exceeded:
            shutil.rmtree(self.path, ignore_errors=True)
            raise HloscopeError(f"{self._origin}: {problem}, the limit. Give only the modules that you need.")


def _zip_members(path: str) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    import stat
    import zipfile

    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir() and not stat.S_ISLNK(member.external_attr >> 16):
                with archive.open(member) as stream:
                    yield member.filename, member.file_size, stream


def _tar_members(path: str) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    import tarfile

    with open(path, "rb") as raw, decompressed(raw) as plain, tarfile.open(fileobj=plain, mode="r:") as archive:
        for member in archive:
            # A hard link is read from within the archive: tools that remove duplicates make them.
            yield member.name, member.size, archive.extractfile(member) if member.isfile() or member.islnk() else None
