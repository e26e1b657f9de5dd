"""Estimates eager mode's memory by replaying the unoptimised module, with no fusion and no reuse in place.

The replay has three parts. trace.py turns the instructions back into the ops that the framework would dispatch one by
one. order.py puts those in the order in which the program probably ran them. lifetimes.py gives each array its last
step: that of its last reader, unless the tape holds it longer, or a variable does (variables.py). residuals.py adds
what JAX makes only when it runs op by op. The need at a step is the sum of what is alive then.

Take the gradient of `sin(sin(x))` for a cotangent g, where every array is 1 MiB and the arguments x and g are always
alive:

    step  op            alive     MiB
    0     s = sin(x)    s         3
    1     c = cos(s)    s s' c    5     s' is the copy that jax.numpy makes of a differentiated operand
    2     d = cos(x)    c d       4     nothing reads s again, but the tape holds c and d
    3     h = g * c     c d h     5
    4     r = h * d     c d h r   6     c has been read, but the tape holds it until the backward pass ends

The estimate is 6 MiB. A real run needs 7, since it also holds `sin(s)`, which tracing has dropped.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter

from hloscope.eager.lifetimes import ends_of_tapes, hold_cotangents, set_last_steps
from hloscope.eager.ops import Op
from hloscope.eager.order import program_order
from hloscope.eager.repeats import OpKey, repeated_ops
from hloscope.eager.residuals import untraced_arrays
from hloscope.eager.trace import Trace
from hloscope.eager.updates import hold_trees, stage_by_stage
from hloscope.eager.variables import hold_variables
from hloscope.frameworks.base import Framework
from hloscope.frameworks.locator import Locator
from hloscope.memory.spans import series
from hloscope.model.eager import EagerOps, EagerRun, EagerSide
from hloscope.model.hlo import Module, Source

_SMALL_SHARE = 2**-8
"""Variables and passing copies are followed only for arrays of this share of the arguments and the tape, or more.

A deep model has no such array. Its estimate would gain nothing from the work, and it is the one that takes long.
"""
_NEGLIGIBLE_SHARE = 2**-18
"""An array below this share of the peak is counted but not listed. Most are, and none could make a finding."""


@dataclass(frozen=True)
class Estimate:
    side: EagerSide
    dynamic_ops: Mapping[str, int]
    """This maps the name of each op whose result's size depends on data to the bound on that size."""
    dynamic_origins: tuple[Source | None, ...]
    """Sizes that depend on data arise on these lines."""
    constant_sizes: frozenset[int]
    hides_transformations: bool
    """If true, a backward pass may have gone unseen. It is worked out here, where the module is parsed already."""
    order: list[Op] | None
    """`repeated` needs the ops of the heaviest run. They are dropped before an estimate goes to another process."""

    def without_trace(self) -> Estimate:
        return replace(self, order=None)

    @cached_property
    def repeated(self) -> frozenset[OpKey]:
        """Finds the ops that are computed again from the same operands, after the first result was let go."""
        return repeated_ops(self.order or (), self.side.heaviest.ops)


def estimate_eager(module: Module, framework: Framework) -> Estimate:
    locator = Locator(module, framework)
    trace = Trace(module, framework, heaviest=True)
    order = program_order(trace)
    cheapest = heaviest = _run(trace, order, module, locator, framework)
    if trace.unknowns:
        other = Trace(module, framework, heaviest=False)
        cheapest = min(
            heaviest, _run(other, program_order(other), module, locator, framework), key=lambda run: run.peak_bytes
        )
    return Estimate(
        EagerSide("estimated", cheapest, heaviest, tuple(sorted(trace.unknowns))),
        trace.dynamic,
        tuple(dict.fromkeys(map(locator.source, trace.dynamic_origins))),
        frozenset(trace.constants.values()),
        framework.hides_transformations(module),
        order,
    )


def _run(trace: Trace, order: list[Op], module: Module, locator: Locator, framework: Framework) -> EagerRun:
    stages = stage_by_stage(order) if framework.updates_whole_trees else []
    tape_ends, end = ends_of_tapes(order), len(order)
    taped_bytes = set_last_steps(order, trace.results, tape_ends, framework)
    hold_trees(stages, end)
    if framework.keeps_untraced_residuals:
        hold_cotangents(order)
    least_bytes = int((trace.resident_bytes + taped_bytes) * _SMALL_SHARE)
    has_large_arrays = trace.largest_bytes >= least_bytes
    if has_large_arrays:
        hold_variables(order, module, least_bytes)
    for stack in reversed(trace.stacks):  # an outer loop's stacks come last, and may hold an inner loop's
        if stack.newest:
            stack.newest.owner.last = max(stack.newest.owner.last, stack.last)
    made = [
        (step, array.last if array.last > step else step, array.size_bytes, array.shape.text)
        for step, op in enumerate(order)
        for array in op.outputs
        # What a joined op makes only for itself never leaves its kernel, and a stack that nothing reads is not kept.
        if array.last >= 0 or (array is op.outputs[-1] and not array.is_stack)
    ]
    if framework.keeps_untraced_residuals:
        made += untraced_arrays(order, tape_ends, module, framework, least_bytes if has_large_arrays else None)
    spans = [(0, end, trace.resident_bytes), (end, end, trace.unmade_result_bytes)]
    live_bytes = series(chain(spans, map(itemgetter(0, 1, 2), made)), end + 1)
    floor = int(max(live_bytes) * _NEGLIGIBLE_SHARE)
    return EagerRun(_described(order, locator), live_bytes, [array for array in made if array[2] > floor])


def _described(order: list[Op], locator: Locator) -> EagerOps:
    """Lists each op's name and source line. A stack frame alone decides the line, so each is looked up once."""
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
