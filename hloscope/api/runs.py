"""Runs a command with dumping on, and keeps what was learnt beside the dump."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hloscope.api.analysis import Analysis, load
from hloscope.api.logs import LogDiagnosis, NothingAboutMemoryError, read_log
from hloscope.capture.agent.gpu import card
from hloscope.capture.command import Outcome, new_run_folder, run_command, take_reports
from hloscope.capture.environment import dump_environment, measuring_environment
from hloscope.dumps.files import module_number
from hloscope.dumps.record import save_run
from hloscope.model.errors import HloscopeError
from hloscope.model.names import JAX, TENSORFLOW, function_name


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    directory: str
    module_re: str | None = None
    limit_bytes: int | None = None
    eager_steps: int = 0
    """0 leaves eager mode unmeasured."""
    stdout_to_stderr: bool = False


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    folder: str
    analysis: Analysis | None
    diagnosis: LogDiagnosis | None
    """Of the command's out-of-memory error, if it died of one."""


def run_job(job: Job, say: Callable[[str], None]) -> Run:
    """Once the command has run, nothing raises: its exit status must pass on."""
    folder = new_run_folder(job.directory)
    try:
        changes = dump_environment(os.environ, folder, module_re=job.module_re, limit_bytes=job.limit_bytes)
        outcome = run_command(job.command, changes, stdout_to_stderr=job.stdout_to_stderr)
    except HloscopeError:
        os.rmdir(folder)
        raise
    if outcome.killed_by:
        hint = " The system does that when host memory runs out." if outcome.status == 137 else ""
        say(f"the command was ended by a signal ({outcome.killed_by}).{hint} What it dumped is in {folder}.")
    reports = take_reports(folder, "dump")
    if not has_modules(folder):
        narrowed = f" whose name matches {job.module_re!r}" if job.module_re else ""
        say(
            f"the command compiled nothing{narrowed}. Check that it reaches jax.jit or tf.function(jit_compile=True), "
            "and that it does not replace XLA_FLAGS after importing the framework."
        )
        return Run(outcome, folder, None, _diagnosed(outcome, None))
    analysis = diagnosis = None
    try:
        diagnosis = _diagnosed(outcome, folder)
        analysis = (diagnosis and diagnosis.analysis) or load(folder)
        entry: dict[str, Any] = {
            "command": list(job.command),
            "exit_status": outcome.status,
            "versions": {name: v for report in reports.values() for name, v in report["versions"].items()},
            "gpu": {process: report["gpu"] for process, report in reports.items() if report.get("gpu")},
            "limit_bytes": job.limit_bytes,
            "notes": [],
        }
        if job.limit_bytes and analysis.framework == JAX and card() is None:
            entry["notes"].append("JAX has no memory limit without an NVIDIA GPU, so --memory-limit was only compared.")
        if job.eager_steps and not outcome.was_interrupted:
            _measure(job, folder, analysis, entry, say)
        analysis = store(job.directory, folder, entry, analysis)
        diagnosis = diagnosis and _diagnosed(outcome, folder)  # again, now that the pool's size is stored
    except HloscopeError as error:
        say(str(error))
    return Run(outcome, folder, analysis, diagnosis)


def _diagnosed(outcome: Outcome, folder: str | None) -> LogDiagnosis | None:
    try:
        diagnosis = read_log(outcome.error_text, dump=folder) if outcome.status else None
    except NothingAboutMemoryError:
        return None
    return diagnosis if diagnosis and diagnosis.failures else None


def has_modules(folder: str) -> bool:
    return any(module_number(name) is not None for _, _, names in os.walk(folder) for name in names)


def store(directory: str, folder: str, entry: dict[str, Any], analysis: Analysis) -> Analysis:
    """Writes the entry with the text of the lines that the analysis names, and reads the module again with it."""
    quotes: dict[str, dict[int, str]] = {}
    named = [source for finding in analysis.findings for source in finding.sources]
    for source in {*named, *(buffer.source for buffer in analysis.live_at_peak if buffer.source)}:
        if text := analysis._source_text.quote(source):
            quotes.setdefault(source.file, {})[source.line] = text
    save_run(directory, {"folder": os.path.relpath(folder, directory), **entry, "quotes": quotes})
    return analysis._with_record()


def _measure(job: Job, folder: str, analysis: Analysis, entry: dict[str, Any], say: Callable[[str], None]) -> None:
    entry["function"] = function_name(analysis.module)
    modes = {"eager": "eager mode"} | ({"graph": "graph mode without XLA"} if analysis.framework == TENSORFLOW else {})
    for mode, title in modes.items():
        say(f"running the command again in {title}, for up to {job.eager_steps} calls of {entry['function']}")
        changes = measuring_environment(
            os.environ,
            folder,
            mode,
            framework=analysis.framework or JAX,
            function=entry["function"],
            steps=job.eager_steps,
            limit_bytes=job.limit_bytes,
        )
        outcome = run_command(job.command, changes, stdout_to_stderr=True)
        key = "eager" if mode == "eager" else "graph_mode_peaks"
        entry[key] = next((report[key] for report in take_reports(folder, mode).values() if report.get(key)), [])
        if mode == "eager" and outcome.status:
            # A run that crashed elsewhere, before any step, has measured only its own start.
            entry[key] = [series for series in entry[key] if series["arguments"]]
        if not entry[key]:
            how = "ran out of memory" if _diagnosed(outcome, None) else f"ended with status {outcome.status}"
            entry["notes"].append(f"The run in {title} {how} before a step was measured.")
        if outcome.was_interrupted:
            return
