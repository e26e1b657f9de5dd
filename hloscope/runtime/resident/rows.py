"""Makes rows of the agent's counts: picks the step, decides how finely to name each holder, and finds its growth."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from hloscope.analysis.opening.choose import skim_allocated_bytes
from hloscope.dumps.files import ASSIGNMENT, ModuleFiles
from hloscope.dumps.find import find_modules
from hloscope.dumps.record import Json
from hloscope.frameworks.names import function_name
from hloscope.model.hlo import Source
from hloscope.model.resident import Holding, ProgramNeed, Residency, Resident
from hloscope.runtime.agent.resident.census import UNHELD

Path = tuple[str, ...]
"""This is a variable's function and name, and then the steps from it, such as ".opt_state"."""
_VARIABLE = 2  # the length of a variable's own path
_MOST_PARTS = 8  # an object with more attributes than this is one row, as a model with its layers
_ROWS_WITH_HISTORY = 8
_MUCH_GONE = 0.1
_LEAST_SAMPLES = 3


def problem_notes(counts: Json | None) -> tuple[str, ...]:
    problem = counts and counts.get("problem")
    return (f"Counting the arrays outside the step failed ({problem}).",) if problem else ()


def residency_from(counts: Json | None, module: ModuleFiles | None) -> Residency | None:
    """`counts` is what a `Watcher` gave, and `module` is the one that is explained, from the same process."""
    if not counts or "final" not in counts:
        return None
    programs, final = counts["programs"], counts["final"]
    name = _step_among(programs, module)
    step = programs.get(name, {"calls": 0, "samples": [], "last": None, "line": None})
    steps = [sample["calls"][name] for sample in step["samples"]]
    series = _Series(steps, [_by_prefix(sample["holders"]) for sample in step["samples"]])
    at_end = _by_prefix([(each["path"], each["bytes"]) for each in final["holders"]])
    census = final
    if steps and not counts["has_failed"] and _is_gone(series.sizes[-1], at_end):
        census = step["last"]
    elif steps:
        series.end = (step["calls"] + 1, at_end)
    if not census["holders"]:
        return None
    last = step["last"]["holders"] if steps else []
    read = {tuple(each["path"][1:]) for each in last if each["argument_bytes"]}
    groups = sorted(_grouped(census["holders"], series, read), key=lambda group: (-_total(group[1]), group[0]))
    return Residency(
        device=census["device"],
        holdings=tuple(_holding(*group, series, read, at < _ROWS_WITH_HISTORY) for at, group in enumerate(groups)),
        has_failed=counts["has_failed"],
        before_step=None if census is final else steps[-1],
        step_name=name,
        step_source=Source(*step["line"]) if step["line"] else None,
        step_count=step["calls"],
        steps=tuple(steps),
        totals=tuple(sizes[()] for sizes in series.sizes),
        programs=tuple(_needs(programs, name, module)) if name and module else (),
    )


def _plain(name: str) -> str:
    """XLA's module names keep only a name's letters, digits and underscores."""
    return re.sub(r"[\W_]", "", name)


def _step_among(programs: Json, module: ModuleFiles | None) -> str | None:
    """The step is the explained program if that ran again and again, and otherwise the one that ran most often."""
    explained = _plain(function_name(module.name)) if module else None
    return max(
        programs,
        key=lambda name: (
            _plain(name) == explained and programs[name]["calls"] > _LEAST_SAMPLES,
            programs[name]["calls"],
        ),
        default=None,
    )


def _by_prefix(holders: Sequence[Any]) -> Counter[Path]:
    sizes: Counter[Path] = Counter()
    for (_, *path), size_bytes in holders:
        for length in (0, *range(_VARIABLE, len(path) + 1)):
            sizes[tuple(path[:length])] += size_bytes
    return sizes


def _is_gone(before: Counter[Path], at_end: Counter[Path]) -> bool:
    """A script's `main` has returned by the end, and has taken its variables with it."""
    gone = sum(size for path, size in before.items() if len(path) == _VARIABLE and path not in at_end)
    return gone > _MUCH_GONE * before[()] and at_end[()] < before[()]


