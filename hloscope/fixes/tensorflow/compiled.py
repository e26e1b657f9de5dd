"""Gives a TensorFlow function the edits of a JAX step, by way of its compiled form.

The function's unoptimised HLO is read as a JAX function and rewritten. The result goes back into TensorFlow as one op,
between the reads and the writes of the variables. In HLO the gradient is already taken and all state is explicit, so no
layer or library needs a rule, and dropout's seeds and moving statistics are values like any other.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import tensorflow as tf
from jax.extend.mlir.dialects import stablehlo

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax.imported.module import ImportedModule, with_plain_locations
from hloscope.fixes.jax.imported.types import NotImportable
from hloscope.fixes.jax.ir.on_cpu import IS_FOR_TENSORFLOWS_GPU
from hloscope.fixes.jax.jitted import Change
from hloscope.fixes.jax.problem import InnerProblem, changing
from hloscope.fixes.plan import Edits
from hloscope.fixes.task import Task
from hloscope.fixes.tensorflow import internals
from hloscope.runtime.jax.private.modules import portable_bytes
from hloscope.runtime.jax.target import setting
from hloscope.runtime.subject import FunctionSubject
from hloscope.runtime.tensorflow.compiled_form import (
    Arguments,
    call_module,
    compiled_form,
    newest_stablehlo,
    packed_like,
)
from hloscope.runtime.tensorflow.function import TensorFlowSubject
from hloscope.runtime.threads import outside_blocks


class _Program:
    """One function's compiled form, for one set of shapes."""

    def __init__(self, python_function: Callable[..., Any], arguments: Arguments) -> None:
        self._form = compiled_form(python_function, arguments)
        self._module = module = ImportedModule(self._form.hlo_proto)
        self._updates = {result: at - len(arguments.positions) for result, at in module.aliases.items()}
        """Maps a result to the captured variable whose new value it is."""
        if len(module.parameters) != len(arguments.positions) + len(self._form.captured):
            raise NotImportable("XLA needs the value of one of its tensors in order to compile it")
        if sorted(self._updates) != list(range(self._form.result_count, len(module.results))):
            raise NotImportable("its results could not be told from the new values of its variables")
        with _as_in_tensorflow():
            self._jaxpr = jax.make_jaxpr(module)(*module.parameters)

    def lowered(self, change: Change) -> Any:
        def step(*arguments: Any) -> Any:
            return jax.core.eval_jaxpr(self._jaxpr.jaxpr, self._jaxpr.consts, *arguments)

        with setting(IS_FOR_TENSORFLOWS_GPU, bool(tf.config.list_logical_devices("GPU"))), _as_in_tensorflow():
            return jax.jit(change(step), keep_unused=True).trace(*self._module.parameters).lower().compiler_ir()

    def call(self, change: Change, tensors: Sequence[Any]) -> Any:
        """Adds the changed program to the graph that is being traced."""
        captured, count = self._form.captured, self._form.result_count
        for variable in self._form.variables:  # so that the function lists them, and its dump names them
            tf.compat.v1.get_default_graph().watch_variable(variable)
        values = [
            _read(each, aval) if each.dtype == tf.resource else each
            for each, aval in zip(captured, self._module.parameters[len(tensors) :], strict=True)
        ]
        version = stablehlo.get_smaller_version(stablehlo.get_current_version(), newest_stablehlo())
        module = portable_bytes(with_plain_locations(self.lowered(change)), version)
        results = call_module(module, [*tensors, *values], self._module.results)
        for position, variable in self._updates.items():
            tf.raw_ops.AssignVariableOp(resource=captured[variable], value=results[position])
        return packed_like(self._form.results, results[:count])


def _read(handle: Any, aval: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.as_dtype(aval.dtype))


@contextlib.contextmanager
def _as_in_tensorflow() -> Iterator[None]:
    """TensorFlow has 64-bit types. JAX stays on the CPU, where it would otherwise reserve most of the card."""
    with outside_blocks(), jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), jax.disable_jit(False):
        yield


def through_compiled_form(python_function: Callable[..., Any], edits: Edits) -> Callable[..., Any]:
    """Gives a Python function for `tf.function(jit_compile=True)`. It must be traced with known shapes."""

    @functools.wraps(python_function, updated=())
    def edited(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(args, kwargs)
        if not arguments.has_known_shapes:
            raise NotImportable(
                "these edits need known shapes, so call the result of shrink() outside other compiled code"
            )
        return _Program(python_function, arguments).call(changing(edits), arguments.tensors)

    internals.autograph_artifact(edited)
    return edited


class CompiledFormProblem(InnerProblem):
    _kinds_left_out = ("compiler_option", "fused_attention")  # the module must serve on any of TensorFlow's devices

    def __init__(
        self,
        task: Task,
        before: Explanation,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """`function` is a Python function in which AutoGraph has nothing left to convert."""
        super().__init__(task, before, getattr(function, "__name__", "step"))
        self._arguments = Arguments.of(args, kwargs)
        if not self._arguments.has_known_shapes:
            raise NotImportable("the shapes of its arguments are not known")
        self._program = _Program(function, self._arguments)

    def trace(self, change: Change) -> None:
        self._program.lowered(change)

    def subject_with(self, change: Change, xla: Mapping[str, object]) -> FunctionSubject:
        def step(*tensors: Any) -> Any:
            return self._program.call(change, tensors)

        step.__name__ = self.name
        internals.autograph_artifact(step)
        return TensorFlowSubject(step, tuple(self._arguments.specs), {})

    def working(self) -> contextlib.AbstractContextManager[None]:
        return _as_in_tensorflow()
