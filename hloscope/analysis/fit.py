"""Does a program fit a budget, and if not, what would make it?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hloscope.analysis.added_work import timing_device
from hloscope.analysis.batches.model import MAX_BATCH, BatchModel, batch_sizes
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.footprint import limit_setting
from hloscope.analysis.levers import Lever, cheapest_enough, graph_mode, memory_limit, weigh_levers
from hloscope.analysis.planned import error_bytes, notes_on_plan
from hloscope.analysis.shrinkable import pointer_to_shrink
from hloscope.memory.time_model import TimeModel
from hloscope.model.devices import Device, find_device
from hloscope.model.units import format_bytes


@dataclass(frozen=True)
class FitAnswer:
    module: str
    budget_bytes: int
    allocated_bytes: int
    fits: bool | None
    """This is None if what is counted fits, but the program needs more than that."""
    spare_bytes: int
    """The spare bytes are negative if the program does not fit."""
    levers: tuple[Lever, ...]
    plan: tuple[Lever, ...]
    """These are the cheapest levers that together are enough. There are none if it fits, or if no set is enough."""
    planned_bytes: int
    """This is the predicted need with the plan, or the least that any set of levers reaches."""
    device: str | None
    step_seconds: float | None
    """The time of one call is estimated, not measured."""
    memory_limit_setting: str | None
    notes: tuple[str, ...]
    batch: int | None = None
    max_batch: int | None = None
    max_batch_kind: str | None = None
    """The largest batch was either "estimated" from dumps, or "compiled"."""
    target: str | None = None
    """This names the absent device that the figures were planned for."""
    is_within_error: bool = False
    """This tells whether a planned figure is so near to the budget that a real run may get the other verdict."""


def fit_one(explanation: Explanation, budget_bytes: int, device: Device | None) -> FitAnswer:
    """Judges one module against the budget. `device` is the one that the user named for times, if any."""
    dump, allocated_bytes = explanation.dump, explanation.timeline.allocated_bytes
    timed_on = device or dump.device_figures or find_device(dump.device or dump.backend or "")
    clock = TimeModel(explanation.timeline, timed_on or timing_device(dump))
    options = list(weigh_levers(explanation, clock, is_stand_in=timed_on is None))
    without_xla = graph_mode(explanation)
    levers = filter(None, [*(option.lever for option in options), without_xla, memory_limit(explanation, budget_bytes)])

    excess_bytes = allocated_bytes - budget_bytes
    plan, saved_bytes = cheapest_enough(explanation, options, excess_bytes) if excess_bytes > 0 else ([], 0)
    if without_xla and saved_bytes < min(excess_bytes, without_xla.saving_bytes):
        plan, saved_bytes = [without_xla], without_xla.saving_bytes
    planned_bytes = allocated_bytes - saved_bytes

    setting = None
    if planned_bytes <= budget_bytes and (dump.backend == "gpu" or (timed_on and timed_on.is_gpu)):
        card_bytes = dump.device_bytes
        if explanation.record.target:  # the size in a planned dump's spec stands for the pool, not the card
            card_bytes = listed.memory_bytes if (listed := find_device(dump.device or "")) else None
        card_bytes = (device and device.memory_bytes) or card_bytes
        setting = limit_setting(planned_bytes, card_bytes, explanation.framework.name, explanation.pool)

    notes = [*what_is_not_counted(explanation), *notes_on_plan(dump, explanation.record)]
    if device and dump.backend == "cpu" and device.name != "cpu":
        notes.append("This dump was compiled for a CPU, whose plan does not predict another device's.")
    if timed_on is None:
        notes.append("The dump's device is not in the table, so times are not estimated. Name one with --device.")
    if dump.assignment and budget_bytes < (argument_bytes := dump.assignment.bytes_by_kind()["argument"]):
        notes.append(
            f"The arguments alone take {format_bytes(argument_bytes)}, more than the budget, so no lever can make it "
            "fit. Use a smaller batch or model, or shard it over more devices."
        )
    if excess_bytes > 0 and (pointer := pointer_to_shrink(explanation)):
        notes.append(pointer)
    return FitAnswer(
        module=dump.name,
        budget_bytes=budget_bytes,
        allocated_bytes=allocated_bytes,
        fits=fits_budget(explanation, budget_bytes),
        spare_bytes=-excess_bytes,
        levers=tuple(levers),
        plan=tuple(plan) if planned_bytes <= budget_bytes else (),
        planned_bytes=planned_bytes,
        device=timed_on.name if timed_on else None,
        step_seconds=clock.total_seconds if timed_on else None,
        memory_limit_setting=setting,
        notes=tuple(notes),
        target=explanation.record.target,
        is_within_error=is_within_error(explanation, budget_bytes),
    )


def is_within_error(explanation: Explanation, budget_bytes: int) -> bool:
    allocated_bytes = explanation.timeline.allocated_bytes
    return bool(explanation.record.target) and abs(budget_bytes - allocated_bytes) <= error_bytes(allocated_bytes)


def fits_budget(explanation: Explanation, budget_bytes: int) -> bool | None:
    is_within_budget = explanation.timeline.allocated_bytes <= budget_bytes
    return None if is_within_budget and what_is_not_counted(explanation) else is_within_budget


def what_is_not_counted(explanation: Explanation) -> list[str]:
    notes = list(filter(None, [explanation.split_step, explanation.doubt_about_run]))
    for color, size_bytes in explanation.unknown_spaces.items():
        notes.append(f"{format_bytes(size_bytes)} lie in memory space {color}, which may be on the device too.")
    return notes


def fit_dumps(explanations: Sequence[Explanation], budget_bytes: int, device: Device | None) -> FitAnswer:
    """Judges one program from its dumps. With several batch sizes, the verdict and the levers are for the largest.

    The largest batch is estimated from the two sizes nearest to it, and kept within what the dumps prove. If 8 fits and
    32 does not, the answer lies between 8 and 31, whatever the model says.
    """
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
