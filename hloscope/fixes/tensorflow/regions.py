"""The conditionals and loops of a traced function, and how far each is edited."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import NamedTuple

from hloscope.model.hlo import Source


class Kind(Enum):
    CONDITIONAL = "conditional"
    LOOP = "loop"


class Level(IntEnum):
    """Each includes those before it."""

    AS_IT_IS = 0
    READ_OUTSIDE = 1
    RECOMPUTED = 2
    IN_GROUPS = 3


class Site(NamedTuple):
    """Edits are made by line, as the user would make them, so they also hold when other shapes are traced."""

    kind: Kind
    source: Source | None

    def __str__(self) -> str:
        return f"{self.kind.value} at {self.source.short}" if self.source else self.kind.value


Levels = Mapping[Site, Level]


@dataclass
class Region:
    """What tracing showed of one conditional or loop."""

    site: Site
    side_effects: list[str] = field(default_factory=list)
    reads_variables: bool = False
    """Whether a loop's body takes any that can be read before the loop."""
    is_differentiated: bool = False
    is_bounded: bool = False
    """Whether it is a loop with `maximum_iterations`."""

    def takes(self, level: Level) -> bool:
        if level is Level.READ_OUTSIDE:
            return self.reads_variables
        return not self.side_effects and (self.is_bounded or level is not Level.IN_GROUPS)
