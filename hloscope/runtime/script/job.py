"""`hloscope run`: runs a command with dumping on, measures it if asked, and keeps what was learnt beside the dump."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hloscope.analysis.explanation import Explanation, explain
from hloscope.analysis.opening.choose import failed_module
from hloscope.analysis.opening.main_program import choose_main_program
from hloscope.analysis.opening.paths import Choice
from hloscope.analysis.quotes import with_quotes
from hloscope.dumps.files import ModuleFiles
from hloscope.dumps.find import find_modules
from hloscope.dumps.read import read_dump
from hloscope.dumps.record import Json, module_key, record_from, save_run
from hloscope.dumps.streams import text_blocks
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.clusters import cluster_of
from hloscope.frameworks.identify import identify
from hloscope.frameworks.names import function_name, is_in_replica
from hloscope.model.dump import Dump
from hloscope.model.errors import HloscopeError
from hloscope.model.log import Incident
from hloscope.model.record import Ending, Record
from hloscope.model.targets import Target
from hloscope.model.units import counted
from hloscope.parse.logs.reading import parse_log
from hloscope.runtime.agent.gpu import card
from hloscope.runtime.argument_names import variable_names
from hloscope.runtime.compiling import has_modules
from hloscope.runtime.script.command import Outcome, new_run_folder, run_command, take_reports
from hloscope.runtime.script.environment import dropped_flags_note, dump_environment, measuring_environment, on_cpu_for
from hloscope.runtime.targets.planning import plan_dump

Say = Callable[[str], None]
Reports = Mapping[str, Json]
_KILLED_STATUS = 137  # 128 plus SIGKILL


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    directory: str
    module_re: str | None = None
    limit_bytes: int | None = None
    eager_steps: int = 0
    """0 leaves eager mode unmeasured."""
    stdout_to_stderr: bool = False
    target: Target | None = None
    """With one, the command runs on the CPU."""
    stop_after_steps: int = 0
    """The command is ended once a training step has been called so often. 0 lets it run to its end."""

    def run(
        self, changes: Mapping[str, str], *, stdout_to_stderr: bool, on_start: Callable[[], None] | None = None
    ) -> Outcome:
        on_cpu = on_cpu_for(self.target, os.environ) if self.target else {}
        return run_command(self.command, {**changes, **on_cpu}, stdout_to_stderr=stdout_to_stderr, on_start=on_start)


@dataclass(frozen=True)
class FinishedJob:
    outcome: Outcome
    folder: str
    explained: tuple[ModuleFiles, Explanation] | None
    """None if nothing was compiled, or the dump cannot be read."""


@dataclass(frozen=True)
class _Mode:
    """A way to run the command again without XLA."""

    name: str
    title: str
    key: str
    """Of its measurements, in the agent's report and in hloscope.json."""


_EAGER = _Mode("eager", "eager mode", "eager")
_GRAPH = _Mode("graph", "graph mode without XLA", "graph_mode_peaks")


def run_job(job: Job, say: Say) -> FinishedJob:
    """Once the command has run, nothing raises: its exit status must pass on."""
    folder = new_run_folder(job.directory)
    outcome = _run_dumping(job, folder, say)
    reports = take_reports(folder, "dump")
    _note_ending(job, folder, _ending(outcome), outcome.status)
    if job.stop_after_steps and outcome.status == 0:
        say(_steps_note(job.stop_after_steps, reports))
    if not has_modules(folder):
        say(_nothing_compiled_note(job, outcome))
        return FinishedJob(outcome, folder, None)
    explained = None
    try:
        failed = _out_of_memory_in(folder, outcome)
        choice = Choice(failed) if failed else choose_main_program(folder, has_failed=outcome.status != 0)
        dump = read_dump(choice.files)
        entry = _entry(job, folder, outcome, reports, dump) | _names(choice.files, reports, dump)
        if failed:
            entry["out_of_memory_in"] = module_key(failed.directory, failed.number)
        if job.eager_steps and not outcome.was_interrupted:
            _measure(job, folder, dump, entry, reports, say)
        record = record_from(entry, choice.files.directory, choice.files.number)
        explanation = explain(dump, record, notes=choice.notes, siblings=choice.siblings)
        explanation = with_quotes(explanation, choice.files.directory)
        explained = (choice.files, explanation)
        save_run(job.directory, {**entry, "quotes": explanation.record.quotes, "loops": explanation.record.loops})
        if job.target:
            explained = None  # if planning fails, the CPU's figures must not pass for the target's
            explained = _plan(choice, job.target, f"{folder}-planned", explanation.record, say)
    except HloscopeError as error:
        say(str(error))
    return FinishedJob(outcome, folder, explained)


