"""The eager side of a comparison, whether estimated or measured."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import NamedTuple, overload

from hloscope.model.hlo import Source


@dataclass(frozen=True)
class Eager:
    """The peak of the program run op by op, from the cheapest run to the heaviest."""

    kind: str
    """The kind is either "estimated" or "measured"."""
    peak_bytes: int
    worst_peak_bytes: int
    out_of_memory: bool = False
    """A measured step ran out of memory, so eager mode needs more than these figures."""
    steps: tuple[MeasuredStep, ...] = ()


class EagerOp(NamedTuple):
    op_name: str
    source: Source | None


@dataclass(frozen=True)
class EagerOps(Sequence[EagerOp]):
    """Holds a run's ops as two columns.

    A run is sent between processes, and named tuples are slow to make and to pickle.
    """

    names: list[str]
    sources: list[Source | None]

    @classmethod
    def of(cls, ops: Sequence[EagerOp]) -> EagerOps:
        return ops if isinstance(ops, cls) else cls([op.op_name for op in ops], [op.source for op in ops])

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[EagerOp]:
        return map(tuple.__new__, repeat(EagerOp), zip(self.names, self.sources, strict=True))

    @overload
    def __getitem__(self, index: int) -> EagerOp: ...

    @overload
    def __getitem__(self, index: slice) -> EagerOps: ...

    def __getitem__(self, index: int | slice) -> EagerOp | EagerOps:
        if isinstance(index, slice):
            return EagerOps(self.names[index], self.sources[index])
        return EagerOp(self.names[index], self.sources[index])


EagerArray = tuple[int, int, int, str]
"""An array is given by the step that makes it, its last step, its bytes and its shape."""


@dataclass(frozen=True)
class EagerRun:
    ops: Sequence[EagerOp]
    live_bytes: Sequence[int]
    """Each op has one figure, which includes the arguments."""
    arrays: Sequence[EagerArray]
    """These are the arrays that the ops make, so the arguments are not among them."""

    @cached_property
    def peak_bytes(self) -> int:
        return max(self.live_bytes, default=0)


@dataclass(frozen=True)
class MeasuredStep:
    peak_bytes: int
    branches: tuple[str, ...]
    """The branches come in the order in which they ran, each worded like "true branch at model.py:12"."""
    out_of_memory: bool
    """If the step ran out of memory, its peak is only how far it got."""


@dataclass(frozen=True)
class EagerSide:
    kind: str
    cheapest: EagerRun
    heaviest: EagerRun
    unknowns: tuple[str, ...] = ()
    """These say what makes the figure a range."""
    steps: tuple[MeasuredStep, ...] = ()
    method: str = ""
    """A measurement comes from the "allocator", or from counting "live arrays"."""

    @property
    def summary(self) -> Eager:
        ran_out = any(step.out_of_memory for step in self.steps)
        return Eager(self.kind, self.cheapest.peak_bytes, self.heaviest.peak_bytes, ran_out, self.steps)
