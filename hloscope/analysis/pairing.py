"""Pairs the modules of two dumps for `diff`: by function name, and within a name by size."""

from __future__ import annotations

import os
from collections.abc import Sequence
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
    """With `before`, the largest pair that has both sides."""
    modules: tuple[ModulePair, ...]
    """Every pair, largest first."""


class _Sized(NamedTuple):
    allocated_bytes: int
    function: str
    files: ModuleFiles


_Pair = tuple[_Sized | None, _Sized | None]


def pair_modules(before: str | os.PathLike[str], after: str | os.PathLike[str], module: str | int | None) -> Pairing:
    pairs = sorted(_pair(_largest_first(before, module), _largest_first(after, module)), key=_larger_side, reverse=True)
    old, new = next((old, new) for old, new in pairs if old and new)
    return Pairing(old.files, new.files, tuple(_summary(*pair) for pair in pairs))


def _largest_first(path: str | os.PathLike[str], module: str | int | None) -> list[_Sized]:
    modules = find_modules(os.fspath(path))
    if module is not None:
        modules = matching(modules, module)
    sized = [_Sized(skim_allocated_bytes(files) or 0, function_name(files.name), files) for files in modules]
    return sorted(sized, key=lambda one: -one.allocated_bytes)


def _pair(old: list[_Sized], new: list[_Sized]) -> list[_Pair]:
    pairs: list[_Pair] = []
    if _was_renamed(old, new):
        pairs, old, new = [(old[0], new[0])], old[1:], new[1:]
    waiting: dict[str, list[_Sized]] = {}
    for sized in reversed(new):
        waiting.setdefault(sized.function, []).append(sized)
    for sized in old:
        partners = waiting.get(sized.function)
        pairs.append((sized, partners.pop() if partners else None))
    return pairs + [(None, sized) for left in waiting.values() for sized in left]


def _was_renamed(old: Sequence[_Sized], new: Sequence[_Sized]) -> bool:
    """Whether neither side's largest module finds its name on the other."""
    old_names, new_names = ([sized.function for sized in side] for side in (old, new))
    return old_names[0] not in new_names and new_names[0] not in old_names


def _larger_side(pair: _Pair) -> int:
    return max(sized.allocated_bytes for sized in pair if sized)


def _summary(old: _Sized | None, new: _Sized | None) -> ModulePair:
    function = next(sized.function for sized in (new, old) if sized)
    return ModulePair(function, old.allocated_bytes if old else None, new.allocated_bytes if new else None)
