"""The `hloscope` command. Only the chosen command's module is imported."""

from __future__ import annotations

import argparse
import atexit
import gc
import os
import sys
import traceback
from importlib import import_module

from hloscope import __version__
from hloscope.cli.streams import guard_streams
from hloscope.model.errors import HloscopeError

COMMANDS = {
    "explain": "say why a dumped program needs its memory, and what to change",
    "graph": "draw the peak as a Graphviz diagram",
    "timeline": "plot or export live bytes step by step",
    "report": "write one interactive offline HTML page",
    "run": "run a command with dumping on, and explain what it compiled",
    "diff": "show what changed between two dumps",
    "fit": "say what would make a program fit a budget",
    "oom": "diagnose an out-of-memory error from its log",
    "scan": "find the modules that matter in many dump directories",
    "share": "write an anonymised dump, or a small reproducer, for a bug report",
    "help": "explain a cause, with a program that shows it and the fix",
}
BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141
_GC_THRESHOLDS = (2_000_000, 10, 10)
"""An analysis makes a million small objects and frees none, so frequent collections only cost time."""


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="hloscope",
        description="Why does this XLA program need so much memory, and what should I change?",
        epilog="example: hloscope explain /tmp/xla_dump",
    )
    parser.add_argument("--version", action="version", version=f"hloscope {__version__}")
    commands = parser.add_subparsers(dest="verb", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )
        if argv[:1] == [name]:
            module = import_module(f"hloscope.cli.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    try:
        arguments = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        if getattr(arguments, "target", None) is None:
            return int(arguments.run(arguments))
        from hloscope.api.targets import target

        with target(arguments.target):
            return int(arguments.run(arguments))
    except HloscopeError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"the system refused a file or a process ({error}). Check the disk's room and permissions.")
    except MemoryError:
        return _fail("hloscope itself ran out of memory. Give it more, or pick a smaller module with --module.")
    except KeyboardInterrupt:
        return INTERRUPTED


def _fail(message: str) -> int:
    from hloscope.cli.common import warn

    warn(message)
    return BAD_INPUT


def entry() -> None:
    gc.set_threshold(*_GC_THRESHOLDS)
    outlet = guard_streams()
    try:
        status = main()
    except Exception:  # Python would exit with 1, which means "over budget"
        traceback.print_exc()
        status = BAD_INPUT
    sys.stdout.flush()
    if isinstance(outlet.error, BrokenPipeError):
        status = BROKEN_PIPE
    elif outlet.error:
        status = _fail(f"standard output cannot be written ({outlet.error.strerror}). Send it elsewhere, or make room.")
    # Freeing those objects one by one would take a tenth of the run.
    atexit._run_exitfuncs()
    sys.stderr.flush()
    os._exit(status)
