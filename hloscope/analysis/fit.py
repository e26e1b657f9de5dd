"""Does a program fit a budget, and if not, what would make it?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hloscope.analysis.batches.model import MAX_BATCH, BatchModel, batch_sizes
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.footprint import limit_setting
from hloscope.analysis.levers import Lever, cheapest_enough, graph_mode, memory_limit, weigh_levers
from hloscope.analysis.planned import error_bytes, notes_on_plan
from hloscope.analysis.shrinkable import pointer_to_shrink
from hloscope.memory.time_model import TimeModel
from hloscope.model.devices import Device, find_device
from hloscope.model.dump import Dump
from hloscope.model.units import format_bytes


@dataclass(frozen=True)
class FitAnswer:
    module: str
    budget_bytes: int
    allocated_bytes: int
    fits: bool | None
    """None if what is counted fits, but the program needs more than that."""
    spare_bytes: int
    """Negative if it does not fit."""
    levers: tuple[Lever, ...]
    """All that were weighed."""
    plan: tuple[Lever, ...]
    """The cheapest levers that together are enough. Empty if it fits, or if no set is enough."""
    planned_bytes: int
    """The predicted need with the plan, or the least that any set of levers reaches."""
    device: str | None
    step_seconds: float | None
    """Estimated."""
    memory_limit_setting: str | None
    notes: tuple[str, ...]
    batch: int | None = None
    max_batch: int | None = None
    max_batch_kind: str | None = None
    """Either "estimated" from dumps, or "compiled"."""
    target: str | None = None
    """The absent device that the figures were planned for."""
    is_within_error: bool = False
    """Whether a planned figure is so near to the budget that a real run may get the other verdict."""

    def __setstate__(self, state: dict[str, object]) -> None:
        """An older pickle lacks the newer fields."""
        vars(self).update({"target": None, "is_within_error": False} | state)


def fit_one(explanation: Explanation, budget_bytes: int, device: Device | None) -> FitAnswer:
    """`device` is the one that the user named, if any."""
    dump, allocated_bytes = explanation.dump, explanation.timeline.allocated_bytes
    timed_on = device or dump.device_figures or find_device(dump.device or dump.backend or "")
    clock = TimeModel(explanation.timeline, timed_on) if timed_on else None
    levers, plan, planned_bytes = _plan(explanation, clock, budget_bytes)
    is_reached = planned_bytes <= budget_bytes
    return FitAnswer(
        module=dump.name,
        budget_bytes=budget_bytes,
        allocated_bytes=allocated_bytes,
        fits=fits_budget(explanation, budget_bytes),
        spare_bytes=budget_bytes - allocated_bytes,
        levers=tuple(levers),
        plan=tuple(plan) if is_reached else (),
        planned_bytes=planned_bytes,
        device=timed_on.name if timed_on else None,
        step_seconds=clock.total_seconds if clock else None,
        memory_limit_setting=_limit_setting(explanation, planned_bytes, device, timed_on) if is_reached else None,
        notes=(
            *what_is_not_counted(explanation),
            *notes_on_plan(dump, explanation.record),
            *_caveats(dump, budget_bytes, device, timed_on),
            *_pointer(explanation, budget_bytes),
        ),
        target=explanation.record.target,
        is_within_error=is_within_error(explanation, budget_bytes),
    )


def _pointer(explanation: Explanation, budget_bytes: int) -> Iterator[str]:
    if explanation.timeline.allocated_bytes > budget_bytes and (pointer := pointer_to_shrink(explanation)):
        yield pointer


def is_within_error(explanation: Explanation, budget_bytes: int) -> bool:
    allocated_bytes = explanation.timeline.allocated_bytes
    return bool(explanation.record.target) and abs(budget_bytes - allocated_bytes) <= error_bytes(allocated_bytes)


def _plan(explanation: Explanation, clock: TimeModel | None, budget_bytes: int) -> tuple[list[Lever], list[Lever], int]:
    """Every lever, the cheapest that together are enough, and the need with those."""
    options = weigh_levers(explanation, clock)
    levers = [option.lever for option in options]
    if without_xla := graph_mode(explanation):
        levers.append(without_xla)
    if lower_limit := memory_limit(explanation, budget_bytes):
        levers.append(lower_limit)
    allocated_bytes = explanation.timeline.allocated_bytes
    if allocated_bytes <= budget_bytes:
        return levers, [], allocated_bytes
    plan, saved_bytes = cheapest_enough(explanation, options, allocated_bytes - budget_bytes)
    if allocated_bytes - saved_bytes > budget_bytes and without_xla and without_xla.saving_bytes > saved_bytes:
        plan, saved_bytes = [without_xla], without_xla.saving_bytes
    return levers, plan, allocated_bytes - saved_bytes


def _limit_setting(
    explanation: Explanation, need_bytes: int, named: Device | None, timed_on: Device | None
) -> str | None:
    """Only a GPU can be shared."""
    dump = explanation.dump
    if dump.backend != "gpu" and not (timed_on and timed_on.is_gpu):
        return None
    card_bytes = (named and named.memory_bytes) or _card_bytes(explanation)
    return limit_setting(need_bytes, card_bytes, explanation.framework.name, explanation.pool)


def _card_bytes(explanation: Explanation) -> int | None:
    """The size in a planned dump's spec stands for the pool, so the card's is the table's."""
    if not explanation.record.target:
        return explanation.dump.device_bytes
    listed = find_device(explanation.dump.device or "")
    return listed.memory_bytes if listed else None


