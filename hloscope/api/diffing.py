"""The public function `diff`, and its result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hloscope.analysis.diff import Change, ModulePair, difference
from hloscope.analysis.pairing import pair_modules
from hloscope.api.analysis import Analysis, Path, as_analysis, open_module
from hloscope.dumps.output import write_atomically
from hloscope.frameworks.names import function_name
from hloscope.model.findings import LiveBuffer
from hloscope.render.json import SCHEMA, diff_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Diff:
    """What changed from `before` to `after`. It has an attribute for each key of `diff --json`; sizes are B less A."""

    schema = SCHEMA

    def __init__(self, before: Analysis, after: Analysis, modules: list[ModulePair]) -> None:
        self.before, self.after = before, after
        self._difference = found = difference(before._explanation, after._explanation)
        self.allocated_delta_bytes: int = found.allocated_delta_bytes
        self.changes: list[Change] = list(found.changes)
        self.buffers_came: list[LiveBuffer] = list(found.came)
        self.buffers_went: list[LiveBuffer] = list(found.went)
        self.modules = modules or [
            ModulePair(function_name(after.module), before.allocated_bytes, after.allocated_bytes)
        ]

    def plot(self) -> Figure:
        """Returns both timelines in one matplotlib figure."""
        from hloscope.render.plots.diff import plot_difference

        return plot_difference(self._difference)

    def report(self, path: Path | None = None, *, source: bool = True) -> str:
        """Returns the two-sided HTML page, also written to `path` if given."""
        from hloscope.render.report.pages import diff_page

        page = diff_page(
            self._difference, (self.before._source_text, self.after._source_text) if source else (None, None)
        )
        if path is not None:
            write_atomically(path, page)
        return page

    def _repr_html_(self) -> str:
        from hloscope.render.report.pages import framed

        return framed(self.report(), 760)

    def to_dict(self) -> dict[str, Any]:
        return diff_json(self._difference, self.modules)

    def __repr__(self) -> str:
        from hloscope.render.terminal.diff import diff_parts
        from hloscope.render.terminal.explanation import as_text

        return as_text(diff_parts(self._difference, self.modules))


def diff(a: Path | Analysis, b: Path | Analysis, *, module: str | int | None = None) -> Diff:
    """Compare two dumps or analyses: before and after a change, or two versions of a framework.

    The modules of two directories are paired by function name, and the largest pair is explained.

    >>> diff("sample_dumps/gpu_fusion_fan_in", "sample_dumps/gpu_fusion_fan_in_fixed").changes[0].status
    'went'
    """
    if isinstance(a, Analysis) or isinstance(b, Analysis):
        return Diff(as_analysis(a, module), as_analysis(b, module), [])
    pairing = pair_modules(a, b, module)
    modules = list(pairing.modules) if len(pairing.modules) > 1 else []
    return Diff(open_module(pairing.before), open_module(pairing.after), modules)
