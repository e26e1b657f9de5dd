"""Chooses what to recompute: whole layers at any depth, or runs of a functional model's calls.

The step is seen as a row of sizes, one for each call, in the order of the forward pass. A recomputed unit keeps only
what leaves it. In the backward pass it needs its own sizes again, on top of all that was kept before it. These are
estimates, and only propose: the compiler judges each plan.

Take six layers that each hold 10 and hand on 1, and a limit of 32. The first three become a unit, which needs 30 and
keeps 1. The other three then fit as they are, with 1 + 30, so they are not recomputed. A bisection finds the lowest
limit that some choice of units meets. This differs from `memory.cutting`, which may cut anywhere: a unit must be one
layer or one model's consecutive calls, at whichever depth suits it, and must hold nothing that cannot run twice.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import keras

from hloscope.fixes.keras import internals
from hloscope.fixes.keras.hooks import Run
from hloscope.fixes.keras.survey import Call
from hloscope.memory.cutting import ForwardRow
from hloscope.memory.spans import Span

_LEAST_SHARE = 0.01
"""A unit that frees less than this share of all that is held is not worth a line of code."""
_PRECISION = 0.01
_MOST_CUTS = 200
"""A functional model is cut at no more places than this, since the runs between them are quadratic in number."""


@dataclass(frozen=True)
class Unit:
    """A layer or a run that could be recomputed. It covers the row from `start` to `stop`."""

    call: Call
    run: Run | None
    """The unit is this slice of the call's parts, or the whole call if it is None."""
    start: int
    stop: int
    kept_bytes: int


class Row:
    def __init__(self, root: Call, held: Mapping[Call, int]) -> None:
        self._held = held
        self._sizes: list[int] = []
        self._spans: dict[Call, tuple[int, int]] = {}
        self._lay_out(root)
        self._sums = [0, *accumulate(self._sizes)]
        self.span = self._spans[root]
        barred = [0, *accumulate(any(c.objection for c in _hidden(call)) for call in self._spans)]
        units = [
            unit for call in self._spans for unit in self._units_of(call) if barred[unit.start] == barred[unit.stop]
        ]
        self._units = [u for u in units if self.bytes_in(u) - u.kept_bytes > _LEAST_SHARE * self._sums[-1]]

    def _lay_out(self, call: Call) -> None:
        """Appends a call to the row. Its own size comes after its parts', so `_spans` is in the order of the row."""
        start = len(self._sizes)
        for part in () if _is_recurrent(call) else call.parts:
            self._lay_out(part)
        self._sizes.append(sum(self._held[each] for each in _hidden(call)))
        self._spans[call] = start, len(self._sizes)

    def _units_of(self, call: Call) -> Iterator[Unit]:
        if isinstance(call.layer, keras.Layer):
            yield Unit(call, None, *self._spans[call], sum(call.output_bytes))
        if not call.nodes:
            return
        count, values = len(call.parts), _carried(call)
        row, width = ForwardRow(values, [0] * count), math.ceil(count / _MOST_CUTS)
        cuts = [0, *(row.narrowest(range(at, min(at + width, count))) for at in range(1, count, width)), count]
        for at, first in enumerate(cuts):
            leaving = [(made, last_use, size) for made, last_use, size in values if made >= first]
            for stop in cuts[at + 1 :]:
                if stop - first > 1:
                    kept_bytes = sum(size for made, last_use, size in leaving if made < stop <= last_use)
                    span = self._spans[call.parts[first]][0], self._spans[call.parts[stop - 1]][1]
                    yield Unit(call, (first, stop), *span, kept_bytes)

    def bytes_in(self, unit: Unit) -> int:
        return self._sums[unit.stop] - self._sums[unit.start]

    def plan(self, span: tuple[int, int], *, ambition: float = 1, weight: float = 1) -> list[Unit]:
        """Chooses units strictly inside the span, for `ambition` of the largest saving that can be had.

        A recomputed unit is taken to need `weight` times its sizes, so a larger weight gives smaller units.
        """
        inside = [u for u in self._units if span[0] <= u.start and u.stop <= span[1] and (u.start, u.stop) != span]
        whole_bytes = self._sums[span[1]] - self._sums[span[0]]
        low, high = 0.0, float(whole_bytes)
        while high - low > _PRECISION * high:
            middle = (low + high) / 2
            low, high = (middle, high) if self._within(span, inside, middle, weight) is None else (low, middle)
        return self._within(span, inside, high + (1 - ambition) * (whole_bytes - high), weight) or []

    def _within(self, span: tuple[int, int], units: Sequence[Unit], limit: float, weight: float) -> list[Unit] | None:
        """Chooses units so that the need stays within the limit, or gives None if no choice does.

        For each place it finds the choice that keeps the least, and stops once the rest fits as it is.
        """
        ending: dict[int, list[Unit]] = {}
        for unit in units:
            ending.setdefault(unit.stop, []).append(unit)
        best: dict[int, tuple[float, list[Unit]]] = {span[0]: (0, [])}
        for at in range(span[0], span[1] + 1):
            if at > span[0]:
                best[at] = best[at - 1][0] + self._sizes[at - 1], best[at - 1][1]
            for unit in ending.get(at, ()):
                kept, chosen = best[unit.start]
                if kept + weight * self.bytes_in(unit) <= limit and kept + unit.kept_bytes < best[at][0]:
                    best[at] = kept + unit.kept_bytes, [*chosen, unit]
            if best[at][0] + self._sums[span[1]] - self._sums[at] <= limit:
                return best[at][1]
        return None


def _is_recurrent(call: Call) -> bool:
    return isinstance(call.layer, keras.layers.RNN)


def _hidden(call: Call) -> list[Call]:
    """Lists the calls that one size stands for. A cell is traced once and runs often, so it counts with its layer."""
    return list(call.walk()) if _is_recurrent(call) else [call]


def _carried(call: Call) -> list[Span]:
    """Gives, for each tensor of a functional model, the call that makes it, the last that uses it, and its bytes."""
    nodes = call.nodes or []
    last_use = {id(x): at for at, node in enumerate(nodes) for x in node.input_tensors}
    last_use |= dict.fromkeys(map(id, internals.outputs_of(call.layer)), len(nodes))
    return [
        (at, last_use.get(id(x), at), size)
        for at, (node, part) in enumerate(zip(nodes, call.parts, strict=True))
        for x, size in zip(node.outputs, part.output_bytes, strict=False)
    ]
