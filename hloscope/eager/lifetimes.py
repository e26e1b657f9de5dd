"""Eager mode holds each array until its last use, unless one of two things holds it longer.

The tape holds a forward value until its backward pass ends. And a function such as `softmax` is several ops from
one place in the user's code, whose caller holds the arguments until it returns.
"""

from __future__ import annotations

from hloscope.eager.ops import Array, Op
from hloscope.frameworks.base import Phase


def set_last_steps(order: list[Op], results: list[Array], tape_ends: list[int]) -> None:
    for op, (call_start, call_end), tape_end in zip(order, _calls(order), tape_ends, strict=True):
        for view in op.inputs:
            array = view.base
            if maker := array.op:
                last = call_end if maker.step < call_start else op.step
                if op.is_backward and not maker.is_backward and not array.is_static:
                    last, array.is_taped = tape_end, True
                if last > array.last:
                    array.last = last
    for array in results:
        array.base.last = len(order)


def _calls(order: list[Op]) -> list[list[int]]:
    """Returns, for each step, the first and last step of the run of forward ops that share its stack frame."""
    calls: list[list[int]] = []
    call, previous = [0, 0], None
    for step, op in enumerate(order):
        frame = None if op.is_backward else op.site.location
        if frame == previous and isinstance(frame, int):
            call[1] = step
        else:
            call, previous = [step, step], frame
        calls.append(call)
    return calls


def ends_of_tapes(order: list[Op]) -> list[int]:
    """Returns, for each step of a backward pass, that pass's last step."""
    ends, end, forward = [], -1, Phase.FORWARD
    for op in reversed(order):
        if op.phase is forward:
            end = -1  # any backward ops before this belong to an earlier training step
        elif end < 0 and op.is_backward:
            end = op.step
        ends.append(end)
    return ends[::-1]
