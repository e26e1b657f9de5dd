"""The diagram that `Analysis.diagram()` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property

from hloscope.dumps.output import output_format, write_atomically
from hloscope.render.layout import NoLayoutError, lay_out

IMAGE_FORMATS = ("svg", "png", "pdf", "dot")


@dataclass(frozen=True, repr=False)
class Diagram:
    """A Graphviz diagram of one step."""

    source: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write SVG, PNG, PDF or DOT, by the extension. If no Graphviz works, the DOT is written beside `path`."""
        image_format = output_format(path, IMAGE_FORMATS)
        try:
            write_atomically(path, self.source if image_format == "dot" else lay_out(self.source, image_format))
        except NoLayoutError as error:
            instead = f"{os.fspath(path)}.dot"
            write_atomically(instead, self.source)
            raise NoLayoutError(f"{error} The DOT source is in {instead}.") from None

    @cached_property
    def _svg(self) -> bytes:
        """The SVG is kept, since Jupyter asks for both the SVG and the HTML form."""
        return lay_out(self.source, "svg")

    def _repr_svg_(self) -> str:
        return self._svg.decode(errors="replace")

    def _repr_html_(self) -> str:
        """Shows the diagram as an image, whose ids and styles cannot meet the notebook's."""
        from hloscope.render.report.pages import svg_image

        return svg_image(self._svg)

    def __repr__(self) -> str:
        return f"<Diagram: {len(self.source.splitlines())} lines of DOT in .source; .save('peak.svg') draws it>"
