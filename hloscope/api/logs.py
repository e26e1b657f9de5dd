"""The public function `read_log`, and its result."""

from __future__ import annotations

import io
import os
import traceback
from typing import IO, Any

from hloscope.analysis.failures.join import join_log
from hloscope.analysis.oom import Failure, LogWarning, explain_hint
from hloscope.api.analysis import Analysis, Path
from hloscope.dumps.find import find_modules
from hloscope.dumps.streams import text_blocks
from hloscope.model.errors import HloscopeError
from hloscope.parse.logs.reading import parse_log
from hloscope.render.json import SCHEMA, plain


class NothingAboutMemoryError(HloscopeError):
    """A log has no memory error or warning."""


class LogDiagnosis:
    """A log's `failures` and `warnings`. With a dump, `analysis` is that of the module that failed last."""

    schema = SCHEMA

    def __init__(self, stream: IO[bytes], origin: str, dump: Path | None) -> None:
        self.notes: list[str] = []
        incidents, hints = parse_log(text_blocks(stream, origin, self.notes))
        if not incidents and not hints:
            raise NothingAboutMemoryError(
                f"{origin}: says nothing about memory running out. "
                "Give the program's whole standard error. If it ends with only 'Killed', host memory ran out."
            )
        modules = find_modules(os.fspath(dump)) if dump is not None else []
        joined = join_log(incidents, modules)
        self.notes += joined.notes
        self.analysis: Analysis | None = Analysis(*joined.last_failed) if joined.last_failed else None
        self.failures: list[Failure] = list(joined.failures)
        self.warnings: list[LogWarning] = [explain_hint(hint, has_failed=bool(incidents)) for hint in hints]

    def to_dict(self) -> dict[str, Any]:
        lists = {"failures": plain(self.failures), "warnings": plain(self.warnings), "notes": plain(self.notes)}
        return {"schema": SCHEMA, **lists, "analysis": self.analysis and self.analysis.to_dict()}

    def _parts(self, otherwise: Analysis | None = None) -> list[Any]:
        """`otherwise` is shown if the log names no module of the dump."""
        from hloscope.render.terminal.explanation import program_parts, with_resident
        from hloscope.render.terminal.log import log_parts

        parts = list(log_parts(self.failures, self.warnings, self.notes, has_dump=self.analysis is not None))
        analysis = self.analysis or otherwise
        if analysis is None:
            return parts
        # An innocent program's findings would only mislead.
        if not self.analysis or self.failures[-1].verdict != "device_already_full":
            parts += ["", *program_parts(analysis._explanation, analysis._source_text)]
        return list(with_resident(parts, analysis._explanation, analysis._source_text))

    def __repr__(self) -> str:
        from hloscope.render.terminal.explanation import as_text

        return as_text(self._parts())


def read_log(text: str | bytes | BaseException | os.PathLike[str], *, dump: Path | None = None) -> LogDiagnosis:
    """Diagnose an out-of-memory error from its text, the exception itself, or a `pathlib.Path` to the log.

    `dump` joins it to the module that failed. Raises `HloscopeError` if the text says nothing about memory.

    >>> read_log("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes.").failures[0].requested_bytes
    1024
    """
    if isinstance(text, os.PathLike):
        try:
            with open(text, "rb") as stream:
                return LogDiagnosis(stream, os.fspath(text), dump)
        except OSError as error:
            hint = "For a dump directory, use `hloscope explain`." if os.path.isdir(text) else "Give a log file."
            raise HloscopeError(f"{os.fspath(text)}: cannot be read ({error.strerror}). {hint}") from None
    if isinstance(text, BaseException):
        text = "".join(traceback.format_exception(text))
    return LogDiagnosis(io.BytesIO(text.encode(errors="replace") if isinstance(text, str) else text), "the text", dump)
