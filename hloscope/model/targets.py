"""A device that is not at hand, and that a program is compiled for."""

from __future__ import annotations

from dataclasses import dataclass

from hloscope.model.devices import Device


@dataclass(frozen=True)
class Target:
    name: str
    """The name is as the user gave it, such as "h100x8". Outputs show it, and hloscope.json stores it."""
    backend: str
    """The backend is either "gpu" or "tpu"."""
    count: int
    """The target has this many devices, and at least one."""
    spec: str
    """A GPU's spec is the text of a GpuTargetConfigProto. A TPU's is the name of a topology, such as "v5e:2x4".

    A GPU's `device_memory_size` is set so that XLA's limit comes out as `pool_bytes`. Do not scale it again.
    """
    pool_bytes: int
    """A real run could use this much of one device's memory."""
    device: Device | None
    """The device is None for a GPU's own spec that is not in the table."""
    has_count: bool = True
    """If the name gives no count, as in "h100", `count` is 1, and a sharded program may take its own."""
    card_bytes: int | None = None
    """This is a GPU's whole memory, of which the pool is a share."""
