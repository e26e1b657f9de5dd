"""Estimates eager mode's memory from the unoptimised module: no fusion, no in-place reuse, and a gradient tape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter

from hloscope.eager.lifetimes import ends_of_tapes, set_last_steps
from hloscope.eager.ops import Op
from hloscope.eager.order import program_order
from hloscope.eager.repeats import OpKey, repeated_ops
from hloscope.eager.residuals import untraced_residuals
from hloscope.eager.trace import Trace
from hloscope.eager.updates import hold_trees, stage_by_stage
from hloscope.frameworks.base import Framework
from hloscope.frameworks.locator import Locator
from hloscope.memory.spans import series
from hloscope.model.eager import EagerArray, EagerOps, EagerRun, EagerSide
from hloscope.model.hlo import Module, Source

_NEGLIGIBLE_SHARE = 2**-18
"""Of the peak. An array this small is counted but not listed: it is too small for a finding, and most arrays are."""


@dataclass(frozen=True)
class Estimate:
    side: EagerSide
    dynamic_ops: Mapping[str, int]
    """Names of the ops whose result's size depends on data, with the bound."""
    dynamic_origins: tuple[Source | None, ...]
    """The lines where such sizes arise."""
    constant_sizes: frozenset[int]
    hides_transformations: bool
    """Whether a backward pass may have gone unseen. Asked here, where the module is parsed already."""
    order: list[Op] | None
    """The heaviest run, which `repeated` needs."""

    def without_trace(self) -> Estimate:
        return replace(self, order=None)

    @cached_property
    def repeated(self) -> frozenset[OpKey]:
        """Ops that the program computes again from the same operands, after letting go of the first result."""
        return repeated_ops(self.order or (), self.side.heaviest.ops)


def estimate_eager(module: Module, framework: Framework) -> Estimate:
    locator = Locator(module, framework)
    trace = Trace(module, framework, heaviest=True)
    order = program_order(trace)
    cheapest = heaviest = _run(trace, order, locator, framework)
    if trace.unknowns:
        other = Trace(module, framework, heaviest=False)
        cheapest = min(heaviest, _run(other, program_order(other), locator, framework), key=lambda run: run.peak_bytes)
    return Estimate(
        EagerSide("estimated", cheapest, heaviest, tuple(sorted(trace.unknowns))),
        trace.dynamic,
        tuple(dict.fromkeys(map(locator.source, trace.dynamic_origins))),
        frozenset(trace.constants.values()),
        framework.hides_transformations(module),
        order,
    )


def _run(trace: Trace, order: list[Op], locator: Locator, framework: Framework) -> EagerRun:
    stages = stage_by_stage(order) if framework.updates_whole_trees else []
    tape_ends, end = ends_of_tapes(order), len(order)
    set_last_steps(order, trace.results, tape_ends)
    hold_trees(stages, end)
    made = _arrays_made(order)
    if framework.keeps_untraced_residuals:
        made += untraced_residuals(order, tape_ends, trace.trips)
    spans = [(0, end, trace.resident_bytes), (end, end, trace.unmade_result_bytes)]
    live_bytes = series(chain(spans, map(itemgetter(0, 1, 2), made)), end + 1)
    floor = int(max(live_bytes) * _NEGLIGIBLE_SHARE)
    return EagerRun(_described(order, locator), live_bytes, [array for array in made if array[2] > floor])


def _described(order: list[Op], locator: Locator) -> EagerOps:
    """A stack frame alone decides the line, so each is looked up once. Without one, the op's name has a say."""
    names, sources = [], []
    lines: dict[object, Source | None] = {}
    for op in order:
        location = op.site.location
        if location in lines:
            source = lines[location]
        else:
            source = locator.source(op.site)
            if isinstance(location, int):
                lines[location] = source
        names.append(op.name)
        sources.append(source)
    return EagerOps([*names, "return"], [*sources, None])


def _arrays_made(order: list[Op]) -> list[EagerArray]:
    """What a joined op makes only for itself never exists outside its kernel."""
    return [
        (step, array.last if array.last > step else step, array.size_bytes, array.shape.text)
        for step, op in enumerate(order)
        for array in op.outputs
        if array.last >= 0 or array is op.outputs[-1]
    ]
