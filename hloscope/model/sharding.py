"""How a sharded program's arrays lie on its devices."""

from __future__ import annotations

from dataclasses import dataclass

Axes = tuple[tuple[str, ...], ...]
"""Each dimension of an array has the names of the mesh axes that split it."""


@dataclass(frozen=True)
class ShardedArguments:
    """Arguments that have the same root name, shape and sharding."""

    name: str
    """The group has the name of its first argument."""
    count: int
    shape: str
    """This is the shape of the whole array."""
    shard_shape: str
    spec: str | None
    """The spec reads like "P('data', None)", and is None if the dump does not name the mesh's axes."""
    copies: int
    """This many devices hold each shard."""
    bytes: int
    """This is what the whole group takes on one device."""


@dataclass(frozen=True)
class Sharding:
    """Describes what one device of a sharded program holds at the peak."""

    devices: int
    mesh: dict[str, int]
    """The mesh is empty if the dump does not name the axes."""
    arguments: tuple[ShardedArguments, ...]
    """The largest group comes first."""
    replicated_bytes: int | None
    """These arguments are whole on every device.

    It takes the unoptimised module to tell, and without it this is None.
    """
    gathered_bytes: int
    unreduced_bytes: int
    """These are partial sums that wait for an all-reduce or a reduce-scatter."""


def spec_text(axes: Axes) -> str:
    """Writes the axes as JAX's PartitionSpec is written."""
    if not any(axes):
        return "P()"
    return "P(" + ", ".join(repr(names if names[1:] else names[0]) if names else "None" for names in axes) + ")"
