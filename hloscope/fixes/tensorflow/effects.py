"""Finds what the ops of a traced graph do besides computing values, also inside the functions that they call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hloscope.fixes.tensorflow.internals import op_def_registry

READ = "ReadVariableOp"
_READS = {READ, "ResourceGather", "ResourceGatherNd"}
# These ops are marked as stateful only so that nothing prunes or folds them.
_HARMLESS = {"Assert", "CheckNumerics", "CheckNumericsV2", "VariableShape", "VarIsInitializedOp"}
_HARMLESS |= {"StatelessRandomGetAlg", "StatelessRandomGetKeyCounterAlg"}
_RANDOM = ("Random", "Multinomial", "TruncatedNormal")


def side_effects(graph: Any) -> list[str]:
    """Lists the types of the ops that draw random numbers, write a variable, or touch anything else outside."""
    found = (kind for op in graph.get_operations() for kind, _ in _stateful_in(op))
    return sorted(set(found) - _READS)


def is_random(op_type: str) -> bool:
    return any(word in op_type for word in _RANDOM)


def calls_python(op_type: str) -> bool:
    """`tf.numpy_function(stateful=False)` is not marked as stateful, yet runs the user's code as often as it is run."""
    return "PyFunc" in op_type


def can_be_repeated(op: Any) -> bool:
    """Tells whether the op would give the same values later. A read may not, since the variable can be assigned."""
    return all(kind == READ and not is_used for kind, is_used in _stateful_in(op))


def functions_of(node: Any) -> list[str]:
    """Lists the names of a node's branches, of its loop body and condition, or of the function that it calls."""
    called = (function for value in node.attr.values() for function in (value.func, *value.list.func))
    return [function.name for function in called if function.name]


def _stateful_in(op: Any) -> Iterator[tuple[str, bool]]:
    """Yields each stateful op's type, and whether its value is used. An op that calls functions counts as their ops."""
    pending = [(op.node_def, True)]
    seen: set[str] = set()
    while pending:
        node, is_used = pending.pop()
        definition = op_def_registry.get(node.op)
        names = functions_of(node) if definition else [node.op]
        if not names and (definition.is_stateful or calls_python(node.op)) and node.op not in _HARMLESS:
            yield node.op, is_used
        for name in set(names) - seen:
            seen.add(name)
            pending += _nodes_of(op.graph._get_function(name).cached_definition)


def _nodes_of(function: Any) -> list[tuple[Any, bool]]:
    # An input is written "MatMul/ReadVariableOp:value:0", and a control input "^MatMul/ReadVariableOp".
    inputs = [*function.ret.values(), *(name for node in function.node_def for name in node.input)]
    used = {name.partition(":")[0] for name in inputs}
    return [(node, node.name in used) for node in function.node_def]
