"""What `hloscope run` asks of a script's process, and what that process tells of each large program."""

from __future__ import annotations

from dataclasses import dataclass

PLAN_NAME = "plan.json"


@dataclass(frozen=True)
class ScriptOptions:
    is_dry: bool = False
    searches: bool = False
    plan_path: str | None = None
    budget_bytes: int | None = None
    """If this is None, a program may have what the pool has left beside the other live arrays."""


@dataclass(frozen=True)
class ScriptProgram:
    name: str
    has_gradient: bool
    module: str | None = None
    """The program's module in the dump, by id or by name."""
    allocated_bytes: int | None = None
    """This is None if compiling failed, or if a plan was applied without a look at the result."""
    original_bytes: int | None = None
    """The program needed this much before its edits."""
    edit_count: int = 0
    budget_bytes: int | None = None
    other_bytes: int | None = None
    """Other live arrays held this much of the device. This is None if the user gave the budget."""
    fits: bool | None = None
    """This is None if there is no budget, or if the need is not wholly known."""
    problem: str | None = None
    """This says why the program has no figure."""
    notes: tuple[str, ...] = ()
