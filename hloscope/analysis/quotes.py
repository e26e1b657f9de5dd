"""Keeps the text of the source lines that an explanation names, since the files may be edited or left behind."""

from __future__ import annotations

from dataclasses import replace

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.peak import live_at_peak
from hloscope.dumps.source_text import SourceText


def with_quotes(explanation: Explanation, dump_directory: str) -> Explanation:
    """Returns the same explanation, whose record holds those lines as they are now."""
    sources = {source for finding in explanation.findings for source in finding.sources}
    sources.update(buffer.source for buffer in live_at_peak(explanation) if buffer.source)
    if explanation.record.resident:
        sources.update(row.source for row in explanation.record.resident.rows if row.source)
    source_text = SourceText(dump_directory, None, {})
    quotes: dict[str, dict[int, str]] = {}
    for source in sources:
        if text := source_text.quote(source):
            quotes.setdefault(source.file, {})[source.line] = text
    return replace(explanation, record=replace(explanation.record, quotes=quotes))
