"""Takes a TensorFlow function apart into unoptimised HLO and its variables, and calls another module in its place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import tensorflow as tf

from hloscope.model.errors import HloscopeError
from hloscope.runtime.agent.tf_lines import users_lines
from hloscope.runtime.threads import PROCESS_MODES, outside_blocks

_CALL_VERSION = 9
"""This version of the calling convention of XlaCallModule has been in TensorFlow since 2.15."""


@dataclass(frozen=True)
class Arguments:
    """The tensors of a call, apart from its other values."""

    structure: Any
    leaves: list[Any]
    positions: list[int]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        structure = (tuple(args), dict(kwargs))
        leaves = tf.nest.flatten(structure)
        kinds = (tf.Tensor, tf.TensorSpec, numpy.ndarray)
        return cls(structure, leaves, [at for at, leaf in enumerate(leaves) if isinstance(leaf, kinds)])

    @property
    def tensors(self) -> list[Any]:
        return [self.leaves[at] for at in self.positions]

    @property
    def specs(self) -> list[Any]:
        return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self.tensors]

    @property
    def has_known_shapes(self) -> bool:
        return all(spec.shape.is_fully_defined() for spec in self.specs)

    def with_tensors(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = dict(zip(self.positions, tensors, strict=True))
        args, kwargs = tf.nest.pack_sequence_as(self.structure, [given.get(*each) for each in enumerate(self.leaves)])
        return args, kwargs


@dataclass(frozen=True)
class CompiledForm:
    """The module's parameters are the tensors of the call, and then what the function captures, each by its value."""

    hlo_proto: bytes
    captured: list[Any]
    variables: list[Any]
    results: Any
    """The function's results in their structure, as symbolic tensors."""

    @property
    def result_count(self) -> int:
        """The module's further results are the new values of variables."""
        return len(tensors_in(self.results))


def compiled_form(python_function: Callable[..., Any], arguments: Arguments) -> CompiledForm:
    """Traces the function outside any graph, so that the variables that it makes on a first call have their values."""
    if any(isinstance(leaf, (tf.Variable, tf.__internal__.CompositeTensor)) for leaf in arguments.leaves):
        raise HloscopeError("a variable, or a sparse or ragged tensor, is among its arguments")

    from tensorflow.python.autograph.impl.api import autograph_artifact

    def flat(*tensors: Any) -> Any:
        args, kwargs = arguments.with_tensors(tensors)
        return python_function(*args, **kwargs)

    # With `autograph=False`, TensorFlow would also refuse to convert the user's function further in.
    function = tf.function(autograph_artifact(flat), jit_compile=True)
    with outside_graphs(), PROCESS_MODES, outside_blocks(), users_lines():
        concrete = function.get_concrete_function(*arguments.specs)
        proto = function.experimental_get_compiler_ir(*arguments.specs)(stage="hlo_serialized")
    return CompiledForm(proto, list(concrete.captured_inputs), list(concrete.variables), concrete.structured_outputs)


@contextlib.contextmanager
def outside_graphs() -> Iterator[None]:
    """Does what `tf.init_scope` does, except that a new `GradientTape` still records."""
    from tensorflow.python import pywrap_tfe

    with tf.init_scope():
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        try:
            yield
        finally:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def tensors_in(results: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(results, expand_composites=True) if leaf is not None]


def packed_like(results: Any, tensors: Sequence[Any]) -> Any:
    given = iter(tensors)
    leaves = [None if leaf is None else next(given) for leaf in tf.nest.flatten(results, expand_composites=True)]
    return tf.nest.pack_sequence_as(results, leaves, expand_composites=True)


def newest_stablehlo() -> str:
    """Gives the newest version of StableHLO that this TensorFlow reads."""
    from tensorflow.compiler.mlir.stablehlo import stablehlo

    return str(stablehlo.get_current_version())


def call_module(module: bytes, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """`results` have a shape and a NumPy type. The module has no op that is particular to a platform."""
    from tensorflow.compiler.tf2xla.python import xla

    found = xla.call_module(
        list(operands),
        version=_CALL_VERSION,
        module=module,
        Tout=[tf.as_dtype(result.dtype) for result in results],
        Sout=[result.shape for result in results],
        platforms=["CPU"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )
    return list(found)


def when_running(call: Callable[..., Any], arguments: Arguments, concrete: Any) -> Any:
    """Makes a graph call back into Python each time that it runs, with the tensors still on their device.

    Only then does a graph such as `fit`'s know its shapes. `concrete` has the call's results and variables.
    """
    wanted, count = tensors_in(concrete.structured_outputs), len(arguments.positions)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def call_back(*tensors: Any) -> list[Any] | None:
        args, kwargs = arguments.with_tensors(tensors[:count])
        return tensors_in(call(*args, **kwargs)) or None

    # The variables are passed too, so that the graph orders its own reads and writes around this call.
    handles = [each for each in concrete.captured_inputs if each.dtype == tf.resource]
    results = tf.py_function(call_back, [*arguments.tensors, *handles], [each.dtype for each in wanted])
    shaped = [tf.ensure_shape(results[at], each.shape) for at, each in enumerate(wanted)]
    return packed_like(concrete.structured_outputs, shaped)
