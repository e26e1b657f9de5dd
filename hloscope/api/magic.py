"""The `%%hloscope` cell magic."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from hloscope.api.analysis import Analysis
from hloscope.api.following import shrinking
from hloscope.api.functions import capture
from hloscope.api.scratch import scratch_directory
from hloscope.model.errors import HloscopeError


def register(shell: Any) -> None:
    from IPython.core.magic_arguments import MagicArgumentParser

    parser = MagicArgumentParser("hloscope")
    parser.add_argument("directory", nargs="*")
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("--budget")
    parser.add_argument("--plan")

    def hloscope(line: str, cell: str) -> Analysis | None:
        """Run the cell and explain the largest program that it compiled.

        `%%hloscope DIR` keeps the dump. `--shrink`, `--budget SIZE` and `--plan FILE` do what `shrinking` does.
        """
        given, result = parser.parse_argstring(line), list[Any]()
        directory, budget, plan = (
            text and text.strip("'\"") for text in (" ".join(given.directory), given.budget, given.plan)
        )
        with scratch_directory(result) as scratch:
            try:
                edits = shrinking(budget, plan) if given.shrink or budget or plan else contextlib.nullcontext()
                # The shell shows the cell's own error, so an out-of-memory one is followed by its explanation.
                with capture(directory or scratch) as captured, edits:
                    captured._has_failed = not shell.run_cell(cell).success
                result.append(captured.analysis)
            except HloscopeError as error:
                print(f"hloscope: {error}", file=sys.stderr)
        return result[0] if result else None

    shell.register_magic_function(hloscope, "cell")
