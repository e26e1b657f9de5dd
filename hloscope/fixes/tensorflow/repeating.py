"""Makes a backward branch or loop body compute the forward values that it needs, instead of being handed them.

Take a body `y = sin(x @ w)`. Its gradient asks for `x @ w`, which TensorFlow would stack for every trip. Here the
product is copied into the backward body, where it asks for `x` and `w` in turn. Those are inputs of the body, so
TensorFlow hands them over as usual, and only `x` is stacked.

The traced ops are copied. Calling the user's Python again would be wrong: by then, the names that its closures read
have other values. No barrier is needed, since XLA merges no work across two conditionals or two loops.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow.copying import copy_op
from hloscope.fixes.tensorflow.effects import can_be_repeated


class Repeater:
    def __init__(self, forward: Any, backward: Any, *, is_loop: bool) -> None:
        self._forward, self._backward = forward, backward
        self._copies: dict[Any, Any] = {}
        self._inputs = {tensor.op for tensor in forward.inputs}
        self._carried_lists = _carried_lists(forward) if is_loop else set()

    def takes(self, tensor: Any) -> bool:
        """Tells whether the tensor can be computed again. TensorFlow keeps any other from the forward pass."""
        if tensor.graph is not self._forward or tensor.op in self._inputs or tensor.dtype == tf.resource:
            return False
        return self._carried_lists.isdisjoint(map(id, tensor.op.inputs)) and can_be_repeated(tensor.op)

    def repeated(self, tensor: Any) -> Any:
        pending = [tensor]
        while pending:
            if self._is_copied(pending[-1]):
                pending.pop()
            elif missing := [each for each in pending[-1].op.inputs if not self._is_copied(each) and self.takes(each)]:
                pending += missing
            else:
                op = pending.pop().op
                with self._backward.as_default():
                    inputs = list(map(self._backward.capture, op.inputs))
                    self._copies[op] = copy_op(op, inputs, op.name.rpartition("/")[2])
        return self._copies[tensor.op].outputs[tensor.value_index]

    def _is_copied(self, tensor: Any) -> bool:
        """A nested loop, conditional or call gains outputs when it is differentiated, and is then copied again."""
        return tensor.op in self._copies and tensor.value_index < len(self._copies[tensor.op].outputs)


def _carried_lists(body: Any) -> set[int]:
    """Gives the `id` of each TensorArray that goes from trip to trip. To repeat an op on one would stack all of it."""
    captured = set(map(id, body.internal_captures))
    carried = {id(tensor) for tensor in body.inputs if tensor.dtype == tf.variant} - captured
    for op in body.get_operations():
        if not carried.isdisjoint(map(id, op.inputs)):
            carried |= {id(output) for output in op.outputs if output.dtype == tf.variant}
    return carried
