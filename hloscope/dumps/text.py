"""Reads a dump file as text."""

from __future__ import annotations

from hloscope.dumps.files import DumpFile
from hloscope.model.errors import HloscopeError


def read_text(file: DumpFile, *, head_bytes: int = -1) -> str:
    try:
        with open(file.path, "rb") as stream:
            return stream.read(head_bytes).decode(errors="replace")
    except OSError as error:
        raise HloscopeError(f"{file}: cannot be read ({error.strerror}). Check the file and its permissions.") from None
