"""Every rewrite, and how a plan's edits are applied to a traced program.

To add a rewrite:

1. Write `rewrites/NAME.py`, ending in a `Rewrite` of three functions. `fences.py` is a short example.
   - `propose` looks at the program and the predicted peak, and yields `Option`s. An option gives the edits for single
     sites at each level of strength, and has a `Stage`, which is its place in a plan's order.
   - `apply` takes a block and edits, and gives the new block. It may use nothing but the edits' JSON, and finds each
     site with `labels.label_in`, which raises if the site is gone. It must never repeat or drop an op with effects.
   - `describe` gives the sentence and the lines. A recipe for the edit goes in `recipes/guesses.py`.
2. List it here, under `FIRST`, `PREDICTED` or `TRIED`.
3. Name its kind in `causes/edits.py`, and in the tables of `docs/shrink.md` and `docs/formats.md`.
4. Add it to `REWRITES` in `tests/shrinkable.py`, so that the property tests force it on random steps, and give it a
   case in `tests/fixes/jax/test_shrink_savings.py`.

A new primitive needs only a rule in `parts/axes.py`, or a reason in `parts/without_rule.py`. Saved plans count ops, so
a change to how `ir/tracing.py` opens them must keep `tests/stored/plan-1-jax.json` working.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from hloscope.fixes.jax.ir.program import Block
from hloscope.fixes.jax.rewrite import Rewrite
from hloscope.fixes.jax.rewrites import branches, chunks, fences, fused_attention, options, scans, segments
from hloscope.fixes.plan import Edits

FIRST = (fused_attention.REWRITE,)
"""These save time as well as memory, so every plan has them, unless they do not compile."""
PREDICTED = (branches.REWRITE, scans.REWRITE, chunks.REWRITE, segments.REWRITE)
"""The planner chooses among these by its forecast."""
TRIED = (fences.REWRITE, options.REWRITE)
"""These act on XLA's own choices, so only compiling shows what they do."""
_BY_KIND = {kind: rewrite for rewrite in (*FIRST, *PREDICTED, *TRIED) for kind in rewrite.kinds}


def batches(edits: Edits) -> Iterator[tuple[Rewrite, Edits]]:
    """Neighbours that differ only in their sites are applied in one walk over the program, and described together."""
    for _, same in itertools.groupby(edits, lambda edit: (edit.kind, edit.parameters)):
        batch = tuple(same)
        if batch[0].kind not in _BY_KIND:
            raise batch[0].damaged(f"is not known. A JAX function's kinds are {', '.join(_BY_KIND)}")
        yield _BY_KIND[batch[0].kind], batch


def with_edits(block: Block, edits: Edits) -> Block:
    for rewrite, batch in batches(edits):
        block = rewrite.apply(block, batch).block
    return block
