"""Run a command with XLA's dumping on, and explain what it compiled. The command's exit status passes on.

examples:
  hloscope run --shrink -- python train.py                    rewrite each step that would not fit, and train
  hloscope run --dry-run --target h100x8 -- python train.py   plan at full size on any machine; status 1 if too large
  hloscope run --plan out/run-001/plan.json -- python train.py
  hloscope run --compare-eager -- python train.py
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import shlex
import shutil

from hloscope.analysis.resident.problems import leading_problems
from hloscope.api.runs import Run, run_and_explain
from hloscope.cli import common
from hloscope.model.errors import HloscopeError
from hloscope.model.script import ScriptOptions
from hloscope.model.units import MIB, read_as
from hloscope.runtime.script.command import new_run_folder
from hloscope.runtime.script.environment import dropped_flags_note, dump_environment, script_settings
from hloscope.runtime.script.job import Job

_USUAL_STEPS = 5
_FULL_DISK_BYTES = MIB  # a failed write may leave a few blocks free


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", default="hloscope-dump", metavar="DIR", help="default: hloscope-dump")
    edits = parser.add_mutually_exclusive_group()
    edits.add_argument("--shrink", action="store_true", help="rewrite each step that would not fit, before it runs")
    edits.add_argument("--plan", metavar="FILE", help="make the edits of a plan that --shrink wrote, with no search")
    parser.add_argument("--dry-run", action="store_true", help="plan the large programs, and compute nothing large")
    parser.add_argument(
        "--budget", type=common.size, metavar="SIZE", help="for one step (default: what the pool has left)"
    )
    parser.add_argument("--module", metavar="RE", help="dump only the modules whose name matches")
    parser.add_argument(
        "--compare-eager", action="store_true", help="run the command again in eager mode, and measure it"
    )
    parser.add_argument(
        "--steps",
        type=common.positive,
        metavar="N",
        help=f"stop after N training steps (default for --dry-run and the runs of --compare-eager: {_USUAL_STEPS})",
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
    _check(arguments)
    if arguments.print_env:
        _print_environment(arguments)
        return 0
    if not command:
        raise HloscopeError("there is no command to run. Put it after two dashes: hloscope run -- python train.py")
    steps = (arguments.steps or _USUAL_STEPS) if arguments.compare_eager else 0
    result = run_and_explain(
        Job(
            command,
            arguments.output,
            arguments.module,
            arguments.memory_limit,
            steps,
            arguments.json,
            stop_after_steps=_steps_to_run(arguments),
            script=_script_options(arguments),
        ),
        _say,
    )
    _show(result, arguments)
    _suggest(result, arguments, command)
    if os.path.isdir(result.folder) and shutil.disk_usage(result.folder).free < _FULL_DISK_BYTES:
        # XLA only logs a failed write.
        common.warn(f"the disk that holds {result.folder} is full, so modules may be missing. Use -o or --module.")
    return result.outcome.status or (result.followed.dry_status if arguments.dry_run else 0)


def _check(arguments: argparse.Namespace) -> None:
    if (arguments.target or arguments.dry_run) and (arguments.print_env or arguments.memory_limit):
        option = "--dry-run" if arguments.dry_run else "--target"
        raise HloscopeError(
            f"{option} runs the command here, on the CPU, so it takes no --print-env or --memory-limit."
        )
    if arguments.target and (arguments.shrink or arguments.plan) and not arguments.dry_run:
        raise HloscopeError("nothing can run on a target, so --shrink and --plan take --target only with --dry-run.")
    if arguments.budget and not (arguments.shrink or arguments.dry_run):
        raise HloscopeError("--budget is for --shrink and --dry-run. To judge a dump, use: hloscope fit DUMP --budget")
    if arguments.dry_run and arguments.module:
        raise HloscopeError("a dry run keeps only the large programs, so it takes no --module.")


def _script_options(arguments: argparse.Namespace) -> ScriptOptions | None:
    if not (arguments.dry_run or arguments.shrink or arguments.plan):
        return None
    plan_path = arguments.plan and os.path.abspath(arguments.plan)
    return ScriptOptions(arguments.dry_run, arguments.shrink, plan_path, arguments.budget)


def _steps_to_run(arguments: argparse.Namespace) -> int:
    """With --compare-eager and no target, the first run is the user's real one, and --steps is for the others."""
    if arguments.dry_run:
        return int(arguments.steps or _USUAL_STEPS)
    return 0 if arguments.compare_eager and not arguments.target else arguments.steps or 0


def _show(result: Run, arguments: argparse.Namespace) -> None:
    analysis, diagnosis, as_json = result.analysis, result.diagnosis, arguments.json
    if arguments.dry_run and (result.followed.programs or result.outcome.status == 0):
        from hloscope.render.terminal.explanation import show
        from hloscope.render.terminal.script import dry_run_parts

        target = result.target.name if result.target else None
        show(["", *dry_run_parts(result.followed, target, result.outcome.status)], stderr=as_json)
    if as_json and analysis:
        failures = diagnosis.to_dict()["failures"] if diagnosis else []
        programs = [dataclasses.asdict(program) for _, program in result.followed.programs]
        common.print_json(analysis.to_dict() | {"failures": failures, "programs": programs})
    elif analysis or diagnosis or result.resident:
        _show_text(result, stderr=as_json)


def _suggest(result: Run, arguments: argparse.Namespace, command: list[str]) -> None:
    """Ends with where the results are, and with the command to run next."""
    if result.analysis:
        common.warn(f"the dump is in {result.folder}")
    if result.plan_path and any(program.edit_count for _, program in result.followed.programs):
        following = ["--plan", os.path.relpath(result.plan_path)]
        common.warn(
            f"to make these edits with no search: {shlex.join(['hloscope', 'run', *following, '--', *command])}"
        )
    is_too_large = any(program.fits is False for _, program in result.followed.programs)
    is_out_of_memory = result.diagnosis and any(each.memory_space == "device" for each in result.diagnosis.failures)
    is_elsewhere = result.analysis and leading_problems(result.analysis._explanation)
    if (is_too_large or (is_out_of_memory and not is_elsewhere)) and not arguments.shrink:
        sizes = {"--budget": arguments.budget, "--memory-limit": arguments.memory_limit, "--target": arguments.target}
        kept = [str(word) for pair in sizes.items() if pair[1] for word in pair]
        mode = ["--dry-run", "--shrink"] if arguments.dry_run or arguments.target else ["--shrink"]
        common.warn(
            f"to rewrite the step until it fits: {shlex.join(['hloscope', 'run', *mode, *kept, '--', *command])}"
        )


def _show_text(result: Run, *, stderr: bool) -> None:
    from hloscope.render.terminal.explanation import explanation_parts, resident_parts, show

    analysis, diagnosis = result.analysis, result.diagnosis
    parts = ["", *diagnosis._parts(analysis)] if diagnosis else []
    if analysis and not diagnosis:
        parts += ["", *explanation_parts(analysis._explanation, analysis._source_text)]
    elif result.resident:
        parts += ["", *resident_parts(result.resident, None, None)]
    show(parts, stderr=stderr)


def _print_environment(arguments: argparse.Namespace) -> None:
    folder = new_run_folder(arguments.output)
    changes = dump_environment(
        os.environ,
        folder,
        module_re=arguments.module,
        limit_bytes=arguments.memory_limit,
        steps=_steps_to_run(arguments),
        script=script_settings(_script_options(arguments), None, None),
    )
    if note := dropped_flags_note(os.environ):
        common.warn(note)
    print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in changes.items()))


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # after a hang-up there is no terminal, but the run must still be stored
        common.warn(message)
