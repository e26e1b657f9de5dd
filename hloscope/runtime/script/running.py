"""`hloscope run`: runs a command with dumping on, measures it if asked, and keeps what was learnt beside the dump."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import asdict, dataclass, replace
from functools import partial

from hloscope.analysis.explanation import Explanation, explain
from hloscope.analysis.opening.choose import failed_module
from hloscope.analysis.opening.main_program import choose_main_program
from hloscope.analysis.opening.paths import Choice, explain_choice
from hloscope.analysis.quotes import with_quotes
from hloscope.dumps.files import ModuleFiles
from hloscope.dumps.find import find_modules
from hloscope.dumps.read import read_dump
from hloscope.dumps.record import Json, module_key, record_from, save_run
from hloscope.frameworks.base import JAX
from hloscope.model.dump import Dump
from hloscope.model.errors import HloscopeError
from hloscope.model.record import Ending
from hloscope.model.resident import Residency
from hloscope.model.targets import Target
from hloscope.model.units import counted
from hloscope.runtime.agent.gpu import card
from hloscope.runtime.agent.process import REFUSED
from hloscope.runtime.argument_names import variable_names
from hloscope.runtime.compiling import has_modules
from hloscope.runtime.resident.rows import problem_notes, residency_from
from hloscope.runtime.script.command import Outcome, new_run_folder, take_reports
from hloscope.runtime.script.environment import (
    dropped_flags_note,
    dump_environment,
    script_settings,
)
from hloscope.runtime.script.job import Job, Reports, Say, out_of_memory_errors
from hloscope.runtime.script.measuring import framework_of, holds_every_replica, measure, replicas_in
from hloscope.runtime.script.programs import Followed, followed_in
from hloscope.runtime.targets.names import as_run
from hloscope.runtime.targets.planning import plan_dump

_KILLED_STATUS = 137  # 128 plus SIGKILL


@dataclass(frozen=True)
class FinishedJob:
    outcome: Outcome
    folder: str
    explained: tuple[ModuleFiles, Explanation] | None
    """None if nothing was compiled, or the dump cannot be read."""
    followed: Followed
    resident: Residency | None = None
    """These are the arrays of a command that compiled nothing."""


def run_job(job: Job, say: Say) -> FinishedJob:
    """Once the command has run, nothing raises: its exit status must pass on."""
    folder = new_run_folder(job.directory)
    outcome = _run_dumping(job, folder, say)
    reports = take_reports(folder, "dump")
    followed = followed_in(reports, folder)
    _note_ending(job, folder, _ending(outcome), outcome.status)
    if job.stop_after_steps and outcome.status == 0 and not job.is_dry:
        say(_steps_note(job.stop_after_steps, reports))
    if not has_modules(folder):
        if not job.is_dry and not (job.script and outcome.status == REFUSED):
            say(_nothing_compiled_note(job, outcome))
        found = filter(None, (residency_from(report.get("resident"), None) for report in reports.values()))
        return FinishedJob(outcome, folder, None, followed, max(found, key=lambda r: r.total_bytes, default=None))
    explained = None
    try:
        failed = None if job.is_dry else _out_of_memory_in(folder, outcome)
        choice, notes = (Choice(failed), ()) if failed else _main_program(job, folder, outcome, followed)
        dump = read_dump(choice.files)
        entry = _entry(job, folder, outcome, reports, dump) | _names(choice.files, reports, dump)
        process = os.path.basename(choice.files.directory)
        counts = reports.get(process, {}).get("resident")
        entry["notes"] += (*notes, *problem_notes(counts))
        if residency := residency_from(counts, choice.files):
            entry["resident"] = {process: asdict(residency)}
        if job.script:
            entry["programs"] = [asdict(program) for _, program in followed.programs]
        if job.is_dry and job.target:
            pool_bytes = as_run(job.target, record_from(entry, choice.files.directory)).pool_bytes
            entry |= {"target": job.target.name, "limit_bytes": pool_bytes}
        if failed:
            entry["out_of_memory_in"] = module_key(failed.directory, failed.number)
        if job.eager_steps and not outcome.was_interrupted:
            measure(job, folder, dump, entry, reports, say)
        record = record_from(entry, choice.files.directory, choice.files.number)
        explanation = explain(dump, record, notes=choice.notes, siblings=choice.siblings)
        explanation = with_quotes(explanation, choice.files.directory)
        explained = (choice.files, explanation)
        save_run(job.directory, {**entry, "quotes": explanation.record.quotes, "loops": explanation.record.loops})
        if job.target and not job.is_dry:
            explained = _planned(choice, job.target, f"{folder}-planned", explanation, say)
    except HloscopeError as error:
        say(str(error))
    return FinishedJob(outcome, folder, explained, followed)


def _main_program(job: Job, folder: str, outcome: Outcome, followed: Followed) -> tuple[Choice, tuple[str, ...]]:
    """The notes are what only the script's process knew of the program."""
    with contextlib.suppress(HloscopeError):  # --module may have kept the rewritten step out of the dump
        if found := followed.choice(folder, among_all=job.is_dry):
            choice, program = found
            rewritten = f"This is {program.name} after hloscope's edits, not as the script has it."
            return choice, (*program.notes, *([rewritten] if program.edit_count else []))
    return choose_main_program(folder, has_failed=outcome.status != 0), ()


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


def _planned(
    choice: Choice, target: Target, folder: str, on_cpu: Explanation, say: Say
) -> tuple[ModuleFiles, Explanation]:
    """If planning fails, the CPU's explanation stands, with a note that keeps it from passing for the target's."""
    try:
        planned = plan_dump(choice, target, folder, record=on_cpu.record)
    except HloscopeError as error:
        say(f"{error} What follows is the CPU's plan.")
        note = f"These figures are the CPU's, since this dump cannot be planned for {target.name}. Add --dry-run."
        record = replace(on_cpu.record, notes=(note, *on_cpu.record.notes))
        return choice.files, explain_choice(choice, record=record)
    say(f"the plan for {target.name} is in {folder}")
    return planned


def _run_dumping(job: Job, folder: str, say: Say) -> Outcome:
    started = partial(_note_ending, job, folder, Ending.UNFINISHED, None)
    try:
        # The search's dumps go here, so that they are removed however the command ends.
        with tempfile.TemporaryDirectory(prefix="hloscope-", ignore_cleanup_errors=True) as scratch:
            changes = dump_environment(
                os.environ,
                folder,
                module_re=job.module_re,
                limit_bytes=job.limit_bytes,
                steps=job.stop_after_steps,
                script=script_settings(job.script, job.target, scratch),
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
    if incidents := out_of_memory_errors(outcome):
        modules = find_modules(folder)
        for incident in reversed(incidents):
            if files := failed_module(modules, incident)[0]:
                return files
    return None


def _entry(job: Job, folder: str, outcome: Outcome, reports: Reports, dump: Dump) -> Json:
    """The run's entry in hloscope.json, so far without measurements and quotes."""
    notes, replicas = [], replicas_in(reports, dump)
    if job.limit_bytes and framework_of(dump) == JAX and card() is None:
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
        "replicas": 1 if holds_every_replica(dump, replicas) else replicas,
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
