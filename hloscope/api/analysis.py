"""`Analysis`, and `load`, which makes one from a dump."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.footprint import Footprint
from hloscope.analysis.opening.background import Study
from hloscope.analysis.opening.paths import Choice, choose_module, explain_choice
from hloscope.analysis.sharding import sharding_of
from hloscope.api.finding import Finding, presentable
from hloscope.api.scratch import scratch_directory
from hloscope.api.targets import current_target
from hloscope.dumps.files import ModuleFiles
from hloscope.dumps.output import write_atomically
from hloscope.dumps.record import save_module
from hloscope.dumps.source_text import SourceText
from hloscope.model.eager import Eager
from hloscope.model.findings import LiveBuffer
from hloscope.model.record import Record
from hloscope.model.resident import Resident
from hloscope.model.roles import Layer
from hloscope.model.sharding import Sharding
from hloscope.model.targets import Target
from hloscope.render.json import SCHEMA, explanation_json, other_spaces_json, roles_json

if TYPE_CHECKING:
    import networkx
    import pandas
    from matplotlib.figure import Figure

    from hloscope.api.diagram import Diagram

Path = str | os.PathLike[str]


class Analysis:
    """The diagnosis of one compiled module. Get one from `load`; sizes are bytes on one device.

    It has an attribute for each key of `hloscope explain --json`. A figure that the dump cannot give is None.
    """

    schema = SCHEMA
    target: str | None = None
    """This names the absent device that the module was compiled for, if any. Its figures are then planned."""
    _given_record: Record | None = None
    """This is None if the measurements were read from hloscope.json."""

    def __init__(
        self,
        files: ModuleFiles,
        explanation: Explanation,
        source_dir: str | None = None,
        *,
        record: Record | None = None,
    ) -> None:
        self._given_record = record
        self._files, self._source_dir, self._explanation, dump = files, source_dir, explanation, explanation.dump
        self._source_text = SourceText(files.directory, source_dir, explanation.record.quotes)
        assignment = dump.assignment
        self.module: str = dump.name
        self.path: str = dump.path
        self.backend: str | None = dump.backend
        self.target = explanation.record.target
        self.framework: str | None = explanation.framework.name
        self.allocated_bytes: int | None = explanation.allocated_bytes
        self.allocated_by_kind: dict[str, int] | None = assignment.bytes_by_kind() if assignment else None
        self.other_spaces: list[dict[str, int]] = other_spaces_json(explanation)
        self.peak_bytes: int | None = explanation.peak_bytes
        self.peak_instruction: str | None = explanation.peak_instruction
        self.findings: list[Finding] = [presentable(f, self._source_text) for f in explanation.findings_by_size]
        self.roles: dict[str, int] | None = roles_json(explanation)
        self.eager: Eager | None = explanation.eager.summary if explanation.eager else None
        self.verdict: str | None = explanation.verdict
        self.remainder_bytes: int | None = explanation.remainder_bytes
        self.graph_mode_bytes: int | None = explanation.graph_mode_bytes
        self.footprint: Footprint | None = explanation.footprint
        self.versions: dict[str, str] = dict(explanation.record.versions)
        self.notes: list[str] = list(explanation.notes)

    @property
    def resident(self) -> list[Resident] | None:
        """Returns the arrays on the device by the variable that holds them, largest first, if a capture saw any."""
        residency = self._explanation.record.resident
        return residency.rows if residency else None

    @cached_property
    def live_at_peak(self) -> list[LiveBuffer]:
        """Returns one entry for each buffer, largest first. They add up to `peak_bytes`."""
        return list(peak.live_at_peak(self._explanation))

    @cached_property
    def layers(self) -> Layer | None:
        """Returns the peak as a tree of layers, each with its `name`, `bytes` and `children`.

        The root is `peak_bytes`.
        """
        explanation = self._explanation
        return explanation.layers.tree(explanation.title) if explanation.layers else None

    @cached_property
    def sharding(self) -> Sharding | None:
        """Returns how the arguments are split, and what is replicated, gathered or not yet reduced.

        It is None for one device.
        """
        return sharding_of(self._explanation)

    @cached_property
    def graph(self) -> networkx.DiGraph[str]:
        """Returns the instructions as an acyclic graph, with edges into branches, loop bodies and calls."""
        from hloscope.render.tables import instruction_graph

        return instruction_graph(self._explanation)

    @cached_property
    def timeline(self) -> pandas.DataFrame:
        """Returns one row for each step: `live_bytes`, and its split by cause or kind."""
        from hloscope.render.tables import timeline_frame

        return timeline_frame(self._explanation)

    @cached_property
    def eager_timeline(self) -> pandas.DataFrame:
        """Returns one row for each op of the cheapest and of the most expensive eager run."""
        from hloscope.render.tables import eager_frame

        return eager_frame(self._explanation)

    @cached_property
    def buffers(self) -> pandas.DataFrame:
        """Returns one row for each value, largest first. `at_peak_bytes` adds up to `peak_bytes`."""
        from hloscope.render.tables import buffers_frame

        return buffers_frame(self._explanation)

    def breakdown(self, by: str = "source", *, depth: int | None = None) -> pandas.DataFrame:
        """Returns the peak by "source" line, name "scope", enclosing conditional or loop ("region"), "role" or "layer".

        The rows add up to `peak_bytes`. `depth` limits how many levels of layers are told apart.
        """
        import pandas

        return pandas.DataFrame(peak.breakdown(self._explanation, by, depth), columns=[by, "buffers", "bytes"])

    def diagram(self, *, around: str | None = None) -> Diagram:
        """Returns a diagram of the peak, or of the step at which the instruction `around` runs."""
        from hloscope.analysis.pictures.choosing import draw_step
        from hloscope.api.diagram import Diagram
        from hloscope.render.diagram import build_dot

        return Diagram(build_dot(self._explanation, draw_step(self._explanation, around))[0])

    def plot(self) -> Figure:
        """Returns a matplotlib figure of the compiled and the eager timeline."""
        from hloscope.render.plots.timeline import plot_timeline

        return plot_timeline(self._explanation)

    def report(self, path: Path | None = None, *, source: bool = True) -> str:
        """Returns one offline HTML page, also written to `path` if given.

        `source=False` leaves out the text of your code.
        """
        from hloscope.render.report.pages import report_page

        page = report_page(self._explanation, self._source_text if source else None)
        if path is not None:
            write_atomically(path, page)
        return page

    def _repr_html_(self) -> str:
        from hloscope.render.report.pages import framed

        return framed(self.report(), 760)

    def save(self, directory: Path) -> None:
        """Copy the module's files and measurements into a new or empty directory, for `load` and the commands."""
        save_module(self._files, os.fspath(directory), self._given_record)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `hloscope explain --json` prints."""
        return explanation_json(self._explanation)

    def __repr__(self) -> str:
        from hloscope.render.terminal.explanation import as_text, explanation_parts

        return as_text(explanation_parts(self._explanation, self._source_text))


def load(path: Path, module: str | int | None = None, *, source_dir: Path | None = None) -> Analysis:
    """Analyse a dump: a directory, an archive, a URL, or any one file of a module.

    `module` picks one by id or name; the default is the one that allocates most. `source_dir` says where the source
    files are now, if the dump was made elsewhere. Raises `HloscopeError` for a dump that is missing or damaged.
    Inside `target`, the module is compiled again for that device.

    >>> load("sample_dumps/gpu_fusion_fan_in").findings[0].cause
    'fusion_fan_in'
    """
    return open_choice(choose_module(path, module), source_dir)


def open_choice(
    choice: Choice, source_dir: Path | None, *, record: Record | None = None, elsewhere: Study | None = None
) -> Analysis:
    """Does what `load` does, for a caller that may have read hloscope.json already and started a second process."""
    folder = os.fspath(source_dir) if source_dir else None
    if target := current_target():
        return _planned(choice, target, None, folder)
    return Analysis(choice.files, explain_choice(choice, record=record, elsewhere=elsewhere), folder)


def open_module(files: ModuleFiles) -> Analysis:
    return open_choice(Choice(files), None)


def as_analysis(subject: Path | Analysis, module: str | int | None) -> Analysis:
    """Inside a target, an analysis that was made for another device is planned again."""
    if not isinstance(subject, Analysis):
        return load(subject, module)
    target = current_target()
    if target is None or target.name == subject.target:
        return subject
    return _planned(Choice(subject._files), target, subject._explanation.record, subject._source_dir)


def _planned(choice: Choice, target: Target, record: Record | None, source_dir: str | None) -> Analysis:
    from hloscope.runtime.targets.planning import plan_dump

    result: list[object] = []
    with scratch_directory(result) as directory:
        files, explanation = plan_dump(choice, target, directory, record=record)
        result.append(analysis := Analysis(files, explanation, source_dir))
    return analysis
