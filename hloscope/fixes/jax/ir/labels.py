"""Gives each op of a traced program the name by which a plan finds it again."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from hloscope.fixes.jax.ir.program import Block, Label, Op
from hloscope.fixes.plan import PlannedEdit, line_digest
from hloscope.frameworks.locator import is_library


def labelled(block: Block) -> Block:
    counts: Counter[tuple[str, str, str, str]] = Counter()

    def label(op: Op) -> Op:
        frame = next((frame for frame in op.site.frames if not is_library(frame.file_name)), None)
        line = linecache.getline(frame.file_name, frame.line_num) if frame else ""
        key = (frame.function_name.rpartition(".")[2] if frame else "", line_digest(line), op.site.name_stack, op.name)
        counts[key] += 1
        return replace(op, site=replace(op.site, label=Label(*key, counts[key] - 1)))

    return block.rewritten(lambda each: each.with_ops(map(label, each.ops)))


def site_of(op: Op) -> dict[str, object]:
    assert op.site.label is not None
    return op.site.label._asdict()


def label_in(block: Block, edit: PlannedEdit, site: object = None) -> Label:
    """Reads the edit's site, or the given part of it. Raises `PlanError` unless the block has such an op."""
    site = edit.site if site is None else site
    if not isinstance(site, Mapping) or set(site) != set(Label._fields):
        raise edit.damaged(f"has a site without the fields {', '.join(Label._fields)}")
    label = Label(**site)
    if not all(isinstance(part, (str, int)) for part in label) or label not in block.labels:
        raise edit.without_site()
    return label
