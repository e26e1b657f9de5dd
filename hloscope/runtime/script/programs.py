"""What the processes of a followed script have told of its programs, and of how a dry run ended."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from hloscope.analysis.opening.paths import Choice, choose_module
from hloscope.dumps.record import Json
from hloscope.model.script import ScriptProgram

OVER_BUDGET, NO_ANSWER = 1, 2


@dataclass(frozen=True)
class Followed:
    programs: tuple[tuple[str, ScriptProgram], ...]
    """Each program comes with the folder of its process. The largest is first."""
    end_reason: str | None
    """This says why hloscope ended the script, if it did."""
    is_ended_early: bool
    """If this is true, the script could not go on with made-up results."""
    written: tuple[str, ...]
    """The script wrote to these files after a result had been made up."""
    was_reached: bool
    """If this is false, no process of the command imported a framework with hloscope's agent in it."""

    @property
    def has_gradient(self) -> bool:
        return any(program.has_gradient for _, program in self.programs)

    @property
    def dry_status(self) -> int:
        """A gate must not pass a script of which it has not seen enough."""
        programs = [program for _, program in self.programs]
        if any(program.fits is False for program in programs):
            return OVER_BUDGET
        is_unknown = any(each.problem or (each.budget_bytes is not None and each.fits is None) for each in programs)
        is_unseen = not self.was_reached or (self.is_ended_early and not self.has_gradient)
        return NO_ANSWER if is_unknown or is_unseen else 0

    def choice(self, folder: str, *, among_all: bool) -> tuple[Choice, ScriptProgram] | None:
        """Picks the largest of those that do not fit, else of those that were rewritten, else of the training steps."""
        known = [(process, each) for process, each in self.programs if each.module and (among_all or each.edit_count)]
        if not known:
            return None
        process, program = max(known, key=lambda pair: _rank(pair[1]))
        return choose_module(os.path.join(folder, process), program.module)._replace(notes=()), program


def _rank(program: ScriptProgram) -> tuple[bool, bool, bool]:
    return program.fits is False, program.edit_count > 0, program.has_gradient


def followed_in(reports: Mapping[str, Json], folder: str) -> Followed:
    programs = [
        (process, ScriptProgram(**{**told, "notes": tuple(told["notes"])}))
        for process, report in reports.items()
        for told in report.get("programs", ())
    ]
    programs.sort(key=lambda pair: -(pair[1].original_bytes or 0))
    ending: Json = next((report["dry_ending"] for report in reports.values() if "dry_ending" in report), {})
    paths = (path for report in reports.values() for path in report.get("written", ()))
    written = tuple(path for path in paths if os.path.isfile(path) and not path.startswith(folder + os.sep))
    return Followed(tuple(programs), ending.get("reason"), ending.get("is_early", False), written, bool(reports))
