"""The public function `share`, and its result."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from hloscope.api.analysis import Analysis, Path, as_analysis
from hloscope.render.issue import REVEALS, issue_text
from hloscope.sharing.bundle import anonymised, check_output, check_spares_input, versions_of, write_bundle
from hloscope.sharing.reproducer import reduced_program, whole_program


@dataclass(frozen=True)
class Bundle:
    path: str
    names_path: str
    """This file maps the stand-ins back to the real names. Keep it to yourself."""
    instructions: int | None
    """This counts the reproducer's instructions, and is None if there is no reproducer."""
    confirmed: bool
    """Recompiling showed that the first finding's cause holds most of the reproducer's peak."""
    reveals: str
    notes: tuple[str, ...]
    """The notes say what the bundle lacks."""


def share(
    path: Path | Analysis,
    output: Path,
    *,
    module: str | int | None = None,
    reduce: bool = False,
    time_budget: float = 180,
    progress: Callable[[str], None] | None = None,
) -> Bundle:
    """Write an anonymised dump of one module to the zip file `output`, with `repro.py` and an issue text.

    With `reduce`, the reproducer is cut down to a small program that still shows the first finding, for at most
    `time_budget` seconds. The map back to the real names is written beside `output`, never into it.

    >>> import tempfile
    >>> bundle = share("sample_dumps/gpu_fusion_fan_in", tempfile.mkdtemp() + "/bundle.zip")
    >>> load(bundle.path).findings[0].cause
    'fusion_fan_in'
    """
    output = os.fspath(output)
    check_output(output)
    original = as_analysis(path, module)._explanation
    check_spares_input(output, original.dump)
    shared = anonymised(original)
    if reduce:
        reproducer = reduced_program(shared.explanation, time_budget, progress or (lambda _: None))
    else:
        reproducer = whole_program(shared.explanation)
    notes, versions = (*shared.notes, *reproducer.notes), versions_of(original)
    issue = issue_text(shared.explanation, versions, reproducer.description, notes)
    names_path = write_bundle(output, shared, reproducer, issue, versions)
    instructions = reproducer.program.size if reproducer.program else None
    return Bundle(output, names_path, instructions, reproducer.is_confirmed, REVEALS, notes)
