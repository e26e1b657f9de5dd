"""Lays DOT out with whichever Graphviz is at hand: the library inside the pygraphviz wheel, or a `dot` program."""

from __future__ import annotations

import contextlib
import os
import subprocess
import warnings
from collections.abc import Iterator

from hloscope.model.errors import HloscopeError


class NoLayoutError(HloscopeError):
    """Neither Graphviz works on this machine."""


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The wheel's own fontconfig complains on standard error about the system's newer settings."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def lay_out(source: str, image_format: str) -> bytes:
    """Renders DOT text as an image.

    The wheel's Graphviz is tried first, since its version is known: Debian's 2.43 stacks the boxes upside down.
    """
    import graphviz

    try:
        import pygraphviz

        with warnings.catch_warnings(), _quiet():
            warnings.simplefilter("ignore", RuntimeWarning)  # about fonts that it had to substitute
            return bytes(pygraphviz.AGraph(string=source).draw(format=image_format, prog="dot"))
    except (ImportError, OSError, ValueError) as error:
        reason = str(error)
    try:
        return bytes(graphviz.pipe("dot", image_format, source.encode(), quiet=True))
    except (graphviz.ExecutableNotFound, subprocess.CalledProcessError, OSError):
        raise NoLayoutError(
            f"Graphviz cannot lay out the diagram: pygraphviz failed ({reason}), and there is no working `dot` on "
            "PATH. Install Graphviz (apt-get install graphviz, or brew install graphviz), or the libraries that "
            "pygraphviz needs (apt-get install libx11-6 libglib2.0-0)."
        ) from None
