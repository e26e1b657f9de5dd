"""Runs a job's command again without XLA, for `run --compare-eager`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from hloscope.dumps.record import Json
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.clusters import cluster_of
from hloscope.frameworks.identify import identify
from hloscope.frameworks.names import function_name, is_in_replica
from hloscope.model.dump import Dump
from hloscope.runtime.script.command import Outcome, take_reports
from hloscope.runtime.script.environment import (
    measuring_environment,
    script_settings,
)
from hloscope.runtime.script.job import Job, Reports, Say, out_of_memory_errors


@dataclass(frozen=True)
class _Mode:
    """A way to run the command again without XLA."""

    name: str
    title: str
    key: str
    """Of its measurements, in the agent's report and in hloscope.json."""


_EAGER = _Mode("eager", "eager mode", "eager")
_GRAPH = _Mode("graph", "graph mode without XLA", "graph_mode_peaks")
_ON_STAND_INS = (
    "Eager mode was measured by counting stand-ins. A condition that was skipped read as zero, which chose the "
    "branches and the trips of loops."
)


def framework_of(dump: Dump) -> str | None:
    return identify(dump.optimised or dump.unoptimised).name


def replicas_in(reports: Reports, dump: Dump) -> int:
    if framework_of(dump) != TENSORFLOW:
        return 1
    return max((int(report["replicas"]) for report in reports.values()), default=1)


def holds_every_replica(dump: Dump, replicas: int) -> bool:
    """Off the GPU, `strategy.run` of a compiled function puts all replicas into one module."""
    if dump.unoptimised is None or replicas == 1:
        return False
    return any(is_in_replica(op.op_name, replicas - 1) for op in dump.unoptimised.entry.instructions.values())


def measure(job: Job, folder: str, dump: Dump, entry: Json, first_reports: Reports, say: Say) -> None:
    """Runs the command again in each mode, and adds the measurements to `entry`, or a note on why there are none."""
    if job.is_dry and framework_of(dump) == TENSORFLOW:
        entry["notes"].append("Eager mode was not measured: TensorFlow has no stand-ins, so it would run at full size.")
        return
    if reason := _why_not_comparable(dump, first_reports):
        entry["notes"].append(reason)
        return
    entry["function"] = function = function_name(dump.name)
    framework = framework_of(dump) or JAX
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
            script=script_settings(job.script, job.target, None) if job.is_dry else None,
        )
        outcome = job.run(changes, stdout_to_stderr=True)
        reports = take_reports(folder, mode.name)
        if reason := _why_not_comparable(dump, reports):  # a first run that was killed has not told of its replicas
            entry["notes"].append(reason)
            return
        entry[mode.key] = _measurements(reports, mode, outcome)
        if not entry[mode.key]:
            how = "ran out of memory" if out_of_memory_errors(outcome) else f"ended with status {outcome.status}"
            how = next(
                (
                    f"was ended, since {each['dry_ending']['reason']},"
                    for each in reports.values()
                    if "dry_ending" in each
                ),
                how,
            )
            entry["notes"].append(f"The run in {mode.title} {how} before a step was measured.")
        elif job.is_dry:
            entry["notes"].append(_ON_STAND_INS)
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
    replicas = replicas_in(reports, dump)
    if cluster_of(dump.name):
        return "Eager mode was not measured: a cluster is only part of a step, and cannot be run alone."
    if holds_every_replica(dump, replicas):
        return f"Eager mode was not measured: the plan holds all {replicas} replicas, which eager mode runs apart."
    if replicas > 1:
        return (
            f"Eager mode was not measured: the plan is one replica's, and a measurement would mix the {replicas} "
            "replicas that share the process. To measure it, run on one device with one replica's batch."
        )
    return None
