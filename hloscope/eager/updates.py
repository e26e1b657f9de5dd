"""Orders the optimizer's part of a step, where a framework maps each stage over the whole tree of weights.

Post-order would finish one weight before it starts the next, and hold one weight's temporaries. Eager mode holds whole
trees: the gradients, the new moments, their corrected copies and the updates.
"""

from __future__ import annotations

from collections import defaultdict

from hloscope.eager.ops import Op


def stage_by_stage(order: list[Op]) -> list[list[Op]]:
    """Reorders the ops after the last backward one, in place, and returns their stages."""
    start = next((op.step + 1 for op in reversed(order) if op.is_backward), len(order))
    waiting: dict[object, list[Op]] = defaultdict(list)
    for op in order[start:]:
        waiting[_place(op)].append(op)
    pending, stages = set(order[start:]), []
    for op in order[start:]:
        if op in pending:
            stage = _ready_with(op, waiting, pending)
            pending.difference_update(stage)
            stages.append(stage)
    order[start:] = [op for stage in stages for op in stage]
    for step in range(start, len(order)):
        order[step].step = step
    return stages


def _ready_with(op: Op, waiting: dict[object, list[Op]], pending: set[Op]) -> list[Op]:
    """Returns the ops from the same place in the code as `op` that could run now, with `op` first."""
    alike = [other for other in waiting.pop(_place(op), [op]) if other in pending]
    ready = [other for other in alike if pending.isdisjoint(other.producers)] or [op]
    if len(ready) > 1:  # or else they form a chain, such as a sum over the tree, and are not asked again
        waiting[_place(op)] = alike
    return ready


def _place(op: Op) -> object:
    return op.site.location, op.name


def hold_trees(stages: list[list[Op]], end: int) -> None:
    """A stage's operands live until it has done every weight, and the caller keeps the gradients until it returns."""
    for stage in stages:
        stage_end = stage[-1].step
        for op in stage:
            for view in op.inputs:
                array = view.base
                if array.op:
                    last = end if array.op.is_backward else stage_end
                    if last > array.last:
                        array.last = last
