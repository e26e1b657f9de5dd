"""What there is to say about a cause. Findings, levers, trials and the manual all derive from this record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from hloscope.causes import advice
from hloscope.causes.levers import LeverKind
from hloscope.frameworks.base import JAX, TENSORFLOW, Framework
from hloscope.frameworks.libraries import KERAS
from hloscope.model.log import LogBuffer

if TYPE_CHECKING:
    from hloscope.causes.evidence import Evidence, Suspect
    from hloscope.memory.flow import Buffer

ANY = "any"
"""The key of a remedy's words where they are the same for every framework."""


class Trial(Enum):
    """A way to compile again with no change of code."""

    DONATION = auto()
    NO_FUSION = auto()
    NO_MULTI_OUTPUT_FUSION = auto()
    NO_CSE = auto()
    SCHEDULER = auto()
    NO_AUTOTUNING = auto()
    REMATERIALISATION = auto()


@dataclass(frozen=True)
class Remedy:
    lever: LeverKind | None
    """What `fit` calls it. None if it does not lower this program's bytes."""
    words: Mapping[str, str]
    """By the name of a library or a framework, or under `ANY`. The most specific that applies is used.

    Where a library runs on several frameworks, "keras/jax" comes before "keras".
    """
    needs_barriers: bool = False
    defaults: Mapping[str, str] = field(default_factory=dict)
    """For each {field} in the words: what stands there if the suspect has no value for it."""

    def text(
        self,
        framework: str | None,
        backend: str | None = None,
        library: str | None = None,
        details: Mapping[str, str] | None = None,
    ) -> str:
        key = next((key for key in (f"{library}/{framework}", library, framework, ANY) if key in self.words), None)
        if key is None:
            for_jax, for_tensorflow = (self.text(each, backend, None, details) for each in (JAX, TENSORFLOW))
            return f"In JAX: {for_jax} In TensorFlow: {for_tensorflow}"
        text = self.words[key].format_map({**self.defaults, **(details or {})})
        # hloscope.recompute, the remedy for Keras, does without barriers there.
        if self.needs_barriers and backend == "cpu" and framework == JAX and not key.startswith(KERAS):
            text += " " + advice.JAX_CPU_BARRIERS
        return text


class Listing(NamedTuple):
    """What an error log says of the program that failed."""

    free: list[LogBuffer]
    """The listed buffers that are no arguments, and that no cause has claimed yet."""
    arguments: list[LogBuffer]
    sizes: Mapping[str, int]
    whole_bytes: int
    framework: Framework


class LogRule(NamedTuple):
    pick: Callable[[Listing], list[LogBuffer]]
    summary: str


@dataclass(frozen=True)
class Cause:
    id: str
    title: str
    detect: Callable[[Evidence, list[Buffer]], Iterable[Suspect]] | None
    """Takes the temporaries that no earlier cause has claimed. None for a cause that no single module shows."""
    remedies: tuple[Remedy, ...]
    """The usual one first. A suspect names the one that suits it."""
    manual: str
    """Markdown, with examples that the tests run."""
    trials: tuple[Trial, ...] = ()
    in_log: LogRule | None = None
    blames_construct: bool = False
    """Its suspects' instructions are the conditionals or fusions at fault, not just the buffers' producers."""
    is_compilers_doing: bool = False
    """It does not apply to values that eager mode holds just as long."""
    reads_eager: bool = False
    """Its detector asks about the eager side, so the others go ahead while that is worked out."""
    values_wait: bool = False
    """Its values lie idle for long, so they could also be offloaded or kept in half precision."""

    @property
    def docs(self) -> str:
        return f"docs/problems.md#{self.id}"
