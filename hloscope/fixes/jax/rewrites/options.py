"""The compiler options of `trials`. They change the whole program, so rewrites that aim at a line come first."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes.catalog import CAUSES
from hloscope.fixes.jax.program import Block
from hloscope.fixes.jax.rewrite import Context, Rewrite, Rewritten
from hloscope.fixes.search import Change
from hloscope.runtime.trials import options_against


def _ladder(block: Block, context: Context) -> Iterator[Rewritten]:
    finding = context.finding
    for name, option, value in options_against(finding.cause, context.explanation.dump.backend) if finding else ():
        yield Rewritten(block, Change("compiler_option", f"Compile with {name}.", (), ""), {option: value})


REWRITE = Rewrite(tuple(cause.id for cause in CAUSES.values() if cause.trials), _ladder, is_repeatable=True)
