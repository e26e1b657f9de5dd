"""Many modules at a glance: a row for each, totals, and functions that were compiled again and again."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hloscope.analysis.ending import is_single_op
from hloscope.analysis.explanation import Explanation
from hloscope.causes.known import recompiled as recompiled_cause
from hloscope.frameworks.names import short_module_name

_MANY_SHAPES = 3
"""A function counts as recompiled from this many shapes on. Two are usual: a full batch and the last one."""


class Row(NamedTuple):
    path: str
    module: str | None = None
    id: int | None = None
    backend: str | None = None
    allocated_bytes: int | None = None
    """This is None for a module that has only HLO."""
    peak_bytes: int | None = None
    eager_bytes: int | None = None
    worst_eager_bytes: int | None = None
    eager_kind: str | None = None
    verdict: str | None = None
    cause: str | None = None
    """The cause, its bytes and its source are those of the largest finding."""
    cause_bytes: int | None = None
    source: str | None = None
    arguments: str | None = None
    is_helper: bool = False
    """A helper is one of the framework's own single ops, which eager code compiles by the thousand."""
    same_as: str | None = None
    """This is the path of the identical module that was analysed instead."""
    best_cause: str | None = None
    """This is the cause whose remedy saves most."""
    target: str | None = None
    """This names the absent device that the figures were planned for."""
    error: str | None = None

    @property
    def directory(self) -> str:
        return os.path.dirname(self.path) or "."


@dataclass(frozen=True)
class Recompiled:
    cause: str
    module: str
    directories: tuple[str, ...]
    shapes: tuple[str, ...]
    """Each compilation has one entry, which lists the arguments that vary."""
    remedy: str


def summarise(explanation: Explanation) -> Row:
    dump, eager = explanation.dump, explanation.eager.summary if explanation.eager else None
    first = next(iter(explanation.findings_by_size), None)
    # Optimised HLO alone is of a module that compiled. Without it, compiling did not finish.
    error = dump.notes[0] if dump.assignment is None and dump.optimised is None else None
    if colors := ", ".join(map(str, explanation.unknown_spaces)):
        error = f"It may need more: hloscope does not know whether memory space {colors} is on the device."
    return Row(
        path=dump.path,
        module=dump.name,
        id=dump.number,
        backend=dump.backend,
        allocated_bytes=explanation.allocated_bytes,
        peak_bytes=explanation.peak_bytes,
        eager_bytes=eager.peak_bytes if eager else None,
        worst_eager_bytes=eager.worst_peak_bytes if eager else None,
        eager_kind=eager.kind if eager else None,
        verdict=explanation.verdict,
        cause=first.cause if first else None,
        cause_bytes=first.bytes if first else None,
        source=str(first.sources[0]) if first and first.sources else None,
        arguments=" ".join(shape.text for shape in dump.arguments),
        is_helper=is_single_op(dump.unoptimised or dump.optimised),
        best_cause=explanation.findings[0].cause if explanation.findings else None,
        target=explanation.record.target,
        error=error,
    )


def distinct(rows: Sequence[Row]) -> list[tuple[Row, int]]:
    """Lists each analysed module, largest first, with the number of its copies, itself included."""
    copies = Counter(row.same_as or row.path for row in rows)
    own = (row for row in rows if row.same_as is None and row.error is None)
    return [(row, copies[row.path]) for row in sorted(own, key=lambda row: (-(row.allocated_bytes or 0), row.path))]


def totals(
    rows: Sequence[Row], key: Callable[[Row], str | None], size: Callable[[Row], int | None]
) -> list[tuple[str, int, int, int]]:
    """Groups the rows by `key`, and gives each group's label, count, total bytes and largest size."""
    groups: dict[str, list[int]] = {}
    for row in rows:
        if (label := key(row)) and (size_bytes := size(row)) is not None:
            groups.setdefault(label, []).append(size_bytes)
    return sorted(
        ((label, len(s), sum(s), max(s)) for label, s in groups.items()), key=lambda total: (-total[2], total[0])
    )


def recompiled(rows: Sequence[Row]) -> list[Recompiled]:
    """Finds the functions that one process, which is one directory, compiled for many shapes.

    Hosts that recompile alike are told once.
    """
    signatures: dict[tuple[str, str, int], dict[tuple[str, ...], None]] = {}
    for row in rows:
        if row.module and row.arguments and not row.is_helper:
            shapes = tuple(row.arguments.split(" "))
            signatures.setdefault((row.directory, short_module_name(row.module), len(shapes)), {})[shapes] = None
    places: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for (directory, name, _), seen in signatures.items():
        if len(seen) >= _MANY_SHAPES:
            varying = [at for at, column in enumerate(zip(*seen, strict=True)) if len(set(column)) > 1]
            varied = tuple(" ".join(shapes[at] for at in varying) for shapes in seen)
            places.setdefault((name, varied), []).append(directory)
    found = [
        Recompiled(recompiled_cause.CAUSE.id, name, tuple(where), shapes, recompiled_cause.CAUSE.remedies[0].text(None))
        for (name, shapes), where in places.items()
    ]
    return sorted(found, key=lambda item: (-len(item.shapes), item.module))
