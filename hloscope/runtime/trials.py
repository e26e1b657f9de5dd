"""Compiles a subject again with each remedy that needs no change of code, and compares prediction and outcome."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.levers import DEFAULT_SLOP_PERCENT, SLOP_FACTOR
from hloscope.analysis.opening.paths import explain_path
from hloscope.causes.catalog import causes_helped_by
from hloscope.causes.record import Trial
from hloscope.dumps.files import BEFORE, ModuleFiles
from hloscope.dumps.text import read_text
from hloscope.frameworks.base import TENSORFLOW
from hloscope.memory.donation import donation_pairs
from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.parse.hlo import parse_module
from hloscope.parse.respelling import in_older_spelling
from hloscope.runtime.compiling import CANNOT_DONATE, compile
from hloscope.runtime.in_process import explain_subject
from hloscope.runtime.subject import AS_IT_IS, FunctionSubject, Options, Subject
from hloscope.runtime.targets.hlo_text import CompilerProcess, HloSubject
from hloscope.runtime.threads import PROCESS_MODES, outside_blocks

_LONGEST_REASON = 200  # it must fit a cell of the table
_GRAPH_MODE_STEPS = 3  # its peak varies with the order in which threads take the ops
DISABLED_PASSES, _ONLY_ENABLED = "xla_disable_hlo_passes", "xla_enable_hlo_passes_only"
_TEMPORARIES_KEPT = 0.5  # a limit far enough below the need that XLA rematerialises, and one that it can often reach
# name, backend, option, value, the trial that it is
_OPTIONS: tuple[tuple[str, str | None, str, bool | int | str, Trial], ...] = (
    ("no fusion", "cpu", DISABLED_PASSES, "fusion", Trial.NO_FUSION),
    ("no fusion", "gpu", DISABLED_PASSES, "priority-fusion", Trial.NO_FUSION),
    ("no multi-output fusion", "gpu", DISABLED_PASSES, "multi_output_fusion", Trial.NO_MULTI_OUTPUT_FUSION),
    ("no merging of repeated work", None, DISABLED_PASSES, "cse", Trial.NO_CSE),
    ("no concurrency scheduler", "cpu", "xla_cpu_enable_concurrency_optimized_scheduler", False, Trial.SCHEDULER),
    ("memory scheduler", "cpu", "xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED", Trial.SCHEDULER),
    ("no latency-hiding scheduler", "gpu", "xla_gpu_enable_latency_hiding_scheduler", False, Trial.SCHEDULER),
    ("no latency-hiding scheduler", "tpu", "xla_tpu_enable_latency_hiding_scheduler", False, Trial.SCHEDULER),
    ("no autotuning", "gpu", "xla_gpu_autotune_level", 0, Trial.NO_AUTOTUNING),
)


class Row(NamedTuple):
    """A row of the table that `hloscope.trials` returns. Sizes are allocated bytes."""

    trial: str
    setting: str | None
    cause: str | None
    predicted_bytes: int | None
    actual_bytes: int | None
    saving_bytes: int | None
    status: str


@dataclass(frozen=True)
class _Attempt:
    name: str
    setting: str
    trial: Trial
    options: Options = AS_IT_IS
    obstacle: str | None = None
    """This says why the attempt cannot be compiled, if that is known beforehand."""


def run_trials(subject: FunctionSubject, target: Target | None = None) -> list[Row]:
    """Returns a row for the subject as it is, and then one for each trial."""
    with tempfile.TemporaryDirectory(prefix="hloscope-") as directory:
        files, baseline = explain_subject(subject, target, directory)
        first = Row("as it is", None, None, None, baseline.timeline.allocated_bytes, 0, "compiled")
        rows = [first, _row(subject, target, _donation(subject, baseline), baseline)]
        attempts = list(_with_options(baseline.dump.backend, directory))
        if target:  # a plan is never autotuned
            attempts = [attempt for attempt in attempts if attempt.trial is not Trial.NO_AUTOTUNING]
        if target and target.backend == "gpu":
            attempts.append(_rematerialisation(baseline, target))
        if subject.framework == TENSORFLOW and target is None:
            rows += _rows_from_hlo(files, attempts, baseline)
        else:
            rows += [_row(subject, target, attempt, baseline) for attempt in attempts]
    return [*rows, _graph_mode(subject, target, baseline)] if subject.framework == TENSORFLOW else rows


def _rows_from_hlo(files: ModuleFiles, attempts: list[_Attempt], baseline: Explanation) -> list[Row]:
    """TensorFlow reads XLA's options only at start-up, so its HLO goes to JAX's XLA, in a child process.

    That is another version of XLA. Savings are against what it plans with no option, which gets a row if it differs.
    """
    text = read_text(files.files[BEFORE])
    with CompilerProcess(baseline.dump.backend or "cpu") as process, tempfile.TemporaryDirectory() as directory:
        subject = HloSubject(in_older_spelling(text, parse_module(text, str(files.files[BEFORE]))), process)
        try:
            again = explain_path(compile(subject, into=directory).directory)
        except HloscopeError as error:
            obstacle = f"this needs JAX's XLA to compile TensorFlow's HLO again, but {error}"
            return [_row(subject, None, replace(attempt, obstacle=obstacle), baseline) for attempt in attempts]
        rows = [_row(subject, None, attempt, again) for attempt in attempts]
    again_bytes = again.timeline.allocated_bytes
    if again_bytes == baseline.timeline.allocated_bytes:
        return rows
    return [Row("as it is, in JAX's XLA", None, None, None, again_bytes, 0, "compiled"), *rows]


def _graph_mode(subject: FunctionSubject, target: Target | None, baseline: Explanation) -> Row:
    """Measures TensorFlow's graph mode, which is the one trial that runs the function.

    Its size is the allocator's peak, since nothing is planned without XLA.
    """
    row = Row("graph mode", "jit_compile=False", None, None, None, None, "measured")
    if target:
        return row._replace(status=f"skipped: graph mode is measured by running it, and {target.name} is not at hand")
    try:
        with outside_blocks(), PROCESS_MODES:
            peak_bytes = subject.graph_mode_bytes(_GRAPH_MODE_STEPS)
    except HloscopeError as error:
        return row._replace(status=_skipped(error))
    return row._replace(actual_bytes=peak_bytes, saving_bytes=baseline.timeline.allocated_bytes - peak_bytes)


def _skipped(error: HloscopeError) -> str:
    return "skipped: " + str(error).partition("\n")[0][:_LONGEST_REASON]


def _row(subject: Subject, target: Target | None, attempt: _Attempt, baseline: Explanation) -> Row:
    baseline_bytes = baseline.timeline.allocated_bytes
    causes = _causes_aimed_at(attempt.trial, baseline.dump.backend)
    savings = [(f.saving_bytes, f.cause) for f in baseline.findings if f.cause in causes]
    predicted_saving, cause = max(savings, default=(None, None))
    predicted_bytes = None if predicted_saving is None else baseline_bytes - predicted_saving
    try:
        if attempt.obstacle:
            raise HloscopeError(attempt.obstacle)
        with tempfile.TemporaryDirectory(prefix="hloscope-") as directory:
            actual_bytes = compile(subject, target, attempt.options, into=directory).allocated_bytes()
    except HloscopeError as error:
        return Row(attempt.name, attempt.setting, cause, predicted_bytes, None, None, _skipped(error))
    saving_bytes = baseline_bytes - actual_bytes
    return Row(attempt.name, attempt.setting, cause, predicted_bytes, actual_bytes, saving_bytes, "compiled")


def options_against(cause: str, backend: str | None) -> list[tuple[str, str, bool | int | str]]:
    """Returns the name, the option and its value, for each trial that aims at the cause."""
    trials = (row for row in _OPTIONS if row[1] in (None, backend) and cause in _causes_aimed_at(row[4], backend))
    return [(name, option, value) for name, _, option, value, _ in trials]


def _causes_aimed_at(trial: Trial, backend: str | None) -> set[str]:
    causes = set(causes_helped_by(trial))
    if trial is Trial.NO_FUSION and backend == "gpu":  # there, multi-output fusion is a pass of its own, and still runs
        causes -= set(causes_helped_by(Trial.NO_MULTI_OUTPUT_FUSION))
    return causes


def _donation(subject: Subject, baseline: Explanation) -> _Attempt:
    reused = [buffer for buffer in baseline.timeline.residents if buffer.allocation.is_live_out]
    donors = [*donation_pairs(baseline.timeline, baseline.attribution.producer).values(), *reused]
    numbers = frozenset(donor.allocation.parameter for donor in donors if donor.allocation.parameter is not None)
    obstacle = None
    if not subject.can_donate:
        obstacle = CANNOT_DONATE
    elif not numbers:
        obstacle = "no output has the shape of an argument"
    return _Attempt("donation", "donate_argnums", Trial.DONATION, Options(donated=numbers), obstacle)


def _rematerialisation(baseline: Explanation, target: Target) -> _Attempt:
    """XLA recomputes values until the temporaries are within a percentage of what the pool has left for them."""
    assignment = baseline.dump.assignment
    temporary_bytes = assignment.bytes_by_kind()["temporary"] if assignment else 0
    room_bytes = target.pool_bytes - (baseline.timeline.allocated_bytes - temporary_bytes)
    percent = int(100 * _TEMPORARIES_KEPT * temporary_bytes / room_bytes) if room_bytes > 0 else 0
    percent = min(percent, DEFAULT_SLOP_PERCENT - 1)
    options = Options({SLOP_FACTOR: percent})
    return _Attempt("rematerialisation", f"--{SLOP_FACTOR}={percent}", Trial.REMATERIALISATION, options)


def _with_options(backend: str | None, baseline: str) -> Iterator[_Attempt]:
    """Yields a trial for each option that the backend has.

    `baseline` is the directory of the subject's dump as it is.
    """
    for name, wanted, option, value, trial in _OPTIONS:
        if wanted not in (None, backend):
            continue
        obstacle = None
        if option == DISABLED_PASSES:  # a compile option replaces the list, so it must repeat what the user has there
            value = ",".join(dict.fromkeys([*listed_in(baseline, option), str(value)]))
            if listed_in(baseline, _ONLY_ENABLED):
                obstacle = f"XLA ends the process if this is set beside {_ONLY_ENABLED}"
        setting = f"--{option}={str(value).lower() if isinstance(value, bool) else value}"
        yield _Attempt(name, setting, trial, Options({option: value}), obstacle)


def listed_in(directory: str, option: str) -> list[str]:
    """Returns the items of a list-valued option that a dump was compiled with.

    XLA's own record covers XLA_FLAGS as it was at start-up, and the jit's `compiler_options`. Older versions keep none.
    """
    for record in Path(directory).glob("*.debug_options"):
        # xla_disable_hlo_passes: "fusion"
        return re.findall(rf'^{option}: "(.+)"$', record.read_text(errors="replace"), re.MULTILINE)
    return listed_in_flags(option)


def listed_in_flags(option: str) -> list[str]:
    lists = re.findall(rf"""--{option}=["']?([^\s"']+)""", os.environ.get("XLA_FLAGS", ""))
    return [item for items in lists for item in items.split(",")]
