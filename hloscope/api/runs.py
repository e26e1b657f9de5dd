"""What `hloscope run` shows: a job's analysis, and the diagnosis of its error."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from hloscope.api.analysis import Analysis
from hloscope.api.logs import LogDiagnosis, NothingAboutMemoryError, read_log
from hloscope.api.targets import current_target
from hloscope.fixes.plan import add_plans, read_plans
from hloscope.model.devices import find_device
from hloscope.model.errors import HloscopeError
from hloscope.model.resident import Residency
from hloscope.model.script import PLAN_NAME
from hloscope.model.targets import Target
from hloscope.runtime.agent.gpu import card
from hloscope.runtime.script.command import Outcome
from hloscope.runtime.script.job import Job, Say
from hloscope.runtime.script.programs import Followed
from hloscope.runtime.script.running import FinishedJob, run_job
from hloscope.runtime.targets.absent_devices import check_gpu_compiler
from hloscope.runtime.targets.hlo_text import process_for
from hloscope.runtime.targets.names import target_named


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    folder: str
    analysis: Analysis | None
    diagnosis: LogDiagnosis | None
    """This explains the command's out-of-memory error, if it died of one."""
    followed: Followed
    target: Target | None
    plan_path: str | None
    """A search has written its edits here."""
    resident: Residency | None
    """These are the arrays of a command that compiled nothing. Otherwise the analysis has them."""


def run_and_explain(job: Job, say: Say) -> Run:
    plans = read_plans(job.script.plan_path) if job.script and job.script.plan_path else []
    target = current_target() or (_local_card() if job.is_dry else None)
    if target and not job.is_dry:
        process_for(target).start()  # a missing plugin should show before the command has run for an hour
    elif target and target.backend == "gpu":
        check_gpu_compiler()
    finished = run_job(replace(job, target=target), say)
    edited = {program.name for _, program in finished.followed.programs if program.edit_count}
    if (unused := {plan.name for plan in plans if plan.edits} - edited) and finished.outcome.status == 0:
        say(f"the plan's edits for {', '.join(sorted(unused))} were not used: the script compiled no such step.")
    analysis = Analysis(*finished.explained) if finished.explained else None
    plan_path = _plan_path(finished) if job.script and job.script.searches else None
    diagnosis = _diagnosis(finished, say, has_dump=finished.explained is not None and target is None)
    return Run(
        finished.outcome, finished.folder, analysis, diagnosis, finished.followed, target, plan_path, finished.resident
    )


def _local_card() -> Target | None:
    """A dry run stays on the CPU, where its stand-ins take no memory, and plans for this machine's card."""
    device = find_device(found["name"]) if (found := card()) else None
    return target_named(device.name) if device else None


def _plan_path(finished: FinishedJob) -> str | None:
    """A script that needs no edits gets a plan with none, so that a later `--plan` finds its file."""
    path = os.path.join(finished.folder, PLAN_NAME)
    if finished.outcome.status == 0 and not finished.outcome.was_interrupted:
        add_plans(path, [])
    return path if os.path.exists(path) else None


def _diagnosis(finished: FinishedJob, say: Say, *, has_dump: bool) -> LogDiagnosis | None:
    """An error on the CPU says nothing about a target's plan, so that does not count as a dump."""
    if finished.outcome.status == 0:
        return None
    try:
        diagnosis = read_log(finished.outcome.error_text, dump=finished.folder if has_dump else None)
    except NothingAboutMemoryError:
        return None
    except HloscopeError as error:  # the command's exit status must pass on
        say(str(error))
        return None
    return diagnosis if diagnosis.failures else None
