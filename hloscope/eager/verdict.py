"""Decides whether compiling is to blame for a program's memory."""

from __future__ import annotations

from functools import partial

from hloscope.model.eager import Eager
from hloscope.model.units import MIB

INFLATION = 1.5
"""Below this ratio, the estimate's own error could explain the gap."""
ESTIMATE_ERROR = 1 / 3
"""The estimate usually errs by less than this share of the measured peak, as docs/method.md shows."""
_LEAST_GAP_BYTES = MIB
"""Counters and pointer tables make a tiny program many times its eager size, and nobody is short of that memory."""


def verdict(allocated_bytes: int, eager: Eager) -> str:
    is_far_above = partial(_is_far_above, allocated_bytes)
    if eager.out_of_memory:  # its true need is unknown, but it does not fit either
        finished = [step.peak_bytes for step in eager.steps if not step.out_of_memory]
        return "depends" if any(map(is_far_above, finished)) else "not_inflated"
    if is_far_above(eager.worst_peak_bytes):
        return "inflated"
    return "depends" if is_far_above(eager.peak_bytes) else "not_inflated"


def is_within_error(allocated_bytes: int, eager: Eager) -> bool:
    """Says whether compiling would be blamed, or cleared, if the estimate were off by its usual error."""
    if eager.kind != "estimated":
        return False
    least_bytes, most_bytes = eager.peak_bytes / (1 + ESTIMATE_ERROR), eager.peak_bytes / (1 - ESTIMATE_ERROR)
    return _is_far_above(allocated_bytes, least_bytes) and not _is_far_above(allocated_bytes, most_bytes)


def _is_far_above(allocated_bytes: int, eager_bytes: float) -> bool:
    return allocated_bytes > INFLATION * eager_bytes and allocated_bytes - eager_bytes >= _LEAST_GAP_BYTES
