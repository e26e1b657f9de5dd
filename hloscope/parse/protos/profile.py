"""Finds the modules in a profile (`XSpace`), which keeps the `HloProto` of each as a statistic of an event."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.parse.protos.schema import decode

_PLANE, _STATISTIC = "/host:metadata", "hlo proto"


def protos_in_profile(data: bytes) -> Iterator[bytes]:
    for plane_data in decode("Profile", data).planes:
        if decode("PlaneName", plane_data).name == _PLANE:
            plane = decode("Plane", plane_data)
            wanted = {entry.id for entry in plane.stat_names if entry.value.name.lower() == _STATISTIC}
            stats = (stat for entry in plane.events for stat in entry.value.stats)
            yield from (stat.data for stat in stats if stat.name_id in wanted and stat.data)
