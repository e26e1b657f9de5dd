"""What a capture knows beyond XLA's own files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from hloscope.model.eager import EagerSide
from hloscope.model.resident import Residency


class Ending(Enum):
    """How a captured command or block ended."""

    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"
    UNFINISHED = "unfinished"
    """The command still runs, or was killed together with hloscope."""
    OUT_OF_MEMORY_HERE = "out_of_memory_here"
    """The command failed in this very module, which is therefore the one to judge."""


@dataclass(frozen=True)
class GpuReading:
    card: str
    total_bytes: int
    driver_bytes: int
    is_whole_card: bool
    """If this is true, the driver does not list this process, so its figure includes the others on the card."""
    pool_bytes: int | None
    limit_bytes: int | None
    in_use_bytes: int


@dataclass(frozen=True)
class Record:
    versions: Mapping[str, str] = field(default_factory=dict)
    function: str | None = None
    """This names the function that was measured, without the prefix that XLA's module has."""
    eager: tuple[tuple[tuple[str, ...], EagerSide], ...] = ()
    """Each set of argument shapes has its own measurement."""
    graph_mode_bytes: int | None = None
    gpu: GpuReading | None = None
    limit_bytes: int | None = None
    quotes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """These are the texts of source lines, by file and line."""
    notes: tuple[str, ...] = ()
    replicas: int = 1
    """This many replicas of a TensorFlow distribution strategy each ran the plan, in the one process."""
    argument_names: Mapping[int, str] = field(default_factory=dict)
    """These name parameters by number, where the process knew better than the dump, as for TensorFlow's variables."""
    target: str | None = None
    """This names the absent device that the module was compiled for. Its figures are then planned, not read."""
    pool_settings: Mapping[str, str] | None = None
    """These variables and XLA flags sized JAX's pool in the process. This is None if they were not recorded."""
    ending: Ending | None = None
    """The ending is None if the module comes from no captured run, as after `analyze`."""
    loops: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """Each line that a remedy depends on is mapped, under its file, to the line of the Python loop around it, or to 0.
    """
    resident: Residency | None = None

    @property
    def pool_limit_bytes(self) -> int | None:
        return self.limit_bytes or (self.gpu.limit_bytes if self.gpu else None)
