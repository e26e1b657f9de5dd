"""Finds the best way to have a large buffer only in parts, and which other buffers then shrink with it.

Each dimension of the buffer gives a trail through the program, and each trail offers two extents. The wide one is all
that has the axis, as when a `vmap` becomes a `lax.map`. The narrow one is only the large values around the buffer, as
when logits are chunked. For logits of [batch, tokens, vocabulary] there are three trails. The first two need one pass
and cut the inputs, and the third needs three passes, so the batch is chosen unless it is too short to save much.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from hloscope.attribution.axes.matching import Matcher, elements_of
from hloscope.attribution.axes.origin import Mapper, arguments_along, find_mapper, mapped_depth, vmap_levels
from hloscope.attribution.axes.program import Array
from hloscope.attribution.axes.trail import Trail
from hloscope.attribution.origins import Attribution
from hloscope.attribution.roles import Roles
from hloscope.frameworks.base import Phase
from hloscope.frameworks.transformations import is_differentiated_around
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import saving, shrink
from hloscope.memory.spans import Span
from hloscope.model.hlo import Source
from hloscope.model.roles import Role

CHUNKS = 16
"""A remedy that works in parts is assumed to use this many."""
_WIDE = 256
"""Values that are this many times smaller than the buffer do not decide how many passes the wide extent needs."""
_MOST_PASSES = 3
"""A softmax along the axis needs this many. Each pass computes the values again, so more is no remedy to offer."""
_NEARLY_AS_GOOD, _ENOUGH_PARTS = 0.75, 4
"""A way that saves this share of what the best does is preferred if it is easier to apply. Four parts save that."""


@dataclass(frozen=True)
class Parts:
    """This is one way to run a piece of the program in parts."""

    trail: Trail
    buffers: list[Buffer]
    """These temporaries shrink, whichever cause they belong to."""
    length: int
    count: int
    passes: int
    mapper: Mapper | None
    is_differentiated: bool
    """This is true if a loop over the parts would lie under `grad`, and so needs a checkpoint."""
    is_wide: bool
    """This is true if all that has the axis runs in parts. Under `grad` those are microbatches."""
    edit: list[Span]

    @property
    def is_microbatch(self) -> bool:
        return self.is_wide and self.is_differentiated


class PartFinder:
    def __init__(self, attribution: Attribution, roles: Roles, quote: Callable[[Source], str | None]) -> None:
        self._attribution, self._roles, self._quote, self._timeline = attribution, roles, quote, attribution.timeline
        self._found: dict[Buffer, Parts | None] = {}

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self._attribution)

    def around(self, buffer: Buffer) -> Parts | None:
        """Gives the easiest way that saves nearly as much as any, or None if no axis of the buffer can be cut."""
        if buffer not in self._found:
            ways = self._ways(buffer)
            savings = [saving(self._timeline, way.edit) for way in ways]
            good = [way for way, saved in zip(ways, savings, strict=True) if saved >= _NEARLY_AS_GOOD * max(savings)]
            self._found[buffer] = min(good, key=self._difficulty, default=None)
        return self._found[buffer]

    def _ways(self, buffer: Buffer) -> list[Parts]:
        program, seed = self.matcher.program, self.matcher.array_of(buffer)
        if seed is None:
            return []
        ways, mapped = [], []
        for trail in (Trail(program, seed, at) for at, size in enumerate(seed.shape.dimensions) if size > 1):
            if mapped_depth(trail):
                mapped.append(trail)  # which vmap each belongs to shows only when all are known
            elif way := self._along(buffer, trail, None):
                ways.append(way)
                # Following an axis through a large model takes long, and no other does much better than the inputs'.
                if not mapped and way.passes == 1 and self.cuts_inputs(way.trail) and way.count >= _ENOUGH_PARTS:
                    return ways
        levels = vmap_levels(mapped)
        return ways + [way for trail in mapped if (way := self._along(buffer, trail, levels.get(trail)))]

    def cuts_inputs(self, trail: Trail) -> bool:
        return any(self._roles.arguments.roles.get(number) is Role.INPUTS for number in arguments_along(trail))

    def _difficulty(self, way: Parts) -> tuple[int, ...]:
        """It is best to leave no large value whole, then to replace the outermost vmap, and then to cut the inputs."""
        is_stopped = not all(map(way.trail.is_in_parts, way.trail.nearby))
        is_replaced = way.mapper is not None and not way.is_differentiated
        level = way.mapper.level if way.mapper else 0
        return is_stopped, way.passes, not is_replaced, not self.cuts_inputs(way.trail), level

    def _along(self, buffer: Buffer, trail: Trail, level: int | None) -> Parts | None:
        seed, timeline, framework = trail.seed, self._timeline, trail.program.framework
        length = min(array.shape.dimensions[trail.positions[array]] for array in trail.nearby)
        # A device that has only its share of the axis cannot cut that into as many parts.
        shares = 1 if length in buffer.value.shape.dimensions else max(seed.elements // max(elements_of(buffer), 1), 1)
        count = min(CHUNKS, length // shares)
        if count < 2 or not trail.is_in_parts(seed):
            return None
        mapper = find_mapper(trail, level, self._quote) if level else None
        names = map(trail.program.name, trail.axes)
        if mapper:
            is_differentiated = any(is_differentiated_around(name, mapper.level) for name in names)
        else:
            is_differentiated = any(map(framework.is_backward, names))

        def extent(*, is_wide: bool) -> Parts | None:
            arrays: Collection[Array] = trail.positions if is_wide else trail.nearby
            passes = trail.passes([a for a in arrays if a.elements * _WIDE > seed.elements and trail.is_in_parts(a)])
            is_microbatch = is_wide and is_differentiated
            if passes > (1 if is_microbatch else _MOST_PASSES):
                return None
            buffers = [b for b in self.matcher.buffers_in_parts(trail, arrays) if not self._is_gradient(b)]
            edit = shrink(timeline, buffers, math.ceil(length / count) / length)
            edit += self._accumulators() if is_microbatch else []
            parts = Parts(trail, buffers, length, count, passes, mapper, is_differentiated, is_wide, edit)
            return parts if buffer in buffers else None

        if not is_differentiated:
            # Whatever a vmap maps can run in parts. Elsewhere, a large value that stays whole ends the extent.
            return ((mapper or not trail.has_large_whole_values) and extent(is_wide=True)) or extent(is_wide=False)
        # Microbatches are the larger change. They are the remedy only if a chunk would leave most short-lived values,
        # or would have to be put around a model that is checkpointed already.
        chunk = extent(is_wide=False)
        idle = (Role.ACTIVATIONS, Role.GRADIENTS)
        passing = {b: size for b, size in timeline.at_peak.items() if b.is_temporary and self._roles.of(b) not in idle}
        is_enough = chunk and 2 * sum(passing.get(b, 0) for b in chunk.buffers) >= sum(passing.values())
        is_most = 2 * len(trail.nearby) > len(trail.positions)
        is_checkpointed = is_most and Phase.RECOMPUTED in map(framework.phase, trail.nearby_names)
        return chunk if is_enough and not is_checkpointed else extent(is_wide=True) or chunk

    def _is_gradient(self, buffer: Buffer) -> bool:
        return self._roles.of(buffer) is Role.GRADIENTS

    def _accumulators(self) -> list[Span]:
        """The sum of the microbatches' gradients is held throughout, beside each one's own."""
        timeline = self._timeline
        gradient_bytes = sum(b.size_bytes for b in timeline.sizeable if self._is_gradient(b))
        return [(0, len(timeline.live_bytes), min(gradient_bytes, self._roles.at_peak[Role.WEIGHTS]))]
