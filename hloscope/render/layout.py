"""Lays DOT out with whichever Graphviz is at hand: a `dot` program, or the library inside the pygraphviz wheel."""

from __future__ import annotations

import subprocess
import warnings

from hloscope.model.errors import HloscopeError


class NoLayoutError(HloscopeError):
    """Neither Graphviz works on this machine."""


def lay_out(source: str, image_format: str) -> bytes:
    import graphviz

    try:
        return bytes(graphviz.pipe("dot", image_format, source.encode(), quiet=True))
    except (graphviz.ExecutableNotFound, subprocess.CalledProcessError, OSError):
        pass
    try:
        import pygraphviz

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # about fonts that it had to substitute
            return bytes(pygraphviz.AGraph(string=source).draw(format=image_format, prog="dot"))
    except (ImportError, OSError, ValueError) as error:
        raise NoLayoutError(
            f"Graphviz cannot lay out the diagram: there is no working `dot` on PATH, and pygraphviz failed ({error}). "
            "Install Graphviz (apt-get install graphviz, or brew install graphviz), or the libraries that pygraphviz "
            "needs (apt-get install libx11-6 libglib2.0-0)."
        ) from None
