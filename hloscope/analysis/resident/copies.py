"""Finds the variables that hold a second copy of the step's weights."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.model.resident import Holding, Residency
from hloscope.model.roles import Role

_MOSTLY = 0.9
_LEAST_OF_THE_WEIGHTS = 0.5  # one array that happens to have a layer's shape is no copy of the model


def second_copies(residency: Residency, explanation: Explanation) -> Iterator[list[Holding]]:
    """Yields the rows of each copy.

    A copy has the weights' shapes, and is no argument of the step. It must also be spare: the device has that many
    arrays of those shapes beyond the ones that the step takes.
    """
    taken, weights = _argument_shapes(explanation)
    spare = sum(map(_counts, residency.holdings), Counter[str]()) - taken
    idle: defaultdict[tuple[str | None, str], list[Holding]] = defaultdict(list)
    for holding in residency.holdings:
        row = holding.row
        like_weights = _bytes_within(holding, Counter(dict.fromkeys(weights, row.count)))
        is_idle = row.kind == "variable" and not holding.is_argument and not row.growth_bytes
        if is_idle and like_weights >= _MOSTLY * row.bytes:
            idle[row.function, holding.variable].append(holding)
    # If a library has put the step's results into the model, then the model is the original, so it is judged last.
    for parts in sorted(idle.values(), key=lambda parts: parts[0].row.source == residency.step_source):
        size_bytes = sum(part.row.bytes for part in parts)
        is_spare = sum(_bytes_within(part, spare) for part in parts) >= _MOSTLY * size_bytes
        if is_spare and size_bytes >= _LEAST_OF_THE_WEIGHTS * weights.total():
            spare -= sum(map(_counts, parts), Counter[str]())
            yield parts


def _counts(holding: Holding) -> Counter[str]:
    return Counter({shape: count for shape, (count, _) in holding.shapes.items()})


def _bytes_within(holding: Holding, counts: Counter[str]) -> int:
    return sum(min(count, counts[shape]) * size_bytes for shape, (count, size_bytes) in holding.shapes.items())


def _argument_shapes(explanation: Explanation) -> tuple[Counter[str], Counter[str]]:
    """Gives the number of the step's arguments of each shape, and the bytes of its weights of each shape."""
    taken: Counter[str] = Counter()
    weights: Counter[str] = Counter()
    for buffer in peak.live_at_peak(explanation):
        if buffer.kind == "argument":
            shape = re.sub(r"\{.*", "", buffer.shape)  # f32[8,128]{1,0}
            taken[shape] += 1
            if buffer.role == Role.WEIGHTS.value:
                weights[shape] += buffer.bytes
    return taken, weights