class _Series:
    def __init__(self, steps: list[int], sizes: list[Counter[Path]]) -> None:
        self.steps, self.sizes = steps, sizes
        self.end: tuple[int, Counter[Path]] | None = None

    def growth(self, path: Path) -> int | None:
        """Gives the slope over the later half of the run, so a cache that has filled up does not count as growing.

        The first step is left out, since a loop's variables are not set yet. One rise alone is no growth.
        """
        points = [(step, sizes[path]) for step, sizes in zip(self.steps, self.sizes, strict=True) if step > 1]
        # The end is another place in the loop, so it is used only if the samples stop well before it.
        if self.end and points and self.end[0] - points[-1][0] > _LEAST_SAMPLES:
            points.append((self.end[0], self.end[1][path]))
        if len(points) < _LEAST_SAMPLES:
            return None
        middle = max(at for at, (step, _) in enumerate(points) if at == 0 or step <= points[-1][0] / 2)
        later = points[min(middle, len(points) - 2) :]
        if any(after < before for (_, before), (_, after) in pairwise(later)):
            return None
        if sum(after > before for (_, before), (_, after) in pairwise(points)) < 2:
            return 0
        return round((later[-1][1] - later[0][1]) / (later[-1][0] - later[0][0]))


def _total(holders: Sequence[Json]) -> int:
    return sum(each["bytes"] for each in holders)


def _source(holders: Sequence[Json]) -> Source | None:
    lines: Counter[Source] = Counter()
    for holder in holders:
        for file, line, size_bytes in holder["lines"]:
            lines[Source(file, line)] += size_bytes
    return max(sorted(lines), key=lines.__getitem__, default=None)


def _is_read(holders: Sequence[Json], read: set[Path]) -> bool:
    return any(tuple(each["path"][1:]) in read for each in holders)


def _split(holders: Sequence[Json], length: int) -> dict[Path, list[Json]]:
    parts = defaultdict(list)
    for holder in holders:
        parts[tuple(holder["path"][1 : length + 1])].append(holder)
    return parts


def _grouped(holders: Sequence[Json], series: _Series, read: set[Path]) -> Iterator[tuple[Path, list[Json]]]:
    """A variable is one row, unless its parts tell more: `state.opt_state`, or the one list in it that grows."""
    waiting = list(_split(holders, _VARIABLE).items())
    while waiting:
        path, own = waiting.pop()
        parts = _split(own, len(path) + 1)
        if path in parts:
            yield path, own
            continue
        are_attributes = all(re.match(r"\.[^_]", part[-1]) for part in parts)
        is_telling = len({_is_read(each, read) for each in parts.values()}) > 1 or (
            are_attributes and (len(path) == _VARIABLE or len(parts) == 1 or len(set(map(_source, parts.values()))) > 1)
        )
        if any(map(series.growth, parts)) or (is_telling and len(parts) <= _MOST_PARTS):
            waiting += parts.items()
        else:
            yield path, own


def _holding(path: Path, holders: list[Json], series: _Series, read: set[Path], has_history: bool) -> Holding:
    kind, name = holders[0]["path"][0], "".join(path[1:])
    variable = path[1]
    if kind == UNHELD:
        name = variable = "(no variable)"
    elif kind == "traceback":
        name = f"sys.last_traceback: {name}"
    shapes: dict[str, tuple[int, int]] = {}
    for holder in holders:
        for shape, (count, size_bytes) in holder["shapes"].items():
            shapes[shape] = (shapes.get(shape, (0, 0))[0] + count, size_bytes)
    count = sum(count for count, _ in shapes.values())
    row = Resident(name, _total(holders), count, _source(holders), series.growth(path), path[0] or None, kind)
    history = tuple(sizes[path] for sizes in series.sizes) if has_history else ()
    return Holding(row, variable, _is_read(holders, read), shapes, history)


def _needs(programs: Mapping[str, Json], step: str, module: ModuleFiles) -> Iterator[ProgramNeed]:
    """Keras calls its compiled step from a function of another name, so a step with no module takes the explained."""
    modules = defaultdict(list)
    for each in find_modules(module.directory):
        if ASSIGNMENT in each.files and os.path.samefile(each.directory, module.directory):
            modules[_plain(function_name(each.name))].append(each)
    is_called = _plain(function_name(module.name)) in map(_plain, programs)
    for name, program in programs.items():
        own = modules.get(_plain(name)) or ([module] if name == step and not is_called else [])
        if allocated_bytes := max((skim_allocated_bytes(each) or 0 for each in own), default=0):
            argument_bytes = sum(each["argument_bytes"] for each in program["last"]["holders"])
            calls = {
                max(sample["calls"].get(step, 0), 1): sum(size for _, size in sample["holders"])
                for sample in program["samples"]
            }
            yield ProgramNeed(name, max(allocated_bytes - argument_bytes, 0), tuple(calls.items()))
