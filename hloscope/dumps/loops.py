"""Finds the Python loop around a line of the user's code.

A dump's stacks cannot tell a function that is called for each layer from one that loops over the layers itself.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Mapping

from hloscope.dumps.source_text import SourceText
from hloscope.model.hlo import Source

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)


class PythonLoops:
    def __init__(self, source_text: SourceText, stored: Mapping[str, Mapping[int, int]]) -> None:
        """`stored` holds the answers from the time of the capture, which win over a file that may have changed."""
        self.answers = {file: dict(lines) for file, lines in stored.items()}
        self._source_text = source_text
        self._by_file: dict[str, dict[int, int]] = {}

    def around(self, source: Source) -> int | None:
        """Returns the line of the outermost loop around `source` in its function, 0 for none, or None with no file."""
        if source.line in self.answers.get(source.file, {}):
            return self.answers[source.file][source.line]
        if source.file not in self._by_file:
            self._by_file[source.file] = _loops_by_line(self._source_text, source.file)
        loop = self._by_file[source.file].get(source.line)
        if loop is not None:
            self.answers.setdefault(source.file, {})[source.line] = loop
        return loop


def _loops_by_line(source_text: SourceText, file: str) -> dict[int, int]:
    """Maps each line to its loop.

    The map is empty if the file is missing, has changed since the capture, or is not Python.
    """
    lines = source_text.lines(file)
    if list(source_text.known_lines(file).values()) != list(lines):
        return {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as for an invalid escape in the user's strings
            tree = ast.parse("\n".join(lines))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    loops = dict.fromkeys(range(1, len(lines) + 1), 0)
    for node in ast.walk(tree):  # it comes to a node before those inside it
        if isinstance(node, ast.FunctionDef):
            loops |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), 0)
        elif isinstance(node, _LOOPS) and not loops.get(node.lineno):
            loops |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), node.lineno)
    return loops
