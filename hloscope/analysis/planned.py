"""What to say of a figure that was planned for an absent device, and of the work that XLA repeats to make it fit."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hloscope.model.dump import Dump
from hloscope.model.record import Record
from hloscope.model.units import MIB, counted, format_bytes

_ERROR_SHARE, _LEAST_ERROR_BYTES = 0.1, 40 * MIB
"""Most plans were this near to a real card's figure. cuBLAS's workspace alone is 28 MiB more there."""
ACCURACY = "within 10% or 40 MiB of a real H100 or H200 on 53 of 55 programs"
# fusion.3.remat, fusion.3.remat2
_REPEATED = re.compile(r"\.remat\d*(?:\.\d+)?$")


def error_bytes(allocated_bytes: int) -> int:
    """Returns how far a real run's need may well be from this planned one."""
    return max(round(_ERROR_SHARE * allocated_bytes), _LEAST_ERROR_BYTES)


def notes_on_plan(dump: Dump, record: Record) -> Iterator[str]:
    if record.target and dump.backend == "gpu":
        yield (
            f"These figures are planned: XLA's own for {record.target}, compiled without the card. They leave out "
            f"autotuning and most library workspace, and were {ACCURACY}."
        )
    elif record.target:
        yield (
            f"These figures are planned: XLA's own for {record.target}, compiled without the device. No real run "
            "has confirmed such a plan."
        )
    if repeated := _repeated_bytes(dump):
        yield (
            f"To get nearer to the device's limit, XLA itself computes {counted(len(repeated), 'value')} again "
            f"({format_bytes(sum(repeated))} in all, named *.remat). That costs time, and another device gets another "
            "plan."
        )


def _repeated_bytes(dump: Dump) -> list[int]:
    allocations = dump.assignment.allocations if dump.assignment else ()
    values = (value for allocation in allocations for value in allocation.values if ".remat" in value.instruction)
    return [value.size_bytes for value in values if _REPEATED.search(value.instruction) and not value.shape.is_tuple]
