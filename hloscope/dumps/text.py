"""Reads a dump file as text, however it was compressed, encoded or given other line ends on the way."""

from __future__ import annotations

import io
import re
from typing import IO

from hloscope.dumps.files import DumpFile
from hloscope.dumps.streams import compression_of, decompressed, encoding_of, is_stream_error
from hloscope.model.errors import HloscopeError
from hloscope.model.units import GIB, MIB, format_bytes

MAX_FILE_BYTES = 4 * GIB
"""After decompression. HLO files of 1 GB exist."""
MAX_LINE_BYTES = 128 * MIB
_BLOCK_BYTES = 32 * MIB
_TRAILING_SPACE = re.compile(r"\n(?<= \n)")  # quicker than `in`, which stops at every space
_LINE_END = re.compile(r"(?<![ \t\r])[ \t\r]+\n")


def read_text(file: DumpFile, *, head_bytes: int | None = None) -> str:
    try:
        with open(file.path, "rb", buffering=0) if file.data is None else io.BytesIO(file.data) as stream:
            data = _read(stream, file, head_bytes)
    except Exception as error:
        if not is_stream_error(error):
            raise
        reason = getattr(error, "strerror", None) or error
        raise HloscopeError(f"{file}: cannot be read ({reason}). Check its permissions, or copy it again.") from None
    text = data.decode(encoding_of(data), errors="replace")
    if "\r" in text or "\t" in text or _TRAILING_SPACE.search(text):
        text = _LINE_END.sub("\n", text).replace("\r", "\n")
    return text


def _read(stream: IO[bytes], file: DumpFile, head_bytes: int | None) -> bytes:
    size_bytes = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    if size_bytes > MAX_FILE_BYTES and head_bytes is None:
        raise _too_large(file, "is larger than", MAX_FILE_BYTES)
    first = stream.read(min(head_bytes or _BLOCK_BYTES, size_bytes))
    if compression_of(first):
        stream.seek(0)
        with decompressed(stream) as plain:
            return _read_on(plain, plain.read(head_bytes or _BLOCK_BYTES), file, head_bytes)
    return _read_on(stream, first, file, head_bytes)


def _read_on(stream: IO[bytes], first: bytes, file: DumpFile, head_bytes: int | None) -> bytes:
    if head_bytes or len(first) < _BLOCK_BYTES:
        return first
    blocks, line_bytes = [first], 0
    while blocks[-1]:
        line_bytes = 0 if b"\n" in blocks[-1] else line_bytes + len(blocks[-1])
        if line_bytes >= MAX_LINE_BYTES:
            raise _too_large(file, "has a line longer than", MAX_LINE_BYTES)
        if (len(blocks) - 1) * _BLOCK_BYTES > MAX_FILE_BYTES:
            raise _too_large(file, "decompresses to more than", MAX_FILE_BYTES)
        blocks.append(stream.read(_BLOCK_BYTES))
    return b"".join(blocks)


def _too_large(file: DumpFile, problem: str, limit_bytes: int) -> HloscopeError:
    return HloscopeError(
        f"{file}: {problem} {format_bytes(limit_bytes)}, the limit. If it is a real dump, make it again without "
        "--xla_dump_large_constants."
    )
