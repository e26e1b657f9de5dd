"""Compiles and measures TensorFlow functions in this process.

Once TensorFlow has compiled anything, dump flags have no effect. It hands out the optimised proto on request, though.
"""

from __future__ import annotations

import contextlib
import gc
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy
import tensorflow as tf

from hloscope.analysis.opening.paths import choose_module
from hloscope.dumps.files import module_number
from hloscope.dumps.output import write_atomically
from hloscope.frameworks.base import TENSORFLOW
from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.parse.protos.module import proto_as_text
from hloscope.runtime.agent import tf_eager
from hloscope.runtime.agent.patching import patched
from hloscope.runtime.agent.recording import is_out_of_memory
from hloscope.runtime.agent.tf_lines import users_lines
from hloscope.runtime.agent.tf_variables import inputs_of, name_of
from hloscope.runtime.argument_names import RECENTLY_TRACED, Leaf
from hloscope.runtime.subject import AS_IT_IS, MADE_UP_ARGUMENTS, Measured, Options, cannot_trace
from hloscope.runtime.tensorflow.proto import with_optimised_module
from hloscope.runtime.threads import PROCESS_MODES, Block, open_blocks, outside_blocks, shared

_NO_STATISTICS = (
    "the CPU allocator keeps statistics only if TF_CPU_ALLOCATOR_USE_BFC=true is set before TensorFlow is imported"
)
_NO_GRAPH_FIGURE = f"Graph mode without XLA was not measured: {_NO_STATISTICS}."
_WITH_BUFFERS = "optimized_hlo_proto_serialized"
_LONGEST_NAME = 150  # with its prefix and suffix, a file's name must stay under 255 bytes
_LARGEST_CONSTANT_BYTES = 256  # what XLA needs as a constant is a shape, an axis or a list of paddings


@dataclass
class TensorFlowSubject:
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    framework: str = TENSORFLOW
    can_donate: bool = False

    def dump(self, directory: str, options: Options) -> None:
        if options.xla:
            raise HloscopeError(
                "TensorFlow reads XLA's options once, at start-up. Set XLA_FLAGS and use `hloscope run`."
            )
        unoptimised, optimised = self._stages("hlo", _WITH_BUFFERS)
        name, hlo, assignment = proto_as_text(optimised)
        # The two requests number the module's name differently.
        unoptimised = f"HloModule {name}," + unoptimised.partition(",")[2]
        number = 1 + max((module_number(file) or 0 for file in os.listdir(directory)), default=-1)
        stem = os.path.join(directory, f"module_{number:04}.{name[:_LONGEST_NAME]}")
        backend = "gpu" if tf.config.list_logical_devices("GPU") else "cpu"
        write_atomically(f"{stem}.before_optimizations.txt", unoptimised)
        write_atomically(f"{stem}.{backend}_after_optimizations.txt", hlo)
        write_atomically(f"{stem}.{backend}_after_optimizations-buffer-assignment.txt", assignment)

    def plan(self, directory: str, target: Target, options: Options) -> None:
        """TensorFlow only writes the unoptimised HLO. JAX's compiler takes it from there, in another process."""
        from hloscope.runtime.targets.planning import plan_dump

        (unoptimised,) = self._stages("hlo")
        with tempfile.TemporaryDirectory(prefix="hloscope-") as scratch:
            write_atomically(os.path.join(scratch, "module_0000.function.before_optimizations.txt"), unoptimised)
            plan_dump(choose_module(scratch), target, directory, options=options)

    def leaves(self) -> Mapping[str, Leaf]:
        """Names nothing, since a TensorFlow function's variables are noted as it is traced."""
        return {}

    def trace(self) -> None:
        """Traces the function as for a compilation, and compiles nothing."""
        with outside_blocks():
            self._stages()

    def _stages(self, *names: str) -> list[Any]:
        function, tensors = self._traced(jit_compile=True)
        try:
            with PROCESS_MODES, _running_eagerly(False), users_lines():
                concrete = function.get_concrete_function(*tensors)
                RECENTLY_TRACED.append((name_of(concrete), inputs_of(concrete)))
                if any(isinstance(tensor, tf.TensorSpec) for tensor in tensors):  # it takes all specs or all tensors
                    tensors = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
                stage = function.experimental_get_compiler_ir(*tensors)
                return [_stage(stage, name) for name in names]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise cannot_trace(self.function, error) from error

    def measure(self, steps: int) -> Measured:
        graph, tensors = self._traced(jit_compile=False)
        is_made_up = any(isinstance(tensor, tf.TensorSpec) for tensor in tensors)
        notes = [MADE_UP_ARGUMENTS] if is_made_up else []
        tensors = [_filled(tensor) for tensor in tensors]
        with _running_eagerly(False):
            variables = graph.get_concrete_function(*tensors).variables
        held = [*tensors, *variables]
        recorder = tf_eager.TensorFlowRecorder(whole_process=False)
        with keeping(variables), _running_eagerly(True), _surviving_out_of_memory(), recorder.watching():
            for _ in range(steps):
                gc.collect()
                with recorder.step([held], tf_eager.argument_shapes(tensors)):
                    graph.python_function(*tensors)
        if not recorder.allocator.has_statistics:
            return Measured(list(recorder.series.values()), [], [*notes, _NO_GRAPH_FIGURE])
        peaks = _graph_mode_peaks(graph, tensors, variables, steps)
        if not peaks:
            notes.append("Graph mode without XLA ran out of memory.")
        return Measured(list(recorder.series.values()), peaks, notes)

    def graph_mode_bytes(self, steps: int) -> int:
        """Runs the function without XLA, and returns the allocator's highest peak."""
        graph, tensors = self._traced(jit_compile=False)
        if any(isinstance(tensor, tf.TensorSpec) for tensor in tensors):
            raise HloscopeError("graph mode is measured by running it, which needs real tensors in place of shapes")
        if not tf_eager.Allocator().has_statistics:
            raise HloscopeError(_NO_STATISTICS)
        with _running_eagerly(False):
            variables = graph.get_concrete_function(*tensors).variables
        if peaks := _graph_mode_peaks(graph, tensors, variables, steps):
            return max(peaks)
        raise HloscopeError("graph mode ran out of memory")

    def _traced(self, *, jit_compile: bool) -> tuple[Any, list[Any]]:
        """Returns a new `tf.function`, which is traced again with source lines, and its tensors.

        Its arguments are flat, since specs cannot nest.
        """
        python_function = getattr(self.function, "python_function", self.function)
        given = (self.args, dict(self.kwargs))
        if not self.args and not self.kwargs:
            given = (tuple(getattr(self.function, "input_signature", None) or ()), {})
        leaves = tf.nest.flatten(given)
        positions = [
            at for at, leaf in enumerate(leaves) if isinstance(leaf, (tf.Tensor, tf.TensorSpec, numpy.ndarray))
        ]

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def unflatten(tensors: Sequence[Any]) -> Any:
            filled = dict(zip(positions, tensors, strict=True))
            return tf.nest.pack_sequence_as(given, [filled.get(at, leaf) for at, leaf in enumerate(leaves)])

        def flat(*tensors: Any) -> Any:
            args, kwargs = unflatten(tensors)
            return python_function(*args, **kwargs)

        flat.__name__ = getattr(python_function, "__name__", "function").strip("<>")
        autograph = getattr(self.function, "_autograph", True)
        tensors = [
            leaves[at] if isinstance(leaves[at], tf.TensorSpec) else tf.convert_to_tensor(leaves[at])
            for at in positions
        ]
        return tf.function(flat, jit_compile=jit_compile, autograph=autograph), tensors


