"""The three parts of a rewrite, and what each is given. docs/architecture.md says how to add one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax.ir.program import Block, Op
from hloscope.fixes.jax.planning.forecast import Forecast
from hloscope.fixes.plan import Edits
from hloscope.fixes.search import Change
from hloscope.model.hlo import Source

_MOST_SOURCES = 4


class Stage(IntEnum):
    """The order of a plan's edits. Each stage works on what the earlier ones leave, and would hinder them."""

    BRANCHES = 0
    SCANS = 1
    KERNELS = 2
    WIDE_CHUNKS = 3
    CHUNKS = 4
    BLOCKS = 5
    FENCES = 6
    OPTIONS = 7


@dataclass(frozen=True)
class Option:
    """Like edits that the planner can take at any strength from 1 to `levels`. A higher level adds more time."""

    stage: Stage
    key: Hashable
    """Tells this option from the others of its stage."""
    levels: int = field(compare=False)
    first_level: int = field(compare=False)
    """The level at which to judge whether it is worth taking."""
    edits: Callable[[Block, int], Edits] = field(compare=False)
    """Takes the program as the earlier options leave it, and a level."""
    causes: tuple[str, ...] = field(default=(), compare=False)
    """If the finding that saves most has one of these causes, the option is tried before anything is planned."""
    rung: int = field(default=0, compare=False)
    """If the levels are several ladders in a row, each has this many. The strongest is then judged from the start."""
    walks: int = field(default=1, compare=False)
    """Making its edits takes about this many walks over the program."""


@dataclass(frozen=True)
class Situation:
    """What a rewrite may look at when it proposes options."""

    block_for: Callable[[Stage], Block]
    """Gives the program with the edits so far, up to and including a stage."""
    forecast: Forecast
    """The prediction for the program with all edits so far."""
    ratio: float
    """How many times smaller the temporaries should become."""
    explanation: Explanation
    """The latest program that was compiled."""
    devices: int


class Applied(NamedTuple):
    block: Block
    ops: Sequence[Op]
    """The ops that the edits took hold of, as they were before."""


@dataclass(frozen=True)
class Rewrite:
    kinds: tuple[str, ...]
    propose: Callable[[Situation], Iterable[Option]]
    apply: Callable[[Block, Edits], Applied]
    """Takes edits that differ only in their sites. It needs no analysis, and raises `PlanError` for a missing site."""
    describe: Callable[[Edits, Sequence[Op]], Change]
    """Takes the edits, and the ops that they took hold of."""
    needs_barriers: bool = False
    """True if the edit does nothing once the compiler drops barriers, as it does on a CPU up to JAX 0.10."""


def share_of(count: int, level: int, levels: int) -> int:
    """Says how many of `count` sites a level takes. Earlier edits may have changed their number."""
    return -(-count * level // levels)


def lines_of(ops: Iterable[Op]) -> tuple[Source, ...]:
    """Gives the user's lines, in the order of the bytes that the ops make there."""
    sizes: Counter[Source] = Counter()
    for op in ops:
        for source in op.site.sources[:1]:
            sizes[source] += sum(value.size_bytes for value in op.outputs)
    return tuple(source for source, _ in sizes.most_common(_MOST_SOURCES))