def _ending(outcome: Outcome) -> Ending:
    if outcome.killed_by or outcome.was_interrupted:
        return Ending.KILLED
    return Ending.FAILED if outcome.status else Ending.FINISHED


def _note_ending(job: Job, folder: str, ending: Ending, status: int | None) -> None:
    """Whatever happens to this process next, the dump will not pass for that of a run that went well."""
    entry = {"folder": os.path.relpath(folder, job.directory), "ending": ending.value, "exit_status": status}
    with contextlib.suppress(HloscopeError):  # storing the whole entry reports the same error
        save_run(job.directory, entry)


def _steps_note(steps: int, reports: Reports) -> str:
    if any(report.get("was_stopped") for report in reports.values()):
        return f"ended the command after {counted(steps, 'training step')}, as --steps asks."
    return f"the command ran to its end, since it called no compiled function with a gradient more than {steps} times."


def _plan(choice: Choice, target: Target, folder: str, record: Record, say: Say) -> tuple[ModuleFiles, Explanation]:
    planned = plan_dump(choice, target, folder, record=record)
    say(f"the plan for {target.name} is in {folder}")
    return planned


def _run_dumping(job: Job, folder: str, say: Say) -> Outcome:
    started = partial(_note_ending, job, folder, Ending.UNFINISHED, None)
    try:
        changes = dump_environment(
            os.environ, folder, module_re=job.module_re, limit_bytes=job.limit_bytes, steps=job.stop_after_steps
        )
        if note := dropped_flags_note(os.environ):
            say(note)
        outcome = job.run(changes, stdout_to_stderr=job.stdout_to_stderr, on_start=started)
    except HloscopeError:
        os.rmdir(folder)
        raise
    if outcome.killed_by:
        hint = " The system does that when host memory runs out." if outcome.status == _KILLED_STATUS else ""
        say(f"the command was ended by a signal ({outcome.killed_by}).{hint} What it dumped is in {folder}.")
    return outcome


def _nothing_compiled_note(job: Job, outcome: Outcome) -> str:
    narrowed = f" whose name matches {job.module_re!r}" if job.module_re else ""
    ending = f" before it ended with status {outcome.status}" if outcome.status else ""
    return (
        f"the command compiled nothing{narrowed}{ending}. Check that it reaches jax.jit or "
        "tf.function(jit_compile=True), and that it does not replace XLA_FLAGS after importing the framework."
    )


def _out_of_memory_in(folder: str, outcome: Outcome) -> ModuleFiles | None:
    """The module that last ran out of memory, if any did."""
    if incidents := _out_of_memory_errors(outcome):
        modules = find_modules(folder)
        for incident in reversed(incidents):
            if files := failed_module(modules, incident)[0]:
                return files
    return None


def _out_of_memory_errors(outcome: Outcome) -> list[Incident]:
    if outcome.status == 0:
        return []
    return parse_log(text_blocks(io.BytesIO(outcome.error_text.encode()), "the command's errors", []))[0]


def _framework(dump: Dump) -> str | None:
    return identify(dump.optimised or dump.unoptimised).name


