"""The compiler options of `trials`. They change the whole program, so edits that aim at a line come first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hloscope.causes.catalog import CAUSES
from hloscope.fixes.jax.ir.program import Op
from hloscope.fixes.jax.rewrite import Applied, Option, Rewrite, Situation, Stage
from hloscope.fixes.plan import Edits, PlannedEdit
from hloscope.fixes.search import Change
from hloscope.runtime.trials import options_against


def option_of(edit: PlannedEdit, backend: str | None) -> tuple[str, bool | int | str]:
    """A plan names only the trial, so that no file can set an option that changes results or writes somewhere."""
    known = {name: (option, value) for cause in CAUSES for name, option, value in options_against(cause, backend)}
    if edit.parameter("trial", str) not in known:
        raise edit.damaged(f"names a trial that the {backend} compiler does not have")
    return known[edit.parameter("trial", str)]


def _propose(situation: Situation) -> Iterator[Option]:
    for finding in situation.explanation.findings:
        for name, _, _ in options_against(finding.cause, situation.explanation.dump.backend):
            edits = (PlannedEdit("compiler_option", {}, {"trial": name}),)
            yield Option(Stage.OPTIONS, name, 1, 1, lambda block, level, edits=edits: edits)  # type: ignore[misc]


def _describe(edits: Edits, ops: Sequence[Op]) -> Change:
    return Change("compiler_option", f"Compile with {edits[0].parameter('trial', str)}.", ())


REWRITE = Rewrite(("compiler_option",), _propose, lambda block, edits: Applied(block, ()), _describe)
