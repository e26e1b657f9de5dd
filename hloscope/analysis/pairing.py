"""Pairs the modules of two dumps for `diff`: by function name, and within a name by size."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple

from hloscope.analysis.diff import ModulePair
from hloscope.analysis.opening.choose import matching, skim_allocated_bytes
from hloscope.dumps.files import ModuleFiles
from hloscope.dumps.find import find_modules
from hloscope.frameworks.names import function_name


@dataclass(frozen=True)
class Pairing:
    before: ModuleFiles
    after: ModuleFiles
    """`before` and `after` are the largest pair that has both sides."""
    modules: tuple[ModulePair, ...]
    """The pairs come largest first."""


class _Sized(NamedTuple):
    allocated_bytes: int
    function: str
    files: ModuleFiles


def pair_modules(before: str | os.PathLike[str], after: str | os.PathLike[str], module: str | int | None) -> Pairing:
    old, new = _largest_first(before, module), _largest_first(after, module)
    pairs: list[tuple[_Sized | None, _Sized | None]] = []
    # If neither side's largest module finds its name on the other side, the function was renamed.
    if all(old[0].function != one.function for one in new) and all(new[0].function != one.function for one in old):
        pairs.append((old.pop(0), new.pop(0)))
    waiting: dict[str, list[_Sized]] = {}
    for sized in reversed(new):
        waiting.setdefault(sized.function, []).append(sized)
    for sized in old:
        partners = waiting.get(sized.function)
        pairs.append((sized, partners.pop() if partners else None))
    pairs += [(None, sized) for left in waiting.values() for sized in left]
    pairs.sort(key=lambda pair: max(sized.allocated_bytes for sized in pair if sized), reverse=True)
    summaries = [
        ModulePair(either.function, a.allocated_bytes if a else None, b.allocated_bytes if b else None)
        for a, b in pairs
        if (either := b or a)
    ]
    return next(Pairing(a.files, b.files, tuple(summaries)) for a, b in pairs if a and b)


def _largest_first(path: str | os.PathLike[str], module: str | int | None) -> list[_Sized]:
    modules = find_modules(os.fspath(path))
    if module is not None:
        modules = matching(modules, module)
    sized = [_Sized(skim_allocated_bytes(files) or 0, function_name(files.name), files) for files in modules]
    return sorted(sized, key=lambda one: -one.allocated_bytes)
