"""Recovers program order for a trace. The dump lists instructions in post-order, which is another order."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

from hloscope.memory.eager_trace import BACKWARD, FORWARD, Op, Trace

_DEPTH = attrgetter("depth")


def program_order(trace: Trace) -> list[Op]:
    """Sets each op's `step`. Backward ops that no result needs are left out; eager mode never makes them."""
    roots = sorted((array.op for array in trace.results if array.op), key=_DEPTH, reverse=True)
    has_backward = any(op.phase == BACKWARD for op in trace.ops)
    if has_backward:
        # The forward pass runs whole, even where the branch that was taken leaves the gradient zero.
        forward = [op for op in trace.ops if op.phase != BACKWARD and not _is_placeholder(op)]
        late = _downstream_of_backward(trace.ops)
        roots += sorted((op for op in forward if op not in late), key=_DEPTH, reverse=True)
    order = _deepest_first(roots)
    if has_backward:
        order = _deepest_first(_hoisted(order, late))
    for step, op in enumerate(order):
        op.step = step
    return order


def _is_placeholder(op: Op) -> bool:
    return all(array.is_static for array in op.outputs)


def _downstream_of_backward(ops: list[Op]) -> set[Op]:
    late: set[Op] = set()
    for op in ops:
        if op.phase == BACKWARD:
            if not _is_placeholder(op):
                late.add(op)
            continue
        for array in op.inputs:
            if array.op in late:
                late.add(op)
                break
    return late


def _deepest_first(roots: Iterable[Op]) -> list[Op]:
    """Post-order, taking the operand with the longest history first: it was written first, as a rule."""
    order: list[Op] = []
    done: dict[Op, bool] = {}
    for root in roots:
        pending = [root]
        while pending:
            op = pending[-1]
            state = done.get(op)
            if state is None:
                done[op] = False
                waiting = [array.op for array in op.inputs if array.op and array.op not in done]
                if waiting:
                    if len(waiting) > 1:
                        waiting.reverse()
                        waiting.sort(key=_DEPTH)
                    pending += waiting
                    continue
            pending.pop()
            if not state:
                done[op] = True
                order.append(op)
    return order


def _hoisted(order: list[Op], late: set[Op]) -> list[Op]:
    """Side results of differentiation move up to where their inputs are made.

    Eager mode computes a residual with its forward op, and a weight's gradient with its layer's. Post-order leaves
    both until something asks for them. Ops that are left out here are pulled in by their first user.
    """
    first_backward = next((at for at, op in enumerate(order) if op in late), len(order))
    # The longest history among the backward ops is the chain of cotangents, which stays where it is.
    spine: set[Op] = set()
    link = max((op for op in order if op.phase == BACKWARD), key=_DEPTH, default=None)
    while link and link not in spine:
        spine.add(link)
        link = max((array.op for array in link.inputs if array.op in late and array.op), key=_DEPTH, default=None)
    keys: dict[Op, int] = {}
    has_markers = any(op.phase == FORWARD for op in order)
    for at, op in enumerate(order):
        is_forward = op not in late and op.phase != BACKWARD
        if at < first_backward and op.phase != BACKWARD:
            keys[op] = at
        elif is_forward:
            anchors = [keys[a.op] for a in op.inputs if a.op in keys]
            if op.phase == FORWARD or (anchors and not has_markers):
                keys[op] = max(anchors, default=first_backward - 1)
        elif op.phase != BACKWARD or op in spine:
            keys[op] = at
        elif anchors := [keys[a.op] for a in op.inputs if a.op in keys and a.op in late]:
            keys[op] = max(anchors)
    return sorted(keys, key=keys.__getitem__) + order
