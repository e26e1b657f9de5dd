"""Reads a dump file as text, however it was compressed, encoded or given other line ends on the way."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import IO

from hloscope.dumps.files import DumpFile
from hloscope.dumps.pasted import unwrapped
from hloscope.dumps.protos import proto_text
from hloscope.dumps.streams import decompressed, encoding_of, stream_errors
from hloscope.model.errors import HloscopeError
from hloscope.model.units import GIB, MIB, format_bytes

MAX_FILE_BYTES = 4 * GIB
"""The limit applies after decompression. HLO files of 1 GB exist."""
MAX_LINE_BYTES = 128 * MIB
_UNCHECKED_BYTES = 128 * MIB
"""At most this much of a file is held before it is known to be within the limits. A larger one is read twice."""
_BLOCK_BYTES = 32 * MIB
"""With blocks of this size most files are one block, which needs no joining."""
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_TRAILING_SPACE = re.compile(r"\n(?<= \n)")  # quicker than `in`, which stops at every space
_LINE_END = re.compile(r"(?<![ \t\r])[ \t\r]+\n")


def read_text(file: DumpFile, *, head_bytes: int | None = None) -> str:
    """Returns the text as XLA wrote it. With `head_bytes`, only its start is read."""
    if file.part:
        return proto_text(file)[:head_bytes]
    try:
        with open(file.path, "rb") if file.data is None else io.BytesIO(file.data) as stream:
            text = _decoded(_read(stream, file, head_bytes))
        return unwrapped(text, str(file))
    except MemoryError:
        raise HloscopeError(f"{file}: does not fit in this process's memory. Give it more.") from None
    except stream_errors() as error:
        reason = getattr(error, "strerror", None) or error
        raise HloscopeError(f"{file}: cannot be read ({reason}). Check its permissions, or copy it again.") from None


def _decoded(data: bytes) -> str:
    # A web page turns runs of spaces into no-break spaces. XLA itself escapes those, and tabs.
    text = data.decode(encoding_of(data), errors="replace")
    for typed, plain in (("\xa0", " "), ("\t", "  ")):
        if typed in text:  # looking is several times as quick as replacing nothing
            text = text.replace(typed, plain)
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\r" in text or _TRAILING_SPACE.search(text):
        text = _LINE_END.sub("\n", text).replace("\r", "\n")
    return text


def _read(stream: IO[bytes], file: DumpFile, head_bytes: int | None) -> bytes:
    if head_bytes is not None:
        with decompressed(stream) as plain:
            return plain.read(head_bytes)
    if stream.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
        raise _too_large(file, "is larger than", MAX_FILE_BYTES)
    kept, size_bytes = [], 0
    for block in _blocks(stream, file):
        size_bytes += len(block)
        if size_bytes > MAX_FILE_BYTES:
            raise _too_large(file, "decompresses to more than", MAX_FILE_BYTES)
        if size_bytes <= _UNCHECKED_BYTES:
            kept.append(block)
    return b"".join(kept if size_bytes <= _UNCHECKED_BYTES else _blocks(stream, file))


def _blocks(stream: IO[bytes], file: DumpFile) -> Iterator[bytes]:
    stream.seek(0)
    line_bytes = 0
    with decompressed(stream) as plain:
        while block := plain.read(_BLOCK_BYTES):
            first_end = block.find(b"\n")
            line_bytes += len(block) if first_end < 0 else first_end
            if line_bytes > MAX_LINE_BYTES:
                raise _too_large(file, "has a line longer than", MAX_LINE_BYTES)
            if first_end >= 0:
                line_bytes = len(block) - block.rfind(b"\n") - 1
            yield block


def _too_large(file: DumpFile, problem: str, limit_bytes: int) -> HloscopeError:
    return HloscopeError(
        f"{file}: {problem} {format_bytes(limit_bytes)}, the limit. If it is a real dump, make it again without "
        "--xla_dump_large_constants."
    )
