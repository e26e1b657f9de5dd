"""The changes that would lower a program's memory, what each costs, and the cheapest set that is enough."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
SLOP_FACTOR, DEFAULT_SLOP_PERCENT = "xla_gpu_memory_limit_slop_factor", 95
_MOST_GROUPS = 7
"""The levers of only this many findings are combined, since every set is tried, with up to four choices for each."""


@dataclass(frozen=True)
class Lever:
    lever: str
    saving_bytes: int
    """The saving is predicted for this lever alone.

    It is 0 for `memory_limit`, whose saving only compiling can tell.
    """
    cost: str
    added_seconds: float | None
    """The added time is an estimate for one call, or None if there is none."""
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
    seconds: float
    """Sets of levers are ranked by this time, which may be that of a stand-in for an unknown device."""


def weigh_levers(explanation: Explanation, clock: TimeModel, *, is_stand_in: bool) -> Iterator[Option]:
    """Yields every lever of every finding. The times of a clock that `is_stand_in` rank levers, but are not shown."""
    diagnosis, timeline = explanation.diagnosis, explanation.timeline
    for group, (finding, suspect) in enumerate(zip(diagnosis.findings, diagnosis.suspects, strict=True)):
        for kind, edits, seconds, how in _choices(timeline, finding, suspect, clock):
            shown = None if is_stand_in and kind in (kinds.RECOMPUTE, kinds.OFFLOAD) else seconds
            cost, is_available = "time not estimated" if shown is None else "no added time", True
            if shown:
                cost = f"+{1000 * shown:,.1f} ms, {1 + shown / clock.total_seconds:.2f} times as slow (estimated)"
            if kind is kinds.OFFLOAD and seconds is None:
                cost, is_available = "no use on a CPU, whose memory is the host's", False
            elif kind is kinds.OFFLOAD and explanation.framework.name == TENSORFLOW:
                cost, is_available = f"{cost}; TensorFlow offers no way to do it under XLA", False
            elif kind.changes_results:
                cost += "; changes results"
            saved, sources = saving(timeline, edits), finding.sources[:3]
            lever = Lever(
                kind.name, saved, cost, shown, finding.cause, sources, how, is_available, kind.changes_results
            )
            yield Option(lever, group, edits, seconds or 0.0)


def graph_mode(explanation: Explanation) -> Lever | None:
    """Offers TensorFlow's graph mode without XLA, which replaces the plan and so combines with no other lever."""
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
    factor = DEFAULT_SLOP_PERCENT * (budget_bytes - fixed_bytes) // max(free_bytes, temp_bytes)
    how = (
        f"Add --{SLOP_FACTOR}={factor} to XLA_FLAGS (the default is {DEFAULT_SLOP_PERCENT}), so "
        "that XLA recomputes values to get within the budget. It may save nothing: compile again to see."
    )
    return Lever(MEMORY_LIMIT, 0, "time not estimated; saving unknown until compiled", None, None, (), how)


def cheapest_enough(explanation: Explanation, options: list[Option], excess_bytes: int) -> tuple[list[Lever], int]:
    """Returns the cheapest set of levers that saves `excess_bytes`, or else the one that saves most, and its saving.

    Savings do not add, so the timeline is replayed with each set. If two steps hold 10 and 9 GiB, a lever that takes
    4 GiB from the first saves only 1 GiB, and so does nothing for a budget of 8 GiB unless another lowers the second.
    """
    import numpy

    timeline = explanation.timeline
    live = numpy.array(timeline.live_bytes, dtype=float)
    groups: dict[int, list[tuple[Option, Any]]] = {}
    for option in options:
        if option.lever.is_available and option.group < _MOST_GROUPS:
            change = numpy.array(series(option.edits, len(live)), dtype=float)
            groups.setdefault(option.group, []).append((option, change))
    ranked = []
    for picks in itertools.product(*([None, *group] for group in groups.values())):
        chosen = list(filter(None, picks))
        saved_bytes = max(timeline.peak_bytes - int(sum((change for _, change in chosen), live).max()), 0)
        levers = [option.lever for option, _ in chosen]
        # Changed results are the worst cost, then time, then the number of edits.
        price = any(lever.changes_results for lever in levers), sum(option.seconds for option, _ in chosen), len(levers)
        ranked.append(((max(excess_bytes - saved_bytes, 0), price), levers, saved_bytes))
    return min(ranked, key=lambda item: item[0])[1:]


def _choices(
    timeline: Timeline, finding: Finding, suspect: Suspect, clock: TimeModel
) -> Iterator[tuple[kinds.LeverKind, list[Span], float | None, str]]:
    """Yields each lever's kind, its edit of the timeline, the seconds that it adds, and how the user applies it."""
    if (kind := suspect.remedy.lever) is kinds.RECOMPUTE:
        yield kind, suspect.edit(), clock.of_steps(_repeated_steps(timeline, suspect)), finding.remedy
    elif kind:
        yield kind, suspect.edit(), 0.0 if kind.adds_no_time else None, finding.remedy
    if CAUSES[finding.cause].values_wait:
        edits = [span for buffer in suspect.buffers for span in _offloaded(timeline, suspect, buffer)]
        yield kinds.OFFLOAD, edits, clock.of_offloading(finding.bytes), _OFFLOAD
        if wide := [buffer for buffer in suspect.buffers if buffer.value.shape.element_type == "f32"]:
            yield kinds.HALF_PRECISION, shrink(timeline, wide, 0.5), 0.0, _HALF


def _repeated_steps(timeline: Timeline, suspect: Suspect) -> set[int]:
    schedule = timeline.schedule
    if all(owner.name in schedule.regions for owner in suspect.instructions):
        return {
            step for owner in suspect.instructions for step in range(schedule.first_step(owner), schedule.step(owner))
        }
    saved = set(suspect.buffers)
    # A saved value is made again from the nearest values that are kept.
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
