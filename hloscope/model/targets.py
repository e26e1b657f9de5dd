"""A device that is not at hand, and that a program is compiled for."""

from __future__ import annotations

from dataclasses import dataclass

from hloscope.model.devices import Device


@dataclass(frozen=True)
class Target:
    name: str
    """As the user gave it, such as "h100x8". It is what outputs show and hloscope.json stores."""
    backend: str
    """Either "gpu" or "tpu"."""
    count: int
    """How many devices. At least 1."""
    spec: str
    """For a GPU, the text of a GpuTargetConfigProto. For a TPU, the name of a topology, such as "v5e:2x4".

    A GPU's `device_memory_size` is set so that XLA's limit comes out as `pool_bytes`. Do not scale it again.
    """
    pool_bytes: int
    """What a real run could use of one device's memory."""
    device: Device | None
    """None for a GPU's own spec that is not in the table."""
    has_count: bool = True
    """False if the name gives no count, as in "h100": `count` is then 1, and a sharded program may take its own."""
    card_bytes: int | None = None
    """A GPU's whole memory, of which the pool is a share."""
