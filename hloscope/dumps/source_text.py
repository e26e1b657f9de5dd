"""Finds the user's source files, to quote them."""

from __future__ import annotations

import contextlib
import linecache
import os
from collections.abc import Mapping, Sequence

from hloscope.model.hlo import Source

_MAX_SOURCE_BYTES = 8 << 20


class SourceText:
    """A file is looked for in `source_dir`, at its recorded path, and then by name in or beside the dump."""

    def __init__(self, dump_directory: str, source_dir: str | None, stored: Mapping[str, Mapping[int, str]]) -> None:
        """`stored` holds lines as they were at capture, which win over a file that may have been edited since."""
        self.stored = stored
        here = os.path.abspath(dump_directory)
        self._source_dir, self._beside = source_dir, [here, os.path.dirname(here)]
        self._lines: dict[str, Sequence[str]] = {}

    def lines(self, file: str) -> Sequence[str]:
        if file not in self._lines:
            self._lines[file] = self._read(file)
        return self._lines[file]

    def known_lines(self, file: str) -> dict[int, str]:
        """Returns a file's lines by number.

        If it has changed since the capture, only the lines that were stored then are known.
        """
        stored, current = self.stored.get(file, {}), dict(enumerate(self.lines(file), 1))
        is_unchanged = all(current.get(number, "").strip() == text for number, text in stored.items())
        return current if is_unchanged else dict(stored)

    def quote(self, source: Source) -> str | None:
        if stored := self.stored.get(source.file, {}).get(source.line):
            return stored
        lines = self.lines(source.file)
        return lines[source.line - 1].strip() if 0 < source.line <= len(lines) else None

    def _read(self, file: str) -> Sequence[str]:
        # A dump can come from anyone and a report goes to others, so nothing but Python source is ever quoted.
        if file in linecache.cache and not os.path.exists(file):  # a notebook's cell
            return [line.rstrip("\n") for line in linecache.getlines(file)]
        if not file.endswith(".py") or "\0" in file:
            return []
        parts = file.replace("\\", "/").split("/")
        given = [os.path.join(self._source_dir, *parts[at:]) for at in range(len(parts))] if self._source_dir else []
        for path in [*given, file, *(os.path.join(folder, parts[-1]) for folder in self._beside)]:
            with contextlib.suppress(OSError):
                if os.path.isfile(path) and os.path.getsize(path) <= _MAX_SOURCE_BYTES:
                    with open(path, encoding="utf-8", errors="replace") as stream:
                        return stream.read().split("\n")
        return []
