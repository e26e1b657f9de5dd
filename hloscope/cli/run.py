"""Run a command with XLA's dumping on, and explain what it compiled. The command's exit status passes on.

example: hloscope run --compare-eager -- python train.py
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import shutil

from hloscope.api.runs import Run, run_and_explain
from hloscope.cli import common
from hloscope.model.errors import HloscopeError
from hloscope.model.units import MIB, read_as
from hloscope.runtime.script.command import new_run_folder
from hloscope.runtime.script.environment import dropped_flags_note, dump_environment
from hloscope.runtime.script.job import Job

_MEASURED_STEPS = 5
_FULL_DISK_BYTES = MIB  # a failed write may leave a few blocks free


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", default="hloscope-dump", metavar="DIR", help="default: hloscope-dump")
    parser.add_argument("--module", metavar="RE", help="dump only the modules whose name matches")
    parser.add_argument(
        "--compare-eager", action="store_true", help="run the command again in eager mode, and measure it"
    )
    parser.add_argument(
        "--steps",
        type=common.positive,
        metavar="N",
        help=f"stop after N training steps; with --compare-eager, calls to measure (default: {_MEASURED_STEPS})",
    )
    parser.add_argument(
        "--memory-limit", type=common.size, metavar="SIZE", help="imitate a smaller card, such as 16GiB"
    )
    parser.add_argument(
        "--print-env", action="store_true", help="print the settings for a cluster job, and run nothing"
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON; the command's own output goes to standard error"
    )
    common.add_target_option(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if arguments.memory_limit:
        common.warn(f"--memory-limit is {read_as(arguments.memory_limit)}")
    if arguments.target and (arguments.print_env or arguments.memory_limit):
        raise HloscopeError("--target runs the command here, on the CPU, so it takes no --print-env or --memory-limit.")
    if arguments.print_env:
        _print_environment(arguments)
        return 0
    if not command:
        raise HloscopeError("there is no command to run. Put it after two dashes: hloscope run -- python train.py")
    steps = (arguments.steps or _MEASURED_STEPS) if arguments.compare_eager else 0
    result = run_and_explain(
        Job(
            command,
            arguments.output,
            arguments.module,
            arguments.memory_limit,
            steps,
            arguments.json,
            stop_after_steps=_steps_to_run(arguments),
        ),
        _say,
    )
    _show(result, as_json=arguments.json)
    if os.path.isdir(result.folder) and shutil.disk_usage(result.folder).free < _FULL_DISK_BYTES:
        # XLA only logs a failed write.
        common.warn(f"the disk that holds {result.folder} is full, so modules may be missing. Use -o or --module.")
    return result.outcome.status


def _steps_to_run(arguments: argparse.Namespace) -> int:
    """With --compare-eager and no target, the first run is the user's real one, and --steps is for the others."""
    return 0 if arguments.compare_eager and not arguments.target else arguments.steps or 0


def _show(result: Run, *, as_json: bool) -> None:
    analysis, diagnosis = result.analysis, result.diagnosis
    if analysis:
        common.warn(f"the dump is in {result.folder}")
    if as_json and analysis:
        failures = diagnosis.to_dict()["failures"] if diagnosis else []
        common.print_json(analysis.to_dict() | {"failures": failures})
    elif analysis or diagnosis:
        _show_text(result, stderr=as_json)


def _show_text(result: Run, *, stderr: bool) -> None:
    from hloscope.render.terminal.explanation import explanation_parts, show

    analysis, diagnosis = result.analysis, result.diagnosis
    parts = ["", *diagnosis._parts()] if diagnosis else []
    if analysis and not (diagnosis and diagnosis.analysis):
        parts += ["", *explanation_parts(analysis._explanation, analysis._source_text)]
    show(parts, stderr=stderr)


def _print_environment(arguments: argparse.Namespace) -> None:
    folder = new_run_folder(arguments.output)
    changes = dump_environment(
        os.environ,
        folder,
        module_re=arguments.module,
        limit_bytes=arguments.memory_limit,
        steps=_steps_to_run(arguments),
    )
    if note := dropped_flags_note(os.environ):
        common.warn(note)
    print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in changes.items()))


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # after a hang-up there is no terminal, but the run must still be stored
        common.warn(message)
