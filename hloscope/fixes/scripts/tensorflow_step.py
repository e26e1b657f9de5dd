"""One `tf.function` of a script with one set of shapes, as a session sees it."""

from __future__ import annotations

import hashlib
import weakref
from typing import Any

import tensorflow as tf

from hloscope.fixes.plan import Edits
from hloscope.fixes.scripts.session import host_memory_bytes
from hloscope.fixes.search import Candidate, Problem
from hloscope.fixes.starting import started
from hloscope.fixes.task import Task
from hloscope.fixes.tensorflow import internals
from hloscope.fixes.tensorflow.problem import TensorFlowProblem
from hloscope.frameworks.base import TENSORFLOW
from hloscope.frameworks.identify import framework_named
from hloscope.model.targets import Target
from hloscope.runtime.agent import tf_eager
from hloscope.runtime.tensorflow.compiled_form import Arguments, tensors_in
from hloscope.runtime.threads import outside_blocks

_has_gradient: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class TensorFlowStep:
    subject = TENSORFLOW
    is_in_several_processes = False

    def __init__(self, function: Any, concrete: Any, arguments: Arguments, target: Target | None = None) -> None:
        self.function, self.concrete, self._target = function, concrete, target
        self.name = tf_eager.function_name(function)
        self._arguments = arguments
        self._args, self._kwargs = arguments.with_tensors(arguments.specs)
        ops = concrete.graph.get_operations()
        outline = [arguments.specs, [(op.type, [str(result.shape) for result in op.outputs]) for op in ops]]
        self.structure = hashlib.blake2b(repr(outline).encode(), digest_size=8).hexdigest()
        self.has_gradient = has_gradient(concrete)
        self._edited: dict[Edits, Any] = {}

    def pool_bytes(self) -> int | None:
        if self._target:
            return self._target.pool_bytes
        cards = [each for each in internals.list_local_devices() if each.device_type == "GPU"] if _has_gpu() else []
        return int(cards[0].memory_limit) if cards else host_memory_bytes()

    def other_bytes(self) -> int:
        if not _has_gpu():
            return 0
        own_bytes = sum(map(tf_eager.size_of, [*self._arguments.specs, *self.concrete.variables]))
        return max(int(tf.config.experimental.get_memory_info("GPU:0")["current"]) - own_bytes, 0)

    def started(self, directory: str, budget_bytes: int | None) -> tuple[Problem, Candidate]:
        return started(self.function, self._args, self._kwargs, self._target, directory, budget_bytes)

    def check(self, edits: Edits) -> None:
        if edits:
            tf.function(self.edited(edits).function, jit_compile=True).get_concrete_function(
                *self._args, **self._kwargs
            )

    def keep(self, chosen: Candidate) -> bool:
        return False

    def edited(self, edits: Edits) -> Any:
        if edits not in self._edited:
            self._edited[edits] = TensorFlowProblem(Task(self.function, self._args, self._kwargs, None, "")).edited(
                edits
            )
        return self._edited[edits]

    def results(self) -> Any:
        """Gives symbolic results with known shapes. If the trace is for any batch size, it makes one for this size."""
        if all(each.shape.is_fully_defined() for each in tensors_in(self.concrete.structured_outputs)):
            return self.concrete.structured_outputs
        with outside_blocks():
            own = tf.function(self.function.python_function)
            return own.get_concrete_function(*self._args, **self._kwargs).structured_outputs


def _has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def has_gradient(concrete: Any) -> bool:
    if concrete not in _has_gradient:
        graph, is_backward = concrete.graph.as_graph_def(), framework_named(TENSORFLOW).is_backward
        bodies = (graph.node, *(function.node_def for function in graph.library.function))
        _has_gradient[concrete] = any(is_backward(node.name) for nodes in bodies for node in nodes)
    return _has_gradient[concrete]
