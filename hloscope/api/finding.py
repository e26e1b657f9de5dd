"""The public `Finding`, which can show itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from hloscope.dumps.source_text import SourceText
from hloscope.model import findings


@dataclass(frozen=True, repr=False)
class Finding(findings.Finding):
    """One cause of the peak: `cause`, `bytes`, `excess_bytes`, `saving_bytes`, `sources`, `summary` and `remedy`."""

    _source_text: ClassVar[SourceText | None] = None

    def __repr__(self) -> str:
        from hloscope.render.terminal.explanation import as_text, finding_parts

        return as_text(finding_parts(self, self._source_text))

    def _repr_html_(self) -> str:
        from hloscope.render.report.pages import finding_page, framed

        return framed(finding_page(self, self._source_text), 320)


def presentable(finding: findings.Finding, source_text: SourceText | None) -> Finding:
    result = Finding(**vars(finding))
    object.__setattr__(result, "_source_text", source_text)
    return result
