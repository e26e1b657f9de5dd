"""A plan is plain data: the edits of one step, in order, each with a kind, a site and parameters.

It holds no code and no object of a framework, so it can be stored, and applied in another process without a search.
Each framework's side decides what its sites and parameters are. docs/formats.md describes the file.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from hloscope.dumps.output import write_atomically
from hloscope.dumps.record import locked
from hloscope.model.errors import HloscopeError
from hloscope.model.units import MIB, format_bytes

FORMAT = 1
_LARGEST_FILE_BYTES = 16 * MIB
"""A plan with a thousand edits takes under one MiB."""
_PLAN_AGAIN = "Make a new plan with shrink() or `hloscope run --shrink`."

Parameter = TypeVar("Parameter")


class PlanError(HloscopeError):
    """A plan is damaged, or is not for the program that it was given with."""


@dataclass(frozen=True, eq=False)
class PlannedEdit:
    """One change at one place. The site and the parameters hold only what JSON can: lists, and no tuples."""

    kind: str
    site: Mapping[str, Any]
    """Names the place by what survives a new trace, and a move of unrelated lines."""
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def parameter(self, name: str, wanted: type[Parameter]) -> Parameter:
        """Raises `PlanError` if the parameter is missing or has another type."""
        value = self.parameters.get(name)
        if type(value) is not wanted:
            raise self.damaged(f"needs a parameter {name!r} of type {wanted.__name__}, and has {value!r:.80}")
        return value

    def damaged(self, reason: str) -> PlanError:
        return PlanError(f"the plan is damaged: an edit of kind {self.kind!r:.80} {reason}. {_PLAN_AGAIN}")

    def without_site(self) -> PlanError:
        return PlanError(
            f"the plan is for another program, or this part has changed: an edit of kind {self.kind!r:.80} finds no "
            f"site {json.dumps(self.site):.300}. {_PLAN_AGAIN}"
        )

    @functools.cached_property
    def _text(self) -> str:
        return json.dumps([self.kind, self.site, self.parameters], sort_keys=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlannedEdit) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


Edits = tuple[PlannedEdit, ...]


@dataclass(frozen=True)
class Plan:
    """The edits that `shrink` chose. Pass it, or the file that `save` writes, as `shrink(..., plan=)`."""

    subject: str
    """One of "jax", "keras" and "tensorflow"."""
    name: str
    """The name of the function, or of the model's class."""
    edits: Edits
    structure: str | None = None
    """In a script's plan, this digest of the traced program tells apart the steps that share a name."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON."""
        write_atomically(path, plans_text([self]))


@functools.lru_cache(maxsize=4096)
def line_digest(line: str) -> str:
    """A site holds this in place of its line's number, which changes when other lines move, or its code."""
    return hashlib.blake2b("".join(line.split()).encode(), digest_size=4).hexdigest()


def plans_text(plans: Sequence[Plan]) -> str:
    steps = [{key: value for key, value in asdict(plan).items() if value is not None} for plan in plans]
    return json.dumps({"format": FORMAT, "steps": steps}, indent=1) + "\n"


def add_plans(path: str, plans: Sequence[Plan]) -> None:
    """The file keeps the steps that other processes have added."""
    with locked(os.path.dirname(path)):
        every = [*(read_plans(path) if os.path.exists(path) else ()), *plans]
        write_atomically(path, plans_text(list({(plan.name, plan.structure): plan for plan in every}.values())))


def read_plans(given: object) -> list[Plan]:
    """Takes a plan or the path of a file, which may hold the plans of several steps."""
    if isinstance(given, Plan):
        return [given]
    if not isinstance(given, (str, os.PathLike)):
        raise PlanError(f"plan must be a `shrunk.plan` or the path of a saved one, found {type(given).__name__}.")
    path = Path(given)
    try:
        if path.stat().st_size > _LARGEST_FILE_BYTES:
            raise PlanError(f"{path}: is no plan, since it is larger than {format_bytes(_LARGEST_FILE_BYTES)}.")
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise PlanError(f"{path}: the plan cannot be read ({error.strerror}).") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path}: the plan is damaged, since it is not JSON ({error}). {_PLAN_AGAIN}") from None
    number = _field(stored, "format", int, path)
    if number > FORMAT:
        raise PlanError(
            f"{path}: the plan has format {number}, which a newer hloscope wrote. This one reads format {FORMAT}. "
            "Upgrade hloscope, or make a new plan."
        )
    if number < 1:
        raise PlanError(f"{path}: the plan is damaged, since there is no format {number}. {_PLAN_AGAIN}")
    return [_plan(step, path) for step in _field(stored, "steps", list, path)]


def plan_for(plans: Sequence[Plan], subject: str, name: str) -> Plan:
    for plan in sorted(plans, key=lambda plan: not plan.edits):
        if (plan.subject, plan.name) == (subject, name):
            return plan
    known = ", ".join(f"{plan.name!r:.80} ({plan.subject!r:.20})" for plan in plans) or "no step"
    raise PlanError(f"the plan is for another program: {known}, and this is {name!r} ({subject!r}). {_PLAN_AGAIN}")


def _plan(step: object, path: Path) -> Plan:
    edits = (
        PlannedEdit(
            _field(edit, "kind", str, path), _field(edit, "site", dict, path), _field(edit, "parameters", dict, path)
        )
        for edit in _field(step, "edits", list, path)
    )
    is_marked = isinstance(step, dict) and step.get("structure") is not None
    structure = _field(step, "structure", str, path) if is_marked else None
    return Plan(_field(step, "subject", str, path), _field(step, "name", str, path), tuple(edits), structure)


def _field(stored: object, name: str, wanted: type[Parameter], path: Path) -> Parameter:
    value = stored.get(name) if isinstance(stored, dict) else None
    if type(value) is not wanted:
        raise PlanError(f"{path}: is damaged, or is no plan: {name!r} is missing or has the wrong type. {_PLAN_AGAIN}")
    return value
