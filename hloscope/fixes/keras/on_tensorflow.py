"""Reads a region's weights once, and recomputes it, on TensorFlow.

The region is traced once, and the backward pass repeats the same ops. To run its Python again, as `tf.recompute_grad`
does, would lose `training`, the mixed-precision scope and a cell's cached dropout masks, all of which are gone by then.
For the second pass, seeds and statistics are set back to what the first one saw. Under XLA that costs nothing.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from hloscope.fixes.keras.internals import assign_now, storage_of
from hloscope.fixes.keras.scopes import Scope
from hloscope.fixes.keras.traced_ops import TracedOps, flattened, packed
from hloscope.fixes.tensorflow.effects import calls_python, is_random
from hloscope.fixes.tensorflow.internals import op_def_registry
from hloscope.model.errors import HloscopeError

# These ops are stateful, yet safe to repeat, since they work on variables or only hold other ops.
_REPEATABLE = re.compile(
    r".*Variable.*|Resource(Gather|Scatter).*|RngReadAndSkip|Assert|If|Case|While|.*PartitionedCall"
)
_CUSTOM_GRADIENT = "_graph_mode_decorator"


class _ReadingOnce(Scope):
    """Weights are read once, outside any loop. Other state stays in its variables, which branches and loops can set."""

    def __init__(self) -> None:
        super().__init__()
        self._graph = self._home = tf.compat.v1.get_default_graph()
        self._reads: dict[int, Any] = {}
        self.assigns: bool = self.outer is None or getattr(self.outer, "assigns", False)
        """Updates go straight to their variables, except inside `stateless_call`, which collects them."""

    def __enter__(self) -> Any:
        self._home = tf.compat.v1.get_default_graph()
        return super().__enter__()

    def _read(self, variable: Any) -> Any:
        if self.outer is not None:
            return super()._read(variable)
        stored = storage_of(variable)
        # A frozen layer's tf.Variable is still trainable, and statistics never are.
        if stored is None or not (variable.trainable or stored.trainable) or _is_in_custom_gradient():
            return None
        if id(variable) not in self._reads:
            with self._graph.as_default():
                self._reads[id(variable)] = tf.convert_to_tensor(stored)
        return self._reads[id(variable)]

    def add_update(self, update: tuple[Any, Any]) -> None:
        variable, value = update
        if not self.assigns:
            super().add_update(update)
        elif self.outer is not None:
            self.outer.add_update(update)
        else:
            if self._reads.get(id(variable)) is not None and tf.compat.v1.get_default_graph() is not self._home:
                raise HloscopeError(f"{variable.path} is set in a loop or a branch, so it cannot be read just once.")
            self._reads[id(variable)] = None  # SpectralNormalization sets a weight, and later reads must see that.
            assign_now(variable, value)


def _is_in_custom_gradient() -> bool:
    """`tf.custom_gradient` gives gradients to variables that its function reads, but not to captured tensors."""
    return any(frame.f_code.co_name == _CUSTOM_GRADIENT for frame, _ in traceback.walk_stack(None))


def is_tracing(arguments: Sequence[Any]) -> bool:
    return not tf.executing_eagerly()


def new_scope() -> Scope:
    return _ReadingOnce()


def side_effects(graph: Any) -> list[tuple[str, str]]:
    """Lists the name of each op that must not run twice, in branches and loops too, with the reason."""
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    unsafe = {op for op in {node.op for node in nodes} if _is_stateful(op) and not _REPEATABLE.fullmatch(op)}
    return [(node.name, _objection_to(node.op)) for node in nodes if node.op in unsafe]


def _is_stateful(op: str) -> bool:
    return calls_python(op) or bool(getattr(op_def_registry.get(op), "is_stateful", False))


def _objection_to(op: str) -> str:
    if is_random(op):
        return f"{op} would draw other numbers the second time (keras.random with a SeedGenerator would not)"
    return f"{op} has a side effect, which would happen twice"


def recomputed(function: Callable[[], list[Any]], scope: Scope) -> list[Any] | str:
    """Traces `function` once, and gives results whose gradient runs it again, or the reason why it must not."""
    traced = tf.function(function, autograph=False).get_concrete_function()
    graph = traced.graph
    if effects := side_effects(graph):
        return effects[0][1]
    inside = {id(outside): each for outside, each in graph.captures}
    tensors = [outside for outside, _ in graph.captures if outside.dtype != tf.resource]
    variables = [each for each in traced.variables if id(each.handle) in inside]
    inputs, handles = [inside[id(each)] for each in tensors], [inside[id(each.handle)] for each in variables]
    ops = TracedOps(graph, graph.get_operations(), inputs, handles, graph.outputs)
    return _called(ops, tensors, variables, [_is_held(each, scope) for each in tensors])


class _State(NamedTuple):
    """A seed or a statistic, by its handle in the forward graph. A branch's gradient can reach it in no other way."""

    handle: Any
    dtype: Any
    trainable: bool = False

    @classmethod
    def of(cls, variable: Any) -> _State:
        graph = tf.compat.v1.get_default_graph()
        return cls(graph.capture(variable.handle) if graph.building_function else variable.handle, variable.dtype)


