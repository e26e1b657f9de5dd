"""The changes that would lower a program's memory, what each costs, and the cheapest set that is enough."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from hloscope.analysis.explanation import Explanation
from hloscope.causes import levers as kinds
from hloscope.causes.catalog import CAUSES
from hloscope.causes.record import Suspect
from hloscope.frameworks.base import TENSORFLOW
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import release, saving, shrink
from hloscope.memory.spans import Span, series
from hloscope.memory.time_model import TimeModel
from hloscope.memory.timeline import Timeline
from hloscope.model.devices import PERCENT_THAT_XLA_USES
from hloscope.model.findings import Finding
from hloscope.model.hlo import Source

_OFFLOAD = (
    "Make the blocks trips of a lax.scan: in an unrolled loop XLA kept the values on the device. Name the values with "
    "jax.ad_checkpoint.checkpoint_name, and checkpoint the body with the policy "
    "save_and_offload_only_these_names(..., offload_src='device', offload_dst='pinned_host')."
)
_HALF = "Run this block in bfloat16 (in Keras, the mixed_bfloat16 policy). This changes the results."
_GRAPH = "Leave out jit_compile=True. The function still runs as a graph, and frees each tensor after its last use."
MEMORY_LIMIT = "memory_limit"
_DEFAULT_SLOP_FACTOR = 95
_MOST_GROUPS = 7
"""Findings whose levers are combined. Every set of them is tried, and there are up to four choices for each."""


@dataclass(frozen=True)
class Lever:
    lever: str
    saving_bytes: int
    """Predicted, for this lever alone. 0 for `memory_limit`, whose saving only compiling can tell."""
    cost: str
    added_seconds: float | None
    """Estimated, for one call. None if it is not estimated."""
    cause: str | None
    sources: tuple[Source, ...]
    how: str
    is_available: bool = True
    changes_results: bool = False


@dataclass(frozen=True)
class Option:
    lever: Lever
    group: int
    """At most one lever of a group can be used."""
    edits: list[Span]


class _Choice(NamedTuple):
    kind: kinds.LeverKind
    edits: list[Span]
    seconds: float | None
    how: str


def weigh_levers(explanation: Explanation, clock: TimeModel | None) -> list[Option]:
    diagnosis = explanation.diagnosis
    return [
        Option(_lever(explanation, finding, choice, clock), group, choice.edits)
        for group, (finding, suspect) in enumerate(zip(diagnosis.findings, diagnosis.suspects, strict=True))
        for choice in _choices(explanation.timeline, finding, suspect, clock)
    ]


def _lever(explanation: Explanation, finding: Finding, choice: _Choice, clock: TimeModel | None) -> Lever:
    obstacle = _why_not_offload(explanation, clock, choice.seconds) if choice.kind is kinds.OFFLOAD else ""
    cost = _cost(choice.seconds, clock)
    return Lever(
        lever=choice.kind.name,
        saving_bytes=saving(explanation.timeline, choice.edits),
        cost=obstacle or (f"{cost}; changes results" if choice.kind.changes_results else cost),
        added_seconds=choice.seconds,
        cause=finding.cause,
        sources=finding.sources[:3],
        how=choice.how,
        is_available=not obstacle,
        changes_results=choice.kind.changes_results,
    )


def graph_mode(explanation: Explanation) -> Lever | None:
    """It replaces the compiled plan, so it combines with no other lever."""
    if explanation.framework.name != TENSORFLOW or explanation.eager is None:
        return None
    need_bytes = explanation.graph_mode_bytes or explanation.eager.summary.worst_peak_bytes
    basis = (
        "measured" if explanation.graph_mode_bytes else "assumes the heaviest eager run; --compare-eager measures it"
    )
    saved_bytes = max((explanation.allocated_bytes or 0) - need_bytes, 0)
    return Lever("graph_mode", saved_bytes, f"loses XLA's speed-up (saving {basis})", None, None, (), _GRAPH)


def memory_limit(explanation: Explanation, budget_bytes: int) -> Lever | None:
    """XLA recomputes values once the temporaries pass a limit: the slop factor's percent of what the pool has free."""
    dump = explanation.dump
    if dump.backend != "gpu" or not dump.device_bytes or not dump.assignment:
        return None
    allocated_bytes, temp_bytes = explanation.timeline.allocated_bytes, dump.assignment.bytes_by_kind()["temporary"]
    fixed_bytes = allocated_bytes - temp_bytes
    pool_bytes = explanation.record.pool_limit_bytes or dump.device_bytes * PERCENT_THAT_XLA_USES // 100
    free_bytes = pool_bytes - fixed_bytes
    if not fixed_bytes < budget_bytes < allocated_bytes or free_bytes <= 0:
        return None
    # Temporaries that are over the limit already have it lowered by the same proportion.
    factor = _DEFAULT_SLOP_FACTOR * (budget_bytes - fixed_bytes) // max(free_bytes, temp_bytes)
    how = (
        f"Add --xla_gpu_memory_limit_slop_factor={factor} to XLA_FLAGS (the default is {_DEFAULT_SLOP_FACTOR}), so "
        "that XLA recomputes values to get within the budget. It may save nothing: compile again to see."
    )
    return Lever(MEMORY_LIMIT, 0, "time not estimated; saving unknown until compiled", None, None, (), how)


