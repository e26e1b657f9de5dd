"""A `Cause` holds all there is to say about one cause. Findings, levers, trials and the manual derive from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from hloscope.causes import advice
from hloscope.causes.evidence import Evidence
from hloscope.causes.levers import LeverKind
from hloscope.causes.repeating import IF_UNKNOWN
from hloscope.frameworks.base import JAX, TENSORFLOW, Framework
from hloscope.frameworks.libraries import KERAS
from hloscope.memory.flow import Buffer
from hloscope.memory.spans import Span
from hloscope.model.hlo import Instruction, Source
from hloscope.model.log import LogBuffer

ANY = "any"
"""This is the key of a remedy's words where they are the same for every framework."""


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
    """`fit` offers the remedy as this lever. It is None for a remedy that does not lower this program's bytes."""
    words: Mapping[str, str]
    """The keys are libraries, frameworks or `ANY`, and the most specific one that applies is used.

    Where a library runs on several frameworks, "keras/jax" comes before "keras".
    """
    needs_barriers: bool = False
    is_beyond_shrink: bool = False
    """If true, only the user can apply this remedy, although `shrink` has an edit for others of its cause."""
    defaults: Mapping[str, str] = field(default_factory=dict)
    """These fill each {field} of the words for which the suspect has no value."""

    def key_for(self, framework: str | None, library: str | None) -> str | None:
        return next((key for key in (f"{library}/{framework}", library, framework, ANY) if key in self.words), None)

    def text(
        self,
        framework: str | None,
        backend: str | None = None,
        library: str | None = None,
        details: Mapping[str, str] | None = None,
    ) -> str:
        key = self.key_for(framework, library)
        if key is None:
            for_jax, for_tensorflow = (self.text(each, backend, None, details) for each in (JAX, TENSORFLOW))
            return f"In JAX: {for_jax} In TensorFlow: {for_tensorflow}"
        text = self.words[key].format_map({"first": IF_UNKNOWN, **self.defaults, **(details or {})})
        # hloscope.recompute, the remedy for Keras, does without barriers there.
        if self.needs_barriers and backend == "cpu" and framework == JAX and not key.startswith(KERAS):
            text += " " + advice.JAX_CPU_BARRIERS
        return text


@dataclass(frozen=True)
class Suspect:
    """A suspect is a set of like culprits over the whole timeline. It becomes a finding if it is large at the peak."""

    buffers: list[Buffer]
    instructions: list[Instruction]
    describe: Callable[[dict[Buffer, int]], str]
    """This writes the summary, from the buffers that the suspect holds at the peak."""
    remedy: Remedy
    edit: Callable[[], list[Span]]
    """This gives the remedy's effect on the timeline. It is called only for the suspects that are reported."""
    lead: list[Source | None] = field(default_factory=list)
    """These are the lines to change, where those are not the lines that make the buffers."""
    own_bytes: int | None = None
    """A cause that holds no buffers states its size here."""
    details: Mapping[str, str] = field(default_factory=dict)
    """These fill the {fields} of the remedy's words, such as the name of the block to wrap."""
    library: str | None = None
    """The remedy uses this library's wording, where that is not the library of the module as a whole.

    `diagnose` fills it in for the others.
    """
    cause: str = ""
    """`diagnose` fills in the cause's id."""


class Listing(NamedTuple):
    """A listing is what an error log says of the program that failed."""

    free: list[LogBuffer]
    """These listed buffers are no arguments, and no cause has claimed them yet."""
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
    """The detector takes the temporaries that no earlier cause has claimed. A cause that no module shows has none."""
    remedies: tuple[Remedy, ...]
    """The usual remedy comes first. A suspect names the one that suits it."""
    manual: str
    """The manual entry is Markdown, with examples that the tests run."""
    trials: tuple[Trial, ...] = ()
    in_log: LogRule | None = None
    blames_construct: bool = False
    """If true, the suspects' instructions are the conditionals or fusions at fault, not the buffers' producers."""
    is_compilers_doing: bool = False
    """If true, the cause does not apply to values that eager mode holds just as long."""
    reads_eager: bool = False
    """If true, the detector asks about the eager side, so the others go ahead while that is worked out."""
    values_wait: bool = False
    """If true, the cause's values lie idle for long, so they could also be offloaded or kept in half precision."""

    @property
    def docs(self) -> str:
        return f"docs/problems.md#{self.id}"
