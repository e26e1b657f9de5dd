"""Accounts for the gap between the driver's figure, which nvidia-smi shows, and the program's plan."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.pool import Pool
from hloscope.model.assignment import Assignment
from hloscope.model.record import GpuReading
from hloscope.model.units import MIB

HEADROOM = 1.1
"""A pool needs this multiple of the plan, since it rounds and fragments, and autotuning borrows from it."""
_SPARE_BYTES = 256 * MIB
"""A small program's headroom alone would not hold autotuning's scratch, so this much is added."""
_LARGEST_FRACTION = 0.98
"""The driver's context needs the rest of the card. Headroom gives way to it, but the need itself does not."""
_PREALLOCATED_SHARE = 0.5
"""A pool that has taken more than this share of its limit, and is mostly unused, did not grow on demand."""


@dataclass(frozen=True)
class Footprint:
    """The driver's figure is the sum of the context, the unused pool, other arrays and the plan.

    `unused_bytes` is negative if the pool cannot hold the plan.
    """

    card: str
    driver_bytes: int
    is_whole_card: bool
    context_bytes: int | None
    """The context is None where the framework hides its pool's size, and `unused_bytes` then includes it."""
    unused_bytes: int
    other_arrays_bytes: int
    plan_bytes: int
    workspace_bytes: int
    is_preallocated: bool
    setting: str


def account(
    reading: GpuReading,
    assignment: Assignment,
    workspace_bytes: int,
    framework: str | None,
    pool: Pool,
) -> Footprint:
    kinds, plan_bytes = assignment.bytes_by_kind(), assignment.allocated_bytes
    # The reading is taken between calls, when only the program's arguments and outputs can be alive.
    other_bytes = max(reading.in_use_bytes - kinds["argument"] - kinds["output"], 0)
    pool_bytes = reading.driver_bytes if reading.pool_bytes is None else min(reading.pool_bytes, reading.driver_bytes)
    unused_bytes = pool_bytes - other_bytes - plan_bytes
    is_mostly_unused = unused_bytes > reading.driver_bytes - unused_bytes
    limit_bytes = reading.limit_bytes or reading.total_bytes
    return Footprint(
        reading.card,
        reading.driver_bytes,
        reading.is_whole_card,
        None if reading.pool_bytes is None else reading.driver_bytes - pool_bytes,
        unused_bytes,
        other_bytes,
        plan_bytes,
        workspace_bytes,
        is_preallocated=is_mostly_unused and pool_bytes > _PREALLOCATED_SHARE * limit_bytes,
        setting=limit_setting(plan_bytes + other_bytes, reading.total_bytes, framework, pool),
    )


def limit_setting(need_bytes: int, card_bytes: int | None, framework: str | None, pool: Pool) -> str:
    """Returns the setting that gives a job what it needs, and leaves the rest of its card to others."""
    limit_bytes = int(need_bytes * HEADROOM) + _SPARE_BYTES
    limit_mib = math.ceil(limit_bytes / MIB)
    for_tensorflow = (
        "tf.config.set_logical_device_configuration(gpu, "
        f"[tf.config.LogicalDeviceConfiguration(memory_limit={limit_mib})])"
    )
    if card_bytes:
        rounded_up = math.ceil(1000 * limit_bytes / card_bytes) / 1000
        largest = max(_LARGEST_FRACTION, math.ceil(1000 * need_bytes / card_bytes) / 1000)
        fraction = f"{min(rounded_up, largest, 1):.3f}"
    else:
        fraction = f"<{limit_mib:,} MiB divided by the card's memory>"
    for_jax = pool.fraction_advice(fraction)
    return {JAX: for_jax, TENSORFLOW: for_tensorflow}.get(framework or "", f"{for_jax}, or {for_tensorflow}")
