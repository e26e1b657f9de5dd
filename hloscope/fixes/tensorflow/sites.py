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
    """How far a site is edited. Each level includes the edits of the lower ones."""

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
class ControlFlow:
    """What tracing showed of one conditional or loop."""

    site: Site
    function: str
    """The name of the user's function in which the site's line lies."""
    is_bounded: bool = False
    """True for a loop that has `maximum_iterations`."""
    side_effects: list[str] = field(default_factory=list)
    reads_variables: bool = False
    """True if a loop's body uses a variable that can be read before the loop."""
    is_differentiated: bool = False
