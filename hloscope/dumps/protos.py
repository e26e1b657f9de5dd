"""Reads a proto's file, compressed or not, within bounds of time and memory."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import IO

from hloscope.dumps.files import ASSIGNMENT, DumpFile
from hloscope.dumps.streams import decompressed, stream_errors
from hloscope.model.errors import FormatError, HloscopeError
from hloscope.model.units import GIB, MIB, format_bytes
from hloscope.parse.protos.module import Outline, ProtoText, outline_of, proto_as_text

MAX_PROTO_BYTES = 2 * GIB
"""Protobuf can write no larger message."""
_BLOCK_BYTES = MIB
_HEAD_BYTES = 16
# Every proto that is read starts with field 1 and its length. A module's name, or a plane's id or name, follows.
_FIRST_FIELD = re.compile(rb"\n([\x80-\xff]{0,9}[\x01-\x7f])[^\0]")
# A module, bare or in an HloProto: its name, and then its entry computation's.
_MODULE_START = re.compile(rb"(?:\n[\x80-\xff]{0,4}[\x01-\x7f])?\n[\x80-\xff]?[\x01-\x7f][!-~]+\x12")
_NAME_BYTES = 4096


def proto_text(file: DumpFile) -> str:
    """Returns the part of a proto that `file` stands for, as the text that XLA would have dumped."""
    with reading(file):
        text = _printed(*_key(file))
    return text.assignment if file.part == ASSIGNMENT else text.hlo


@lru_cache(maxsize=2)
def _printed(file: DumpFile, _changed: int | None) -> ProtoText:
    """A module's two protos are each asked for several times in a row."""
    return proto_as_text(proto_bytes(file))


def read_outline(file: DumpFile) -> Outline | None:
    """Returns None for a proto that cannot be read. Reading its module says why."""
    try:
        with reading(file):
            return outline_of(proto_bytes(file))
    except HloscopeError:
        return None


def starts_as_module(file: DumpFile) -> bool:
    try:
        with _opened(file) as raw, decompressed(raw) as plain:
            return bool(_MODULE_START.match(plain.read(_NAME_BYTES)))
    except stream_errors(HloscopeError):
        return False


def proto_bytes(file: DumpFile) -> bytes:
    if problem := _size_problem(*_key(file)):
        raise FormatError(problem)
    with _opened(file) as raw, decompressed(raw) as plain:
        return plain.read()


@lru_cache(maxsize=2)
def _size_problem(file: DumpFile, _changed: int | None) -> str | None:
    """Refuses what it can by the first bytes alone, and measures a compressed file without keeping any of it."""
    with _opened(file) as raw:
        size_bytes = raw.seek(0, io.SEEK_END)
        raw.seek(0)
        with decompressed(raw) as plain:
            head = plain.read(_HEAD_BYTES)
            if (first := _FIRST_FIELD.match(head)) is None:
                return "it does not start as XLA's protos do" if head else "it is empty"
            stated_bytes = sum((byte & 0x7F) << (7 * at) for at, byte in enumerate(first[1]))
            if plain is not raw:
                size_bytes = len(head)
                while max(size_bytes, stated_bytes) <= MAX_PROTO_BYTES and (block := plain.read(_BLOCK_BYTES)):
                    size_bytes += len(block)
    if max(size_bytes, stated_bytes) > MAX_PROTO_BYTES:
        return f"it is larger than {format_bytes(MAX_PROTO_BYTES)}, the limit of any proto"
    if stated_bytes > size_bytes:
        return f"it is cut short after {size_bytes:,} of at least {stated_bytes:,} bytes"
    return None


def _key(file: DumpFile) -> tuple[DumpFile, int | None]:
    """What is remembered of a file holds for each of its parts, until the file is changed."""
    return file._replace(part=None), None if file.data is not None else os.stat(file.path).st_mtime_ns


def _opened(file: DumpFile) -> IO[bytes]:
    return open(file.path, "rb") if file.data is None else io.BytesIO(file.data)


@contextlib.contextmanager
def reading(file: DumpFile) -> Iterator[None]:
    """Names the file in whatever goes wrong with a proto."""
    try:
        yield
    except FormatError as error:
        raise HloscopeError(f"{file}: cannot be read as a proto of XLA's: {error}. Copy it again.") from None
    except MemoryError:
        raise HloscopeError(f"{file}: does not fit in this process's memory. Give it more.") from None
    except stream_errors() as error:
        reason = getattr(error, "strerror", None) or error
        raise HloscopeError(f"{file}: cannot be read ({reason}). Check its permissions, or copy it again.") from None