def _caveats(dump: Dump, budget_bytes: int, named: Device | None, timed_on: Device | None) -> Iterator[str]:
    if named and dump.backend == "cpu" and named.name != "cpu":
        yield "This dump was compiled for a CPU, whose plan does not predict another device's."
    if timed_on is None:
        yield "The dump's device is not in the table, so times are not estimated. Name one with --device."
    argument_bytes = dump.assignment.bytes_by_kind()["argument"] if dump.assignment else 0
    if budget_bytes < argument_bytes:
        yield (
            f"The arguments alone take {format_bytes(argument_bytes)}, more than the budget, so no lever can make it "
            "fit. Use a smaller batch or model, or shard it over more devices."
        )


def fits_budget(explanation: Explanation, budget_bytes: int) -> bool | None:
    is_within_budget = explanation.timeline.allocated_bytes <= budget_bytes
    return None if is_within_budget and what_is_not_counted(explanation) else is_within_budget


def what_is_not_counted(explanation: Explanation) -> list[str]:
    notes = list(filter(None, [explanation.split_step, explanation.doubt_about_run]))
    for color, size_bytes in explanation.unknown_spaces.items():
        notes.append(f"{format_bytes(size_bytes)} lie in memory space {color}, which may be on the device too.")
    return notes


def fit_dumps(explanations: Sequence[Explanation], budget_bytes: int, device: Device | None) -> FitAnswer:
    """With several batch sizes, the verdict and the levers are for the largest."""
    if len(explanations) == 1:
        answer = fit_one(explanations[0], budget_bytes, device)
        return replace(
            answer, notes=(*answer.notes, "One dump cannot tell the largest batch: add one at another batch size.")
        )
    by_batch = dict(zip(batch_sizes(explanations), explanations, strict=True))
    sizes = sorted(by_batch)
    over = [size for size in sizes if by_batch[size].timeline.allocated_bytes > budget_bytes]
    under = [size for size in sizes if size not in over]
    # The dump nearest to the answer has the most similar schedule.
    nearest = max(sizes.index(over[0]) if over else len(sizes) - 1, 1)
    small, large = sizes[nearest - 1 : nearest + 1]
    estimate = BatchModel(by_batch[small], small, by_batch[large], large).largest_batch(budget_bytes)
    answer = fit_one(by_batch[sizes[-1]], budget_bytes, device)
    if estimate >= MAX_BATCH:
        return replace(answer, batch=sizes[-1], notes=(*answer.notes, "No buffer grows with the batch."))
    estimate = max(min([estimate, *(size - 1 for size in over)]), max(under, default=0))
    return replace(answer, batch=sizes[-1], max_batch=estimate, max_batch_kind="estimated")
