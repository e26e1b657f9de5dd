"""How far two runs' results differ, and how long a run takes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy

_ROUNDING = 1e-3
"""A result that is this much smaller than the largest, and that the original cannot repeat, is all rounding."""
_UNREPEATABLE = 0.25
"""A result that moves by this share of itself when the arguments are nudged holds no information."""
NUDGE = 1 + 2.0**-7
"""This factor changes every rounding down to bfloat16, and hardly changes a true result."""
_FAR_LARGER = 1e3
"""Entries that are this much larger than the typical differing one, such as masked logits, are compared apart."""
_MOST_RUNS = 5
_ENOUGH_SECONDS = 2.0


@dataclass(frozen=True)
class Verification:
    """What `Shrunk.verify` measured."""

    difference: float
    """This is the norm of a difference over the norm of the original, for the result or update where it is largest."""
    where: str | None
    """This names the result that differs most, and is None if all are equal."""
    before_seconds: float
    after_seconds: float

    def __repr__(self) -> str:
        differ = f"Results differ by {self.difference:.1e} at most (relative), in {self.where}."
        before, after = (f"{1000 * seconds:,.2f} ms" for seconds in (self.before_seconds, self.after_seconds))
        if math.isinf(self.difference):
            differ = f"Results differ by more than rounding, in {self.where}."
        return f"{differ if self.difference else 'Results are equal.'} A call: {before} -> {after}, measured."


def largest_difference(
    wanted: Mapping[str, Any], found: Mapping[str, Any], nudged: Callable[[], Mapping[str, Any]] | None = None
) -> tuple[float, str | None]:
    """Compares two sets of named arrays, and gives the largest relative difference with the name of its array.

    It is infinite if types or integers differ, or if only one side has a NaN or an array. Each array is compared with
    its own size, with one exception. A gradient that is zero in theory, like that of attention's key bias, is all
    rounding, and is compared with the size of the largest array. `nudged` tells such arrays from small true ones: it
    gives what the original gives when its floating-point arguments are multiplied by `NUDGE`.
    """
    arrays = {name: numpy.asarray(array) for name, array in wanted.items()}
    differences = dict.fromkeys(sorted(wanted.keys() ^ found.keys()), math.inf)
    differences |= {name: _difference(a, numpy.asarray(found[name])) for name, a in arrays.items() if name in found}
    # No entry counts for more than 1, so that a result of huge numbers hides nothing.
    floor = _ROUNDING * max((min(_norm(a), math.sqrt(a.size)) for a in arrays.values() if _is_rounded(a)), default=0)
    small = [name for name, d in differences.items() if _ROUNDING < d < math.inf and _norm(arrays[name]) < floor]
    again = nudged() if small and nudged else None
    for name in small:
        if again is None or _difference(arrays[name], numpy.asarray(again[name])) > _UNREPEATABLE:
            differences[name] = _difference(arrays[name], numpy.asarray(found[name]), floor)
    worst = max(differences, key=differences.__getitem__, default=None)
    return (differences[worst], worst) if worst is not None and differences[worst] else (0.0, None)


def updated_arguments(arguments: Mapping[str, Any], results: Mapping[str, Any]) -> dict[str, str]:
    """Names the argument that each result lies close to, if any, as new weights do to the old.

    A wrong update is lost in the size of such a result, so the change from the argument must be compared as well.
    """
    alike: dict[tuple[Any, ...], list[str]] = {}
    for name, array in arguments.items():
        if _is_rounded(array):
            alike.setdefault((array.shape, array.dtype), []).append(name)
    pairs = {}
    for name, result in results.items():
        if candidates := alike.get((result.shape, result.dtype)):
            distances = {each: _norm(_sample(result) - _sample(arguments[each])) for each in candidates}
            nearest = min(distances, key=distances.__getitem__)
            if distances[nearest] < _norm(_sample(result)) / 2:
                pairs[name] = nearest
    return pairs


def update_of(before: Any, after: Any) -> Any:
    with numpy.errstate(invalid="ignore", over="ignore"):
        return _widened(after) - _widened(before)


def _sample(array: Any) -> Any:
    """Takes about a thousand finite entries from all over the array, halved so that differences cannot overflow."""
    return numpy.nan_to_num(_widened(array.ravel()[:: 1 + array.size // 1000])) / 2


def _difference(wanted: Any, found: Any, floor: float = 0.0) -> float:
    if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
        return math.inf
    if not _is_rounded(wanted):
        return 0.0 if numpy.array_equal(wanted, found) else math.inf
    wanted, found = _widened(wanted), _widened(found)
    is_finite = numpy.isfinite(wanted) & numpy.isfinite(found)
    if not numpy.array_equal(wanted[~is_finite], found[~is_finite], equal_nan=True):
        return math.inf
    wanted, found = wanted[is_finite] / 2, found[is_finite] / 2  # halved, so that their difference cannot overflow
    differs = wanted != found
    if not differs.any():
        return 0.0
    typical = float(numpy.quantile(numpy.maximum(abs(wanted), abs(found))[differs], 0.5, method="lower"))
    is_huge = abs(wanted) / _FAR_LARGER > typical
    errors = ((_norm(wanted[group] - found[group]), _norm(wanted[group])) for group in (is_huge, ~is_huge))
    return max((error / (max(size, floor / 2) or error) for error, size in errors if error), default=0.0)


def _is_rounded(array: Any) -> bool:
    """NumPy files bfloat16 and the 8-bit floats under the kind "V"."""
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def _widened(array: Any) -> Any:
    return array if array.dtype.kind == "c" or array.itemsize >= 4 else array.astype(numpy.float32)


def _norm(array: Any) -> float:
    array = _widened(array)
    return math.sqrt(numpy.square(numpy.abs(array[numpy.isfinite(array)]), dtype=numpy.float64).sum())


def seconds_a_call(prepare: Callable[[], Callable[[], object]]) -> float:
    """Gives the shortest of a few runs of a program that is compiled already.

    `prepare` does what must not be timed, such as copying donated arguments. What it returns runs the program, and
    waits for the device.
    """
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS:
        run = prepare()
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)
