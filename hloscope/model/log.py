"""What an out-of-memory log states."""

from __future__ import annotations

from dataclasses import dataclass, field

from hloscope.model.hlo import Source


@dataclass(frozen=True)
class LogBuffer:
    """One entry of a log's list. The entries need not be live together."""

    bytes: int
    shape: str
    source: Source | None = None
    op_name: str = ""
    unpadded_bytes: int | None = None
    is_argument: bool = False


@dataclass
class Incident:
    """The facts about one failure, gathered from all its printings. Sizes may have been printed rounded."""

    requested_bytes: int | None = None
    rounding_bytes: int = 0
    """How far the true request may be from `requested_bytes`."""
    module: str | None = None
    marks: set[str] = field(default_factory=set)
    """The forms seen: autotuning, driver, refused, tensor, tpu_compile, tpu_run, cut."""
    sizes: dict[str, int] = field(default_factory=dict)
    """limit, in_use, free, reservable, largest_free, reduced_to, and the plan's parameter, output, temp and total."""
    bar: str = ""
    memory_space: str = ""
    buffers: list[LogBuffer] = field(default_factory=list)
    holders: dict[str, int] = field(default_factory=dict)
    """Bytes in use, by the executable that made them."""
    frames: list[Source] = field(default_factory=list)
    """Of the traceback, outermost first."""


@dataclass
class Hint:
    """A warning, with how often it appeared and the size that its last printing gave."""

    kind: str
    count: int = 0
    size_bytes: int | None = None
