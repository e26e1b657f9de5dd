"""Estimates how much longer an edited program takes than the original. Nothing here is measured."""

from __future__ import annotations

from hloscope.analysis.explanation import Explanation
from hloscope.memory.time_model import TimeModel
from hloscope.model.devices import Device, device_named, find_device
from hloscope.model.dump import Dump

_STAND_INS = {"cpu": "cpu", "tpu": "tpu-v5e", "gpu": "h100"}
"""These stand in for a device that is not in the table. A ratio of two times depends little on the card."""


def timing_device(dump: Dump) -> Device:
    known = dump.device_figures or find_device(dump.device or "")
    return known or device_named(_STAND_INS.get(dump.backend or "", _STAND_INS["gpu"]))


def estimated_seconds(explanation: Explanation, device: Device) -> float | None:
    """Estimates one call. Gives None if a loop's trips are unknown, since its share of the time is then unknown too."""
    schedule = explanation.timeline.schedule
    owners = (regions[0].owner for regions in schedule.regions.values())
    if any(owner.opcode == "while" and schedule.trips(owner) is None for owner in owners):
        return None
    return TimeModel(explanation.timeline, device).total_seconds


def added_work(before_seconds: float | None, after_seconds: float | None) -> float | None:
    """Gives the added time as a share of the original's. It is negative if the edit saves memory traffic."""
    return after_seconds / before_seconds - 1 if before_seconds and after_seconds is not None else None
