"""The parts of a diagram, which choosing.py picks and Graphviz lays out."""

from __future__ import annotations

from dataclasses import dataclass, field

from hloscope.memory.flow import Buffer
from hloscope.model.hlo import Source


@dataclass(eq=False)
class Box:
    """A box stands for like buffers."""

    buffers: list[Buffer]
    size_bytes: int
    made_by: str
    source: Source | None
    finding: int | None
    layer: str
    """This is the title of the box's group of layers, or empty if it is in none."""


@dataclass(eq=False)
class Frame:
    """The buffers of one finding and group of layers, and those of them that are too small to draw."""

    size_bytes: int = 0
    folded: int = 0
    folded_bytes: int = 0


@dataclass(eq=False)
class Op:
    """One instruction, or several from one line."""

    title: str
    fused: list[tuple[str, int]]
    source: Source | None
    finding: int | None = None
    is_focus: bool = False
    count: int = 1


@dataclass(eq=False)
class Branch:
    label: str
    need_bytes: int
    """This is the most that the branch's own values take at one step."""
    ops: list[tuple[str, int]]
    zero_fills: int


@dataclass(eq=False)
class Conditional:
    title: str
    source: Source | None
    branches: list[Branch]
    finding: int | None


Node = Box | Op | Branch
Edge = tuple[Node, Node, bool]
"""An edge has a tail and a head, and says whether the buffer waits for a later step."""


@dataclass
class Picture:
    step: int
    live_bytes: int
    is_peak: bool
    boxes: list[Box] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    conditionals: list[Conditional] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    inside: dict[Box | Op, Branch] = field(default_factory=dict)
    frames: dict[tuple[int | None, str], Frame] = field(default_factory=dict)
    """There is a frame for each finding and group of layers. They add up to the live bytes."""
