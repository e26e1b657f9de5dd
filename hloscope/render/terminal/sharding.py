"""The words for a sharded program's section of the terminal form."""

from __future__ import annotations

from hloscope.model.sharding import ShardedArguments, Sharding
from hloscope.model.units import format_bytes
from hloscope.render.words import times_shape

_LEAST_SHARE_SHOWN = 0.005  # of the peak; counters and biases would crowd out the rest


def heading(sharding: Sharding) -> str:
    mesh = ", ".join(f"{name}={size}" for name, size in sharding.mesh.items())
    return f"On each of {sharding.devices} devices" + (f" (mesh {mesh})" if mesh else "")


def argument_rows(sharding: Sharding, peak_bytes: int) -> list[tuple[str, str, str, str]]:
    return [
        (
            format_bytes(group.bytes),
            times_shape(group.count, group.shape),
            _placement(group, sharding.devices),
            group.name + (", ..." if group.count > 1 else ""),
        )
        for group in sharding.arguments
        if group.bytes >= _LEAST_SHARE_SHOWN * peak_bytes
    ]


def totals(sharding: Sharding) -> str:
    sizes = {
        "replicated": sharding.replicated_bytes,
        "gathered": sharding.gathered_bytes,
        "not yet reduced": sharding.unreduced_bytes,
    }
    known = ", ".join(f"{format_bytes(size)} {what}" for what, size in sizes.items() if size is not None)
    unknown = " The dump does not show how the arguments are split." if sharding.replicated_bytes is None else ""
    return f"At the peak: {known}.{unknown}"


def _placement(group: ShardedArguments, devices: int) -> str:
    if group.copies == devices:
        return "replicated"
    return (group.spec or f"shards of {group.shard_shape}") + (f", {group.copies} copies" if group.copies > 1 else "")