def _graph_mode_peaks(graph: Any, tensors: list[Any], variables: Sequence[Any], steps: int) -> list[int]:
    """Returns each step's peak, with the arguments and the variables. It ends at a step that runs out of memory."""
    allocator, peaks = tf_eager.Allocator(), []
    with keeping(variables), _running_eagerly(False), _surviving_out_of_memory():
        for _ in range(steps):
            gc.collect()
            others_bytes = allocator.read("current") - sum(map(tf_eager.size_of, [*tensors, *variables]))
            allocator.reset()
            graph(*tensors)
            peaks.append(allocator.read("peak") - others_bytes)
    return peaks


@contextlib.contextmanager
def dumping_compilations(block: Block) -> Iterator[None]:
    """Dumps each `jit_compile=True` function that the block calls, once for each set of argument shapes."""
    try:
        with _noting_calls():
            yield
    finally:
        with outside_blocks():
            for subject in list(block.tensorflow_calls.values()):
                subject.dump(block.directory, AS_IT_IS)
        block.tensorflow_calls.clear()


@shared
def _noting_calls() -> AbstractContextManager[None]:
    this_thread = threading.local()

    def noting(original: Any) -> Any:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            is_inner = getattr(this_thread, "is_in_compiled", False)
            is_compiled = tf_eager.is_compiled(function)
            if is_compiled and not is_inner and not tf.config.functions_run_eagerly():
                key = (id(function), *tf_eager.argument_shapes((args, kwargs)))
                for block in open_blocks():
                    if key not in block.tensorflow_calls:
                        kept = tf.nest.map_structure(_kept, (args, kwargs))
                        block.tensorflow_calls[key] = TensorFlowSubject(function, *kept)
            this_thread.is_in_compiled = is_inner or is_compiled
            try:
                return original(function, *args, **kwargs)
            finally:
                this_thread.is_in_compiled = is_inner

        return call

    return patched(tf_eager.function_class(), "__call__", noting)


def _stage(stage: Any, name: str) -> Any:
    if name != _WITH_BUFFERS:
        return stage(stage=name)
    return with_optimised_module(stage(stage=name), lambda: stage(stage="optimized_hlo_serialized"))


def _kept(leaf: Any) -> Any:
    """Small tensors keep their value, which XLA may need as a constant. Large ones must not be kept alive."""
    if not isinstance(leaf, (tf.Tensor, numpy.ndarray)):
        return leaf
    if hasattr(leaf, "numpy") and tf_eager.size_of(leaf) <= _LARGEST_CONSTANT_BYTES:
        return leaf
    return tf.TensorSpec(leaf.shape, leaf.dtype)


def _filled(tensor: Any) -> Any:
    if not isinstance(tensor, tf.TensorSpec):
        return tensor
    return tf.fill(tensor.shape, tf.cast(0.01 if tensor.dtype.is_floating else 0, tensor.dtype))


@contextlib.contextmanager
def _running_eagerly(wanted: bool) -> Iterator[None]:
    earlier = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(wanted)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(earlier)


@contextlib.contextmanager
def keeping(variables: Sequence[Any]) -> Iterator[None]:
    """Puts the variables' values back after the block."""
    values = [numpy.array(variable.numpy()) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


@contextlib.contextmanager
def _surviving_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise HloscopeError(
                f"the function failed when run without XLA ({type(error).__name__}: {error})"
            ) from error
