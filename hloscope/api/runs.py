"""What `hloscope run` shows: a job's analysis, and the diagnosis of its error."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hloscope.api.analysis import Analysis
from hloscope.api.logs import LogDiagnosis, NothingAboutMemoryError, read_log
from hloscope.api.targets import current_target
from hloscope.model.errors import HloscopeError
from hloscope.runtime.script.command import Outcome
from hloscope.runtime.script.job import FinishedJob, Job, Say, run_job
from hloscope.runtime.targets.hlo_text import process_for


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    folder: str
    analysis: Analysis | None
    diagnosis: LogDiagnosis | None
    """This explains the command's out-of-memory error, if it died of one."""


def run_and_explain(job: Job, say: Say) -> Run:
    if target := current_target():
        process_for(target).start()  # a missing plugin should show before the command has run for an hour
    finished = run_job(replace(job, target=target), say)
    analysis = Analysis(*finished.explained) if finished.explained else None
    return Run(finished.outcome, finished.folder, analysis, _diagnosis(finished, say))


def _diagnosis(finished: FinishedJob, say: Say) -> LogDiagnosis | None:
    if finished.outcome.status == 0:
        return None
    try:
        # An error on the CPU says nothing about a target's plan.
        has_dump = finished.explained and current_target() is None
        diagnosis = read_log(finished.outcome.error_text, dump=finished.folder if has_dump else None)
    except NothingAboutMemoryError:
        return None
    except HloscopeError as error:  # the command's exit status must pass on
        say(str(error))
        return None
    return diagnosis if diagnosis.failures else None