def _value(variable: Any) -> Any:
    if isinstance(variable, _State):
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    return tf.identity(variable)


def _called(ops: TracedOps, tensors: list[Any], variables: list[Any], is_held: list[bool]) -> list[Any]:
    """Copies the ops into the step, with a gradient that copies them again, followed by their own gradient's ops.

    That gradient is such a call too, so a gradient penalty can differentiate it. `is_held` marks the tensors that the
    second copy may use only once the cotangents exist, which stops XLA from merging the two copies.
    """
    count, inputs = len(tensors), [*map(tf.identity, tensors), *map(_value, variables)]
    variables = [each if each.trainable else _State.of(each) for each in variables]
    results = [tf.stop_gradient(each) for each in ops.copied(inputs[:count], [v.handle for v in variables])]
    waits, name = [*is_held, *(not each.trainable for each in variables)], tf.get_current_name_scope()
    reached: set[int] = set()

    def backward(*cotangents: Any) -> list[Any]:
        given = {at: each for at, each in enumerate(cotangents) if _is_real(each) and (at in reached or not reached)}
        reached.clear()
        gradient, like = ops.gradient(given)
        with tf.name_scope(f"gradient_tape/{name}".rstrip("/") + "/"):
            parts = flattened([*given.values()])
            held, barred = _after(
                [x for x, wanted in zip(inputs, waits, strict=True) if wanted], [*filter(_is_real, parts)]
            )
            late = [held.pop(0) if wanted else each for each, wanted in zip(inputs, waits, strict=True)]
            parts = [barred.pop(0) if _is_real(each) else each for each in parts]
            current = list(map(_value, variables))
            _assign(variables, late[count:])
            found = _called(gradient, [*late[:count], *parts], variables, [*is_held, *map(_is_real, parts)])
            _assign(variables, current)
        return packed(like, found)

    if not results or not inputs:
        return results
    results = list(tf.custom_gradient(lambda *_: (results, backward))(*inputs))
    return [_noting_gradient(each, at, reached) if _is_real(each) else each for at, each in enumerate(results)]


def _noting_gradient(result: Any, position: int, reached: set[int]) -> Any:
    """Adds the position to `reached` when a gradient comes back to this result.

    TensorFlow makes up zeros for an op's unused results. They would give a weight a gradient of zero where it had
    none, so that it decays, and would make a sparse gradient dense. (A forward-mode derivative reaches no result.)
    """

    def backward(cotangent: Any) -> Any:
        reached.add(position)
        return cotangent

    return tf.custom_gradient(lambda x: (tf.identity(x), backward))(result)


def _assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def _is_real(tensor: Any) -> bool:
    return tensor is not None and bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _is_held(tensor: Any, scope: Scope) -> bool:
    """A short list of integers may be a shape, which XLA must still know as a constant."""
    may_be_shape = tensor.dtype.is_integer and tensor.shape.rank in (0, 1)
    return id(tensor) not in scope.weights and not may_be_shape and tensor.dtype not in (tf.string, tf.variant)


def _after(values: list[Any], cotangents: list[Any]) -> tuple[list[Any], list[Any]]:
    """Gives the same tensors behind a barrier, so that the values cannot be used before the cotangents exist."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def barrier(*tensors: Any) -> Any:
        in_xla = GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
        barred = xla.optimization_barrier(*tensors) if in_xla else tf.identity_n(tensors)
        return list(barred), lambda *gradients: gradients  # A gradient penalty differentiates the barrier.

    barred = barrier(*(tf.identity(each) for each in (*values, *cotangents)))
    return barred[: len(values)], barred[len(values) :]
