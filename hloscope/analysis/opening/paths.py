"""From a path to an `Explanation`: chooses the module, reads its files, and says what was passed over."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from hloscope.analysis.opening.background import Study
from hloscope.analysis.opening.choose import label, largest, listing, matching
from hloscope.dumps.files import ASSIGNMENT, ModuleFiles
from hloscope.dumps.find import find_modules
from hloscope.dumps.record import read_record
from hloscope.model.record import Record

if TYPE_CHECKING:
    from hloscope.analysis.explanation import Explanation

_MODULES_IN_A_NOTE = 3
"""More modules than this would not fit a note of a line or two."""


class Choice(NamedTuple):
    """One module of a dump, with what only the rest of the dump can tell."""

    files: ModuleFiles
    notes: tuple[str, ...] = ()
    siblings: tuple[str, ...] = ()
    """These are the names of the modules that the same process compiled."""


def explain_path(path: str | os.PathLike[str]) -> Explanation:
    """Explains the largest module under the path."""
    return explain_choice(choose_module(path))


def choose_module(path: str | os.PathLike[str], module: str | int | None = None) -> Choice:
    every = find_modules(os.fspath(path))
    candidates = every if module is None else matching(every, module)
    chosen = largest(candidates)
    siblings = tuple(other.name for other in every if other.directory == chosen.directory)
    notes = []
    if len(candidates) > 1:
        directories = {module.directory for module in candidates}
        where = f" in {os.path.dirname(str(chosen.main_file))}" if len(directories) > 1 else ""
        notes.append(f"{label(chosen)}{where} is the largest of {len(candidates):,} modules; --module picks another.")
    unassigned = [module for module in candidates if ASSIGNMENT not in module.files and module is not chosen]
    if unassigned:
        notes.append(
            "These have no buffer assignment (a cache hit, or compiling failed), and may be larger: "
            f"{listing(unassigned, _MODULES_IN_A_NOTE)}."
        )
    return Choice(chosen, tuple(notes), siblings)


def explain_choice(choice: Choice, *, record: Record | None = None, elsewhere: Study | None = None) -> Explanation:
    """`elsewhere` is a second process that is studying the unoptimised module."""
    # These take a while to import, and the command line starts that process before it needs them.
    from hloscope.analysis.explanation import explain
    from hloscope.dumps.read import read_dump

    files = choice.files
    record = record or read_record(files.directory, files.number)
    return explain(read_dump(files), record, notes=choice.notes, siblings=choice.siblings, elsewhere=elsewhere)
