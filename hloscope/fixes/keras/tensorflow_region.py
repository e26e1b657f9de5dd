"""A traced graph whose ops are copied into the step: once for the forward pass, and again with their gradients.

To call it as a function would be simpler. But where a gradient needs a shape from such a call, TensorFlow makes all of
the call's inputs compile-time constants, the weights among them, and compiles again at every step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow.effects import functions_of
from hloscope.fixes.tensorflow.internals import copy_handle_data

_COLOCATION = "_class"  # it names ops of the traced graph


@dataclass(frozen=True)
class Region:
    graph: Any
    ops: Sequence[Any]
    inputs: Sequence[Any]
    handles: Sequence[Any]
    """Of the variables that it uses."""
    outputs: Sequence[Any]
    """All are tensors of `graph`."""

    def copied(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs for these inputs, in the graph that is being traced. No tape sees the copies."""
        tensors = {id(inside): outside for outside, inside in self.graph.captures}
        tensors.update(zip(map(id, self.inputs), inputs, strict=True))
        copies: dict[Any, Any] = {}
        pending = list(reversed(self.ops))
        while pending:  # a loop that has been differentiated has inputs that are younger than itself
            op = pending[-1]
            if op in copies or (op.outputs and id(op.outputs[0]) in tensors):
                pending.pop()
            elif missing := [each.op for each in op.inputs if id(each) not in tensors]:
                pending += missing
            else:
                after = [copies[each] for each in op.control_inputs if each in copies]
                copies[op] = _copy(op, [tensors[id(each)] for each in op.inputs], after)
                tensors.update(zip(map(id, op.outputs), copies[op].outputs, strict=True))
        return [tensors[id(each)] for each in self.outputs]

    def gradient(self, cotangents: Mapping[int, Any]) -> tuple[Region, list[Any]]:
        """The region that takes the inputs and then the flattened cotangents, given by the position of their output.

        The list has the gradient of each input and handle, or None. Flattened, it is that region's outputs. A sparse
        gradient stays sparse, since an optimizer such as Adam does something else with repeated rows than with their
        sum. The ops are built in the traced graph, where a `tf.custom_gradient` finds the tensors of its closure.
        """
        known, outputs = len(self.graph.get_operations()), [self.outputs[at] for at in cotangents]
        with self.graph.as_default():
            like = [*cotangents.values()]
            fed = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in flattened(like)]
            found = tf.gradients(outputs, [*self.inputs, *self.handles], packed(like, fed))
        ops = [*self.ops, *self.graph.get_operations()[known:]]
        return Region(self.graph, ops, [*self.inputs, *fed], self.handles, flattened(found)), found


def flattened(gradients: Sequence[Any]) -> list[Any]:
    """The tensors of gradients that may be dense, sparse or None."""
    return [each for each in tf.nest.flatten(gradients, expand_composites=True) if each is not None]


def packed(like: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """Undoes `flattened`."""
    given = iter(tensors)
    leaves = [None if each is None else next(given) for each in tf.nest.flatten(like, expand_composites=True)]
    return list(tf.nest.pack_sequence_as(like, leaves, expand_composites=True))


def _copy(op: Any, inputs: list[Any], after: list[Any]) -> Any:
    graph, node = tf.compat.v1.get_default_graph(), op.node_def
    for name in functions_of(node):
        graph._add_function_recursive(op.graph._get_function(name))
    attributes = {name: value for name, value in node.attr.items() if name != _COLOCATION}
    with graph.control_dependencies(after):
        types = [each.dtype for each in op.outputs]
        copy = graph._create_op_internal(op.type, inputs, types, name=op.name, attrs=attributes)
    for old, new in zip(op.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
        copy_handle_data(old, new)
    return copy
