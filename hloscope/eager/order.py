"""Recovers program order for a trace. The dump lists instructions in post-order, which is another order.

The ops are walked from the results, and the operand with the longest history is taken first. In `total = f(x) + total`,
repeated ten times, that runs each `f(x)` just before its sum, where the dump lists all ten before the first sum. With
a backward pass, a second walk moves residuals and weight gradients up to the ops that they were made beside.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import attrgetter

from hloscope.eager.ops import Op
from hloscope.eager.trace import Trace
from hloscope.frameworks.base import Phase

_DEPTH = attrgetter("depth")


def program_order(trace: Trace) -> list[Op]:
    """Sets each op's `step`. Backward ops that no result needs are left out; eager mode never makes them."""
    forward, has_backward = _link(trace.ops)
    roots = sorted((array.op for array in trace.results if array.op), key=_DEPTH, reverse=True)
    if has_backward:
        # The forward pass runs whole, even where the branch that was taken leaves the gradient zero.
        roots += sorted(forward, key=_DEPTH, reverse=True)
        order = _deepest_first(_hoisted(_deepest_first(roots, visit=1)), visit=2)
    else:
        order = _deepest_first(roots, visit=1)
    for step, op in enumerate(order):
        op.step = step
    return order


def _link(ops: list[Op]) -> tuple[list[Op], bool]:
    """Sets each op's `producers`, deepest first, and its `follows_backward`.

    Returns the ops that do not follow a backward pass, and whether there is such a pass.
    """
    forward, has_backward = [], False
    for op in ops:
        producers, follows_backward = [], False
        for array in op.inputs:
            if producer := array.op:
                producers.append(producer)
                if producer.follows_backward:
                    follows_backward = True
        if len(producers) > 1:
            producers.sort(key=_DEPTH, reverse=True)
        op.producers, op.follows_backward = producers, follows_backward
        if op.is_backward:
            has_backward = True
        if not follows_backward and op.outputs and not op.outputs[-1].is_static:  # a constant is only a placeholder
            if op.is_backward:
                op.follows_backward = True
            elif not op.is_optional:
                forward.append(op)
    return forward, has_backward


def _deepest_first(roots: Iterable[Op], visit: int) -> list[Op]:
    """Lists ops in post-order. The operand with the longest history comes first, as it was usually written first.

    `visit` marks the ops that this call has seen, and must be new in each call.
    """
    order: list[Op] = []
    path: list[tuple[Op, Iterator[Op]]] = []
    for op in roots:
        if op.visit == visit:
            continue
        op.visit, remaining = visit, iter(op.producers)
        while True:
            for producer in remaining:
                if producer.visit != visit:
                    path.append((op, remaining))
                    producer.visit, op, remaining = visit, producer, iter(producer.producers)
                    break
            else:
                order.append(op)
                if not path:
                    break
                op, remaining = path.pop()
    return order


def _hoisted(order: list[Op]) -> list[Op]:
    """Side results of differentiation move up to where their inputs are made. `step` holds the sort key for now.

    Eager mode computes a residual with its forward op, and a weight's gradient with its layer's. Post-order leaves
    both until something asks for them. Ops that get no key are pulled in by their first user.
    """
    first_backward = next((at for at, op in enumerate(order) if op.follows_backward), len(order))
    cotangents = _chain_of_cotangents(order)
    marks_forward = any(op.phase is Phase.FORWARD for op in order)
    for at, op in enumerate(order):
        stays = op in cotangents if op.is_backward else at < first_backward or op.follows_backward
        op.step = at if stays else _hoisted_step(op, first_backward, marks_forward)
    return sorted([op for op in order if op.step >= 0], key=attrgetter("step")) + order


def _chain_of_cotangents(order: list[Op]) -> set[Op]:
    """Returns the longest chain of backward ops, which carries the cotangent from layer to layer."""
    chain: set[Op] = set()
    link = max([op for op in order if op.is_backward], key=_DEPTH, default=None)
    while link and link not in chain:
        chain.add(link)
        for producer in link.producers:
            if producer.follows_backward:
                link = producer
                break
    return chain


def _hoisted_step(op: Op, first_backward: int, marks_forward: bool) -> int:
    """Returns the step of the op's last producer in the same pass, or -1 to leave the op to its first user."""
    is_forward = not op.is_backward and op.phase is Phase.FORWARD
    if marks_forward and not is_forward and not op.is_backward:
        return -1
    step = -1
    for producer in op.producers:
        if producer.step > step and producer.follows_backward == op.is_backward:
            step = producer.step
    return max(first_backward - 1, 0) if step < 0 and is_forward else step
