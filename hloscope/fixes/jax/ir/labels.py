"""Gives each op of a traced program the name by which a plan finds it again."""

from __future__ import annotations

import linecache
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from hloscope.fixes.jax.ir.program import Block, Label, Op
from hloscope.fixes.plan import PlannedEdit, line_digest
from hloscope.frameworks.locator import is_library

# transpose(jvp(dense_7))
_COUNTER = re.compile(r"(.*?)(?:_(\d{1,9}))?(\)*)", re.DOTALL)


def labelled(block: Block) -> Block:
    counts: Counter[tuple[str, str, str, str]] = Counter()
    scopes = _renumbered({op.site.name_stack for each in block.everywhere() for op in each.ops})

    def label(op: Op) -> Op:
        frame = next((frame for frame in op.site.frames if not is_library(frame.file_name)), None)
        line = linecache.getline(frame.file_name, frame.line_num) if frame else ""
        key = (
            frame.function_name.rpartition(".")[2] if frame else "",
            line_digest(line),
            scopes[op.site.name_stack],
            op.name,
        )
        counts[key] += 1
        return replace(op, site=replace(op.site, label=Label(*key, counts[key] - 1)))

    return block.rewritten(lambda each: each.with_ops(map(label, each.ops)))


def _renumbered(scopes: set[str]) -> dict[str, str]:
    """Keras numbers its layers through the whole process, so a model that is built again has other names.

    Here the like names in one scope are numbered from 0, so that `dense_7` and `dense_8` become `dense` and `dense_1`.
    """
    numbers: dict[tuple[str, ...], set[int]] = {}
    paths = {scope: [_COUNTER.fullmatch(name).groups("-1") for name in scope.split("/")] for scope in scopes}  # type: ignore[union-attr]
    places = {
        scope: [(*scope.split("/")[:at], stem, end) for at, (stem, _, end) in enumerate(path)]
        for scope, path in paths.items()
    }
    for scope, path in paths.items():
        for place, (_, number, _) in zip(places[scope], path, strict=True):
            numbers.setdefault(place, set()).add(int(number))
    ranks = {place: {number: rank for rank, number in enumerate(sorted(own))} for place, own in numbers.items()}

    def name(place: tuple[str, ...], stem: str, number: str, end: str) -> str:
        rank = ranks[place][int(number)]
        return f"{stem}_{rank}{end}" if rank else stem + end

    return {
        scope: "/".join(name(place, *parts) for place, parts in zip(places[scope], path, strict=True))
        for scope, path in paths.items()
    }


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
