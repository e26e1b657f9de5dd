"""Writes output files whole or not at all, and never over a dump."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from hloscope.dumps.files import module_number
from hloscope.model.errors import HloscopeError


def output_format(path: str | os.PathLike[str], known: Collection[str]) -> str:
    """The format that the file's extension selects."""
    extension = os.path.splitext(path)[1].lower().removeprefix(".")
    if extension not in known:
        choices = ", ".join(f".{name}" for name in known)
        raise HloscopeError(f"{os.fspath(path)}: the extension selects the format. Use one of {choices}.")
    return extension


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> None:
    path = os.path.realpath(path)
    directory, name = os.path.split(path)
    if module_number(name) is not None and name.endswith((".txt", ".pb")) and os.path.exists(path):
        raise HloscopeError(f"{path}: is a file of a dump. Choose another name for the output.")
    staging = os.path.join(directory, f".{name[:100]}.{os.getpid()}.part")
    try:
        with open(staging, "wb") as stream:
            stream.write(content.encode(errors="replace") if isinstance(content, str) else content)
        os.replace(staging, path)
    except OSError as error:
        raise HloscopeError(
            f"{path}: cannot be written ({error.strerror}). Choose another place, or make room."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(staging)