def _entry(job: Job, folder: str, outcome: Outcome, reports: Reports, dump: Dump) -> Json:
    """The run's entry in hloscope.json, so far without measurements and quotes."""
    notes, replicas = [], _replicas(reports, dump)
    if job.limit_bytes and _framework(dump) == JAX and card() is None:
        notes.append("JAX has no memory limit without an NVIDIA GPU, so --memory-limit was only compared.")
    return {
        "folder": os.path.relpath(folder, job.directory),
        "command": list(job.command),
        "exit_status": outcome.status,
        "ending": _ending(outcome).value,
        "versions": {name: v for report in reports.values() for name, v in report["versions"].items()},
        "gpu": {process: report["gpu"] for process, report in reports.items() if report.get("gpu")},
        "limit_bytes": job.limit_bytes,
        "pool_settings": None if job.limit_bytes else _pool_settings(reports),
        "replicas": 1 if _holds_every_replica(dump, replicas) else replicas,
        "notes": notes,
    }


def _pool_settings(reports: Reports) -> dict[str, str] | None:
    """A script often sets them itself, and then a launcher's own process lacks them."""
    found: list[dict[str, str]] = [report["pool_settings"] for report in reports.values()]
    return max(found, key=len, default=None)


def _names(files: ModuleFiles, reports: Reports, dump: Dump) -> Json:
    traced = reports.get(os.path.basename(files.directory), {}).get("inputs", {})
    names = variable_names(dump, traced.items())
    return {"argument_names": names, "named_module": module_key(files.directory, files.number)} if names else {}


def _replicas(reports: Reports, dump: Dump) -> int:
    if _framework(dump) != TENSORFLOW:
        return 1
    return max((int(report["replicas"]) for report in reports.values()), default=1)


def _holds_every_replica(dump: Dump, replicas: int) -> bool:
    """Off the GPU, `strategy.run` of a compiled function puts all replicas into one module."""
    if dump.unoptimised is None or replicas == 1:
        return False
    return any(is_in_replica(op.op_name, replicas - 1) for op in dump.unoptimised.entry.instructions.values())


def _measure(job: Job, folder: str, dump: Dump, entry: Json, first_reports: Reports, say: Say) -> None:
    """Runs the command again in each mode, and adds the measurements to `entry`, or a note on why there are none."""
    if reason := _why_not_comparable(dump, first_reports):
        entry["notes"].append(reason)
        return
    entry["function"] = function = function_name(dump.name)
    framework = _framework(dump) or JAX
    for mode in (_EAGER, _GRAPH) if framework == TENSORFLOW else (_EAGER,):
        say(f"running the command again in {mode.title}, for up to {job.eager_steps} calls of {function}")
        changes = measuring_environment(
            os.environ,
            folder,
            mode.name,
            framework=framework,
            function=function,
            steps=job.eager_steps,
            limit_bytes=job.limit_bytes,
        )
        outcome = job.run(changes, stdout_to_stderr=True)
        reports = take_reports(folder, mode.name)
        if reason := _why_not_comparable(dump, reports):  # a first run that was killed has not told of its replicas
            entry["notes"].append(reason)
            return
        entry[mode.key] = _measurements(reports, mode, outcome)
        if not entry[mode.key]:
            how = "ran out of memory" if _out_of_memory_errors(outcome) else f"ended with status {outcome.status}"
            entry["notes"].append(f"The run in {mode.title} {how} before a step was measured.")
        if outcome.was_interrupted:
            return


def _measurements(reports: Reports, mode: _Mode, outcome: Outcome) -> list[Any]:
    found: list[Any] = next((report[mode.key] for report in reports.values() if report.get(mode.key)), [])
    if mode is _EAGER and outcome.status:
        # A run that crashed elsewhere, before any step, has measured only its own start.
        return [series for series in found if series["arguments"]]
    return found


def _why_not_comparable(dump: Dump, reports: Reports) -> str | None:
    """A measurement covers a whole step in a whole process, and a plan may cover less."""
    replicas = _replicas(reports, dump)
    if cluster_of(dump.name):
        return "Eager mode was not measured: a cluster is only part of a step, and cannot be run alone."
    if _holds_every_replica(dump, replicas):
        return f"Eager mode was not measured: the plan holds all {replicas} replicas, which eager mode runs apart."
    if replicas > 1:
        return (
            f"Eager mode was not measured: the plan is one replica's, and a measurement would mix the {replicas} "
            "replicas that share the process. To measure it, run on one device with one replica's batch."
        )
    return None