def cheapest_enough(explanation: Explanation, options: list[Option], excess_bytes: int) -> tuple[list[Lever], int]:
    """The levers and their joint saving. If no set is enough, the one that saves most."""
    import numpy

    timeline = explanation.timeline
    live = numpy.array(timeline.live_bytes, dtype=float)
    groups: dict[int, list[tuple[Lever, Any]]] = {}
    for option in options:
        if option.lever.is_available and option.group < _MOST_GROUPS:
            change = numpy.array(series(option.edits, len(live)), dtype=float)
            groups.setdefault(option.group, []).append((option.lever, change))
    ranked = []
    for picks in itertools.product(*([None, *group] for group in groups.values())):
        chosen = list(filter(None, picks))
        saved_bytes = max(timeline.peak_bytes - int(sum((change for _, change in chosen), live).max()), 0)
        levers = [lever for lever, _ in chosen]
        ranked.append(((max(excess_bytes - saved_bytes, 0), *_price(levers)), levers, saved_bytes))
    return min(ranked, key=lambda item: item[0])[1:]


def _price(levers: list[Lever]) -> tuple[bool, float, int]:
    """Changed results are the worst cost, then time, then the number of edits."""
    # Without a clock, offloading is still known to be the slowest.
    unclocked = {kinds.OFFLOAD.name: 1.0}
    seconds = sum(lever.added_seconds or unclocked.get(lever.lever, 0.0) for lever in levers)
    return any(lever.changes_results for lever in levers), seconds, len(levers)


def _choices(timeline: Timeline, finding: Finding, suspect: Suspect, clock: TimeModel | None) -> Iterator[_Choice]:
    if kind := suspect.remedy.lever:
        yield _Choice(kind, suspect.edit(), _added_seconds(timeline, kind, suspect, clock), finding.remedy)
    if not CAUSES[finding.cause].values_wait:
        return
    edits = [span for buffer in suspect.buffers for span in _offloaded(timeline, suspect, buffer)]
    yield _Choice(kinds.OFFLOAD, edits, clock.of_offloading(finding.bytes) if clock else None, _OFFLOAD)
    if wide := [buffer for buffer in suspect.buffers if buffer.value.shape.element_type == "f32"]:
        yield _Choice(kinds.HALF_PRECISION, shrink(timeline, wide, 0.5), 0.0, _HALF)


def _added_seconds(
    timeline: Timeline, kind: kinds.LeverKind, suspect: Suspect, clock: TimeModel | None
) -> float | None:
    if kind is kinds.RECOMPUTE and clock:
        return clock.of_steps(_repeated_steps(timeline, suspect))
    return 0.0 if kind.adds_no_time else None


def _repeated_steps(timeline: Timeline, suspect: Suspect) -> set[int]:
    schedule = timeline.schedule
    if all(owner.name in schedule.regions for owner in suspect.instructions):
        return {
            step for owner in suspect.instructions for step in range(schedule.first_step(owner), schedule.step(owner))
        }
    return _steps_to_remake(timeline, set(suspect.buffers))


def _steps_to_remake(timeline: Timeline, saved: set[Buffer]) -> set[int]:
    """A saved value is made again from the nearest values that are kept."""
    steps, pending = set(), list(saved)
    while pending:
        step = pending.pop().start
        if step not in steps:
            steps.add(step)
            pending += [b for b in timeline.flow.inputs.get(step, ()) if b.is_temporary and b not in saved]
    return steps


def _offloaded(timeline: Timeline, suspect: Suspect, buffer: Buffer) -> list[Span]:
    """A stack keeps one trip's slice on the device. Any other value is away during its longest wait."""
    if all(owner.opcode == "while" for owner in suspect.instructions):
        return shrink(timeline, [buffer], 1 / max((*buffer.value.shape.dimensions[:1], 1)))
    moments = [buffer.start, *buffer.uses] if buffer.uses else [buffer.start, buffer.end + 1]
    first, last = max(itertools.pairwise(moments), key=lambda gap: gap[1] - gap[0])
    return release(timeline, buffer, first + 1, last - 1)


def _why_not_offload(explanation: Explanation, clock: TimeModel | None, seconds: float | None) -> str:
    if (clock and seconds is None) or (not clock and explanation.dump.backend == "cpu"):
        return "no use on a CPU, whose memory is the host's"
    if explanation.framework.name == TENSORFLOW:
        return f"{_cost(seconds, clock)}; TensorFlow offers no way to do it under XLA"
    return ""


def _cost(seconds: float | None, clock: TimeModel | None) -> str:
    if seconds is None:
        return "time not estimated"
    if not seconds or clock is None:
        return "no added time"
    return f"+{1000 * seconds:,.1f} ms, {1 + seconds / clock.total_seconds:.2f} times as slow (estimated)"
