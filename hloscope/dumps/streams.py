"""Opens bytes as people pass them on: compressed, and in whichever encoding their shell chose."""

from __future__ import annotations

import codecs
import contextlib
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from importlib import import_module
from typing import IO

from hloscope.model.errors import HloscopeError, MissingDependencyError

_BLOCK_BYTES = 1 << 20
_COMPRESSED_BLOCK_BYTES = 1 << 13
"""A decompressor that fails loses the whole read, so it is asked for little at a time."""
_SAMPLE_BYTES = 256
_UTF16_ZERO_SHARE = 0.4
"""Every second byte of ASCII text in UTF-16 is zero, which is half of them. This leaves room for other letters."""
_OTHER_ZERO_SHARE = 0.1
"""Binary data has zeros in the bytes between as well."""
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma", b"\x28\xb5\x2f\xfd": "zstandard"}


@contextlib.contextmanager
def decompressed(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Decompresses a stream if its first bytes call for that. The stream itself stays open."""
    if isinstance(stream, io.BufferedReader):  # a pipe cannot seek
        head = stream.peek(8)
    else:
        head = stream.read(8)
        stream.seek(0)
    module = next((module for magic, module in _COMPRESSIONS.items() if head.startswith(magic)), None)
    try:
        opened = import_module(module).open(stream, "rb") if module else contextlib.nullcontext(stream)
    except ImportError:
        raise MissingDependencyError("Reading a .zst file", "zstandard") from None
    with opened as plain:
        yield plain


def stream_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Returns what reading damaged data raises. zstandard is optional, and imported when a file needs it."""
    zstandard = sys.modules.get("zstandard")
    return (OSError, EOFError, zlib.error, lzma.LZMAError, *others, *([zstandard.ZstdError] if zstandard else []))


def is_archive(path: str) -> bool:
    """Tells a zip or tar file by its content, whatever its name."""
    try:
        with open(path, "rb") as raw, decompressed(raw) as plain:
            head = plain.read(512)
    except stream_errors(MissingDependencyError):
        return False
    return head.startswith(b"PK\3\4") or head.startswith(b"ustar", 257)


def encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    sample = head[:_SAMPLE_BYTES]
    for name, start in (("utf-16-le", 1), ("utf-16-be", 0)):
        zeros, other_zeros = sample[start::2].count(0), sample[1 - start :: 2].count(0)
        if zeros > _UTF16_ZERO_SHARE * len(sample) and other_zeros < _OTHER_ZERO_SHARE * len(sample):
            return name
    return "utf-8-sig"


def text_blocks(stream: IO[bytes], origin: str, problems: list[str]) -> Iterator[str]:
    """Yields a log in blocks that end with a line where they can. If it breaks off, what came before still counts."""
    with decompressed(stream) as source:
        read_bytes = _BLOCK_BYTES if source is stream else _COMPRESSED_BLOCK_BYTES
        decoder, rest, is_done = None, "", False
        while not is_done:
            data = bytearray()
            try:
                while len(data) < _BLOCK_BYTES and (part := source.read(read_bytes)):
                    data += part
                is_done = len(data) < _BLOCK_BYTES
            except stream_errors() as error:
                if decoder is None and not data:
                    raise HloscopeError(f"{origin}: cannot be read ({error}). Copy the log again.") from None
                problems.append(f"{origin} breaks off ({error}), so only its start was read.")
                is_done = True
            decoder = decoder or codecs.getincrementaldecoder(encoding_of(bytes(data[:_SAMPLE_BYTES])))("replace")
            text = rest + decoder.decode(bytes(data), is_done)
            cut = len(text) if is_done else text.rfind("\n") + 1 or len(text)
            yield text[:cut]
            rest = text[cut:]
