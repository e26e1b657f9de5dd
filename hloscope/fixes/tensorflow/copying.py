"""Copies a traced op into another graph, which is how both a Keras layer and a loop's body are run a second time."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow.effects import functions_of
from hloscope.fixes.tensorflow.internals import copy_handle_data

_COLOCATION = "_class"  # This attribute names other ops of the original's graph.


def copy_op(op: Any, inputs: list[Any], name: str) -> Any:
    """Adds an op like `op` to the graph that is being traced, with the functions that it calls. No tape sees it."""
    graph, node = tf.compat.v1.get_default_graph(), op.node_def
    for function in functions_of(node):
        graph._add_function_recursive(op.graph._get_function(function))
    attributes = {key: value for key, value in node.attr.items() if key != _COLOCATION}
    copy = graph._create_op_internal(op.type, inputs, [each.dtype for each in op.outputs], name=name, attrs=attributes)
    if op.device:
        copy._set_device(op.device)
    for old, new in zip(op.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
        copy_handle_data(old, new)
    return copy
