"""Copies the dump files at a URL into a temporary folder, through fsspec."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hloscope.dumps.containers import Allowance, copy_into, is_wanted, temporary_folder
from hloscope.dumps.files import ARCHIVE_NAME, read_file_name
from hloscope.model.errors import HloscopeError, MissingDependencyError
from hloscope.model.units import MIB

_URL = re.compile(r"[a-z][a-z0-9+.-]+(?:::.*?)?://", re.I)
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_MAX_FOLDER_DEPTH = 40
"""A server shows a link to a parent folder as folders without end. Linux gives up after as many links."""


class Download(NamedTuple):
    folder: str
    url: str
    """The folder is a copy of what lies at this URL."""
    name: str
    """This names the file in the folder that was asked for, and is empty if the URL is a folder's."""
    left_out: list[str]


def is_url(path: str) -> bool:
    return bool(_URL.match(path)) and not os.path.exists(path)


def download(url: str) -> Download:
    try:
        import fsspec

        system, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise MissingDependencyError(f"Reading {url} ({error})", "'fsspec[http]' (or gcsfs, s3fs)") from None
    except ValueError as error:
        raise HloscopeError(f"{url}: is not a URL that fsspec can read ({error}).") from None
    url, path = url.rstrip("/"), path.rstrip("/")
    with _reading(url):
        is_file = _is_file(system, path)
    top, _, name = path.rpartition("/") if is_file else (path, "", "")
    paths = [path, *_beside(system, path)] if is_file else list(_files_under(system, top, 0))
    allowance, left_out = Allowance(url), []
    with temporary_folder() as folder:
        for found in paths:
            relative = _plain(found, top)
            if found == path or is_wanted(relative):
                with _reading(found):
                    copy_into(folder, relative, _blocks(system, found, allowance))
            else:
                left_out.append(relative)
    return Download(folder, url.rpartition("/")[0] if name else url, _plain(path, top).lstrip("/"), left_out)


def _is_file(system: Any, path: str) -> bool:
    """fsspec's own `isfile` and `find` hide errors, so that a busy server would look like an empty one."""
    try:
        info = system.info(path)
    except FileNotFoundError as error:
        if "://" not in path or _cause(error) is not None:
            raise
        return False  # some servers know a folder only with its last slash; listing it will tell
    # A web server answers for a folder with a page of links.
    name = _plain(path, "").rpartition("/")[2]
    is_page = info["type"] != "file" or info.get("mimetype") == "text/html"
    return not is_page or bool(read_file_name(name) or ARCHIVE_NAME.search(name))


def _beside(system: Any, path: str) -> list[str]:
    """Returns the other files of the same module."""
    top = path.rpartition("/")[0]
    own = read_file_name(_plain(path, top)[1:])
    if own is None:
        return []
    with _reading(top + "/"):
        names = {other: read_file_name(_plain(other, top)[1:]) for other in system.ls(top + "/", detail=False)}
    return [other for other, name in names.items() if other != path and name and name.number == own.number]


def _files_under(system: Any, folder: str, depth: int) -> Iterator[str]:
    if depth > _MAX_FOLDER_DEPTH:
        raise HloscopeError(f"{folder}: is more than {_MAX_FOLDER_DEPTH} folders deep, the limit. Does a link loop?")
    with _reading(folder + "/"):
        entries = system.ls(folder + "/", detail=True)
    for entry in sorted(entries, key=lambda entry: entry["name"]):
        name = _plain(entry["name"], folder).strip("/")
        if not name or name.startswith((".", "#")):
            continue
        if entry["type"] == "directory":
            yield from _files_under(system, entry["name"].rstrip("/"), depth + 1)
        else:
            yield entry["name"]


def _blocks(system: Any, path: str, allowance: Allowance) -> Iterator[bytes]:
    name = _plain(path, "").rpartition("/")[2]
    with system.open(path, "rb", block_size=0 if "://" in path else None) as stream:
        stated_bytes, size_bytes = system.size(path) or 0, 0
        allowance.take(stated_bytes, files=1)
        allowance.check_file(name, stated_bytes)
        while block := stream.read(MIB):
            size_bytes += len(block)
            if size_bytes > stated_bytes:  # a server need not state a size
                allowance.take(len(block), files=0)
                allowance.check_file(name, size_bytes)
            yield block


def _plain(path: str, top: str) -> str:
    """Returns a path below `top`, without a web address's escapes and query."""
    relative = path.removeprefix(top)
    from urllib.parse import unquote

    return unquote(relative.partition("?")[0]) if "://" in path else relative


def _cause(error: BaseException) -> BaseException | None:
    """fsspec reports any failed HTTP request as a missing file, with the real reason as its cause."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    return None if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404 else cause


@contextlib.contextmanager
def _reading(url: str) -> Iterator[None]:
    try:
        yield
    except HloscopeError:
        raise
    except Exception as error:  # each file system has exceptions of its own
        cause = _cause(error)
        if cause is None:
            problem = f"is not found{' (HTTP 404)' if url.startswith('http') else ''}. Check the URL."
        elif status := getattr(cause, "status", None):
            advice = "Try again later." if status in _BUSY_STATUSES else "Check the URL and your access."
            problem = f"the server answered HTTP {status} {getattr(cause, 'message', '')}. {advice}"
        else:
            problem = f"cannot be read ({type(cause).__name__}: {cause}). Check the URL and the connection."
        raise HloscopeError(f"{url}: {problem}") from None
