"""Eager mode holds each array until its last use, or for longer if the tape or the backward pass holds it."""

from __future__ import annotations

from hloscope.eager.ops import Array, Op
from hloscope.frameworks.base import Framework, Phase


def set_last_steps(order: list[Op], results: list[Array], tape_ends: list[int], framework: Framework) -> int:
    """Sets each array's `is_taped` and `last`, and returns the bytes that are taped."""
    taped_bytes = 0
    is_inner, tapes_operands = framework.is_differentiated_backward, framework.tapes_operands
    for op, tape_end in zip(order, tape_ends, strict=True):
        step, is_backward = op.step, op.is_backward
        if not op.follows_backward and tape_end > step and tapes_operands(op.name):
            step = tape_end
        for view in op.inputs:
            array, last = view.base, step
            maker = array.op if is_backward and not array.is_static else None
            # For a second derivative, the inner backward pass is part of the outer forward pass.
            if maker and (not maker.follows_backward or (is_inner(maker.name) and not is_inner(op.name))):
                if not array.is_taped:
                    taped_bytes += array.size_bytes
                last, array.is_taped = tape_end, True
            if last > array.last:
                array.last = last
    for array in results:
        array.base.last = len(order)
    return taped_bytes


def hold_cotangents(order: list[Op]) -> None:
    """Holds the cotangents that JAX's backward pass leaves in the variables of its own loop.

    The rule of each op but a product returns its cotangent to that loop, which adds it to the sum so far. Both stay in
    variables until the next such rule has returned.
    """
    held: list[Array] = []
    backward = Phase.BACKWARD
    for op in order:
        if op.phase is not backward or not op.outputs or op.outputs[-1].is_static:
            continue
        opcode = op.instruction.opcode
        if opcode == "add":
            if held and held[0] in op.inputs:
                held.append(op.outputs[-1])
        elif opcode not in ("multiply", "dot"):
            for array in held:
                array.last = max(array.last, op.step)
            held = op.outputs[-1:] if opcode != "while" else []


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
