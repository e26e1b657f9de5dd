"""The program that goes into a bundle: the whole one, or a small one that is recompiled to confirm the cause."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.opening.paths import explain_path
from hloscope.model.errors import HloscopeError
from hloscope.runtime.compiling import compile
from hloscope.runtime.targets.hlo_text import CompilerProcess, HloSubject
from hloscope.sharing.program import Program, from_module
from hloscope.sharing.reduce import MOST, OutOfTimeError, reduce_program, slices

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Reproducer:
    program: Program | None
    description: str
    notes: tuple[str, ...] = ()
    is_confirmed: bool = False


def reduced_program(shared: Explanation, seconds: float, progress: Progress) -> Reproducer:
    """Returns the smallest program found within `seconds` that shows the first finding's cause."""
    if shared.dump.unoptimised is None or not shared.findings:
        return whole_program(
            shared, "There is no finding to reduce the program to, so the reproducer is the whole program."
        )
    program, notes = from_module(shared.dump.unoptimised), _sharding_notes(shared)
    if _has_custom_calls(program):
        notes.append("Custom calls cannot be recompiled, so their results became parameters or zeros.")
    reproducer = _search(program, shared, seconds, progress)
    return replace(reproducer, notes=(*notes, *reproducer.notes))


def whole_program(shared: Explanation, *reasons: str) -> Reproducer:
    if shared.dump.unoptimised is None:
        why = "There is no reproducer, because before_optimizations.txt is missing."
        return Reproducer(None, "There is no reproducer.", (why,))
    program, notes = from_module(shared.dump.unoptimised), [*_sharding_notes(shared), *reasons]
    if _has_custom_calls(program):
        notes.append(
            "The program has custom calls whose kernels or payloads are not in the bundle, so repro.py may fail."
        )
    description = f"`repro.hlo` is the whole program ({program.size:,} instructions). It has not been recompiled."
    return Reproducer(program, description, tuple(notes))


def _sharding_notes(shared: Explanation) -> list[str]:
    if shared.dump.unoptimised and shared.dump.unoptimised.partitions > 1:
        return ["The program is sharded, but the reproducer is for one device, with whole shapes."]
    return []


def _has_custom_calls(program: Program) -> bool:
    return any(instruction.opcode == "custom-call" for body in program.bodies.values() for instruction in body)


def _search(program: Program, shared: Explanation, seconds: float, progress: Progress) -> Reproducer:
    cause, starts = shared.findings[0].cause, slices(program, shared)
    with CompilerProcess(shared.dump.backend or "cpu") as process:
        trial = _Trial(process, cause, time.monotonic() + seconds, progress)
        try:
            process.start(seconds)
        except HloscopeError as obstacle:
            return _unconfirmed(next(starts), str(obstacle))
        best = reduce_program(starts, trial)
    if best.share:
        size, share, is_confirmed = f"{best.program.size:,}", f"{best.share:.0%}", best.share >= MOST
        description = f"`repro.hlo` has {size} instructions. Recompiled, `{cause}` holds {share} of its peak."
        notes = () if is_confirmed else (f"The reproducer is unconfirmed: {cause} holds only {share} of its peak.",)
        reproducer = Reproducer(best.program, description, notes, is_confirmed)
    elif trial.last_problem:
        reproducer = _unconfirmed(best.program, f"compiling failed ({trial.last_problem})")
    else:
        reproducer = _unconfirmed(best.program, f"recompiling here did not show {cause}")
    if best.ran_out_of_time:
        late = "The time budget ran out, so the reproducer may be larger than it need be."
        return replace(reproducer, notes=(late, *reproducer.notes))
    return reproducer


def _unconfirmed(program: Program, why: str) -> Reproducer:
    note = f"The reproducer is unconfirmed: {why}. It is the slice around the culprit."
    return Reproducer(program, f"`repro.hlo` is an unconfirmed slice of {program.size:,} instructions.", (note,))


@dataclass
class _Trial:
    """Implements `reduce.Trial`. Ctrl-C ends the search as the deadline does, so the best so far is kept."""

    process: CompilerProcess
    cause: str
    deadline: float
    progress: Progress
    last_problem: str | None = None

    def __call__(self, candidate: Program) -> float:
        if not self._seconds_left():
            raise OutOfTimeError
        try:
            # A compiler that was killed may have left the folder in any state.
            with tempfile.TemporaryDirectory(prefix="hloscope-", ignore_cleanup_errors=True) as folder:
                try:
                    compile(HloSubject(candidate.text(), self.process, self._seconds_left()), into=folder)
                except HloscopeError as problem:
                    self.last_problem = str(problem)
                    return 0.0
                share = _share_of_peak(explain_path(folder), self.cause)
        except KeyboardInterrupt:
            raise OutOfTimeError from None
        self.progress(
            f"tried {candidate.size:,} instructions: {self.cause} holds {share:.0%} of the peak; "
            f"{self._seconds_left():.0f} s left"
        )
        return share

    def _seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)


def _share_of_peak(explanation: Explanation, cause: str) -> float:
    finding = next((finding for finding in explanation.findings if finding.cause == cause), None)
    if finding is None:
        return 0.0
    # A cause that holds no bytes, such as a slow loop, need only be there.
    return finding.bytes / (explanation.peak_bytes or 1) if finding.bytes else 1.0
