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
    from IPython.core import magic_arguments

    @magic_arguments.magic_arguments()
    @magic_arguments.argument("directory", nargs="*", metavar="DIR", help="keep the dump here")
    @magic_arguments.argument("--shrink", action="store_true", help="rewrite each step that would not fit")
    @magic_arguments.argument("--budget", metavar="SIZE", help="for one step; it implies --shrink")
    @magic_arguments.argument("--plan", metavar="FILE", help="make the edits of a saved plan, with no search")
    def hloscope(line: str, cell: str) -> Analysis | None:
        """Run the cell and explain the largest program that it compiled."""
        given, result = magic_arguments.parse_argstring(hloscope, line), list[Any]()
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
