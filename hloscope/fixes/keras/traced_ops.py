"""A traced graph whose ops are copied into the step: once for the forward pass, and again with their gradients.

To call it as a function would be simpler. But where a gradient needs a shape from such a call, TensorFlow makes all of
the call's inputs compile-time constants, the weights among them, and compiles again at every step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow.copying import copy_op


@dataclass(frozen=True)
class TracedOps:
    """Some ops of a traced graph, with the tensors of that graph that are their inputs and outputs."""

    graph: Any
    ops: Sequence[Any]
    inputs: Sequence[Any]
    handles: Sequence[Any]
    """The ops reach their variables through these handles."""
    outputs: Sequence[Any]

    def copied(self, inputs: Sequence[Any], handles: Sequence[Any]) -> list[Any]:
        """Copies the ops into the graph that is being traced, and gives their outputs. No tape sees the copies."""
        tensors = {id(inside): outside for outside, inside in self.graph.captures}
        tensors.update(zip(map(id, self.inputs), inputs, strict=True))
        tensors.update(zip(map(id, self.handles), handles, strict=True))
        copies: dict[Any, Any] = {}
        pending = list(reversed(self.ops))
        while pending:  # A loop that has been differentiated has inputs that were made after it.
            op = pending[-1]
            if op in copies or (op.outputs and id(op.outputs[0]) in tensors):
                pending.pop()
            elif missing := [each.op for each in op.inputs if id(each) not in tensors]:
                pending += missing
            else:
                after = [copies[each] for each in op.control_inputs if each in copies]
                with tf.compat.v1.get_default_graph().control_dependencies(after):
                    copies[op] = copy_op(op, [tensors[id(each)] for each in op.inputs], op.name)
                tensors.update(zip(map(id, op.outputs), copies[op].outputs, strict=True))
        return [tensors[id(each)] for each in self.outputs]

    def gradient(self, cotangents: Mapping[int, Any]) -> tuple[TracedOps, list[Any]]:
        """Adds the gradient's ops, for cotangents that are keyed by the position of their output.

        The first result takes the inputs and then the flattened cotangents. The second has the gradient of each input
        and handle, or None, and flattened it is the first one's outputs. A sparse gradient stays sparse, since an
        optimizer such as Adam does something else with repeated rows than with their sum. The ops are built in the
        traced graph, where a `tf.custom_gradient` finds the tensors of its closure.
        """
        known, outputs = len(self.graph.get_operations()), [self.outputs[at] for at in cotangents]
        with self.graph.as_default():
            like = [*cotangents.values()]
            fed = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in flattened(like)]
            found = tf.gradients(outputs, [*self.inputs, *self.handles], packed(like, fed))
        ops = [*self.ops, *self.graph.get_operations()[known:]]
        return TracedOps(self.graph, ops, [*self.inputs, *fed], self.handles, flattened(found)), found


def flattened(gradients: Sequence[Any]) -> list[Any]:
    """Lists the tensors of gradients that may be dense, sparse or None."""
    return [each for each in tf.nest.flatten(gradients, expand_composites=True) if each is not None]


def packed(like: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """Puts flattened tensors back into gradients with the structure of `like`."""
    given = iter(tensors)
    leaves = [None if each is None else next(given) for each in tf.nest.flatten(like, expand_composites=True)]
    return list(tf.nest.pack_sequence_as(like, leaves, expand_composites=True))
