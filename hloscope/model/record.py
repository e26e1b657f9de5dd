"""What a capture knows beyond XLA's own files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from hloscope.model.eager import EagerSide


class Ending(Enum):
    """How a captured command or block ended."""

    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"
    UNFINISHED = "unfinished"
    """It still runs, or was killed together with hloscope."""
    OUT_OF_MEMORY_HERE = "out_of_memory_here"
    """It failed in this very module, which is therefore the one to judge."""


@dataclass(frozen=True)
class GpuReading:
    card: str
    total_bytes: int
    driver_bytes: int
    is_whole_card: bool
    """The driver's figure includes other processes, since it does not list this one."""
    pool_bytes: int | None
    limit_bytes: int | None
    in_use_bytes: int


@dataclass(frozen=True)
class Record:
    versions: Mapping[str, str] = field(default_factory=dict)
    function: str | None = None
    """The function that was measured, without the prefix that XLA's module has."""
    eager: tuple[tuple[tuple[str, ...], EagerSide], ...] = ()
    """For each set of argument shapes."""
    graph_mode_bytes: int | None = None
    gpu: GpuReading | None = None
    limit_bytes: int | None = None
    quotes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """Text of the source lines, by file and line."""
    notes: tuple[str, ...] = ()
    replicas: int = 1
    """How many replicas of a TensorFlow distribution strategy each ran this plan, in the one process."""
    argument_names: Mapping[int, str] = field(default_factory=dict)
    """By parameter number, where the process knew better names than the dump has, as for TensorFlow's variables."""
    target: str | None = None
    """The name of the absent device that the module was compiled for. Its figures are then planned, not read."""
    pool_settings: Mapping[str, str] | None = None
    """The variables and XLA flags that size JAX's pool, as the process had them. None if they were not recorded."""
    ending: Ending | None = None
    """None if the module comes from no captured run, as after `analyze`."""
    loops: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """By file and line, for the lines that a remedy depends on: the line of the Python loop around it, or 0."""

    @property
    def pool_limit_bytes(self) -> int | None:
        """The pool's size when the dump was captured."""
        return self.limit_bytes or (self.gpu.limit_bytes if self.gpu else None)
