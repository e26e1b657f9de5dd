"""Every rewrite, and how a plan's edits are applied to a traced program."""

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
