"""Numbers the strings, paths and source lines of a report, so that the page stores each once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from hloscope.model.hlo import Source
from hloscope.render.words import printable, short_line

Json = dict[str, Any]
_Key = TypeVar("_Key", bound=Hashable)


class _Table(dict[_Key, int], Generic[_Key]):
    """Numbers each value once, since thousands of buffers share a few shapes and lines."""

    def __missing__(self, key: _Key) -> int:
        self[key] = len(self)
        return self[key]


class Tables:
    def __init__(self) -> None:
        self.strings: _Table[str] = _Table()
        self.paths: _Table[tuple[str, ...]] = _Table()
        self.sources: _Table[Source] = _Table()

    def source(self, source: Source | None) -> int | None:
        return self.sources[source] if source else None

    def data(self) -> Json:
        return {
            "strings": list(map(printable, self.strings)),
            "paths": [list(map(printable, path)) for path in self.paths],
            "sources": [{"short": short_line(source), "full": printable(str(source))} for source in self.sources],
        }
