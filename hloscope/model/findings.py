"""What an analysis tells the user."""

from __future__ import annotations

from dataclasses import dataclass

from hloscope.model.hlo import Source


@dataclass(frozen=True)
class LiveBuffer:
    """One buffer at one step."""

    name: str
    bytes: int
    shape: str
    source: Source | None
    kind: str
    """The kind is "argument", "output", "constant" or "temporary"."""
    op_name: str
    """This names the real producer, behind phis and copies. For an argument it is the argument's name."""
    cause: str | None
    """This is the cause of the finding that holds the buffer, if any does."""
    role: str | None = None


@dataclass(frozen=True)
class Finding:
    """One cause of the peak, with its remedy."""

    cause: str
    bytes: int
    """This is what the cause holds at the peak, read from the dump."""
    excess_bytes: int | None
    """This is the part of `bytes` that the cheapest eager run does not hold. It is None without an eager side."""
    saving_bytes: int
    """The saving is predicted. Savings do not add, since another step may become the peak."""
    instructions: tuple[str, ...]
    sources: tuple[Source, ...]
    """The line to change comes first."""
    summary: str
    remedy: str
    op_names: tuple[str, ...] = ()
    """These are the culprits' op and layer names, which stand in where a dump has no source lines."""
    docs: str = ""
    """This says where the manual has a tested example of the cause and its remedy."""
