"""Measures TensorFlow's eager mode after every op, and its graph mode call by call.

The allocator's peak is read and reset at each op. The CPU allocator keeps statistics only if TF_CPU_ALLOCATOR_USE_BFC
was set before TensorFlow started; without them, live tensors are counted.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from .patching import patched, users_line
from .recording import Recorder, shape_text

# Their result is another name for the first operand's memory.
_ALIASING = frozenset({"Identity", "IdentityN", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "_EagerConst"})


def function_class() -> Any:
    return type(tf.function(lambda: None))


def is_compiled(function: Any) -> bool:
    return bool(getattr(function, "_jit_compile", None))


def function_name(function: Any) -> str:
    return str(getattr(function, "_name", ""))


def tensors_in(arguments: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(arguments) if hasattr(leaf, "dtype") and hasattr(leaf, "shape")]


def argument_shapes(arguments: Any) -> list[str]:
    return [shape_text(tf.as_dtype(leaf.dtype).name, leaf.shape) for leaf in tensors_in(arguments)]


def size_of(tensor: Any) -> int:
    dtype = tf.as_dtype(tensor.dtype)
    is_data = dtype not in (tf.resource, tf.variant, tf.string)
    return int((tf.TensorShape(tensor.shape).num_elements() or 0) * dtype.size) if is_data else 0


class Allocator:
    def __init__(self) -> None:
        self._device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
        try:
            self.reset()
            self.has_statistics = True
        except (ValueError, tf.errors.OpError):
            self.has_statistics = False

    def reset(self) -> None:
        tf.config.experimental.reset_memory_stats(self._device)

    def read(self, figure: str) -> int:
        return int(tf.config.experimental.get_memory_info(self._device)[figure])


class TensorFlowRecorder(Recorder):
    def __init__(self, whole_process: bool) -> None:
        """Unless `whole_process`, what was there before a step counts only if it is among the step's arguments."""
        self._whole_process = whole_process
        self._allocator: Allocator | None = None
        self._buffers: dict[int, list[int]] = {}
        """Each tensor has the bytes of its buffer here, and the number of tensors that share it."""
        self._counted_bytes = self._baseline_bytes = 0
        super().__init__()

    @property
    def allocator(self) -> Allocator:
        """The allocator is made late, since asking for devices starts TensorFlow and so ends its configuring."""
        self._allocator = self._allocator or Allocator()
        self.method = "allocator" if self._allocator.has_statistics else "live arrays"
        return self._allocator

    def begin(self, arguments: list[Any]) -> None:
        super().begin(arguments)
        if arguments:
            has_statistics = self.allocator.has_statistics
            if has_statistics:
                self.allocator.reset()
            if not self._whole_process or not has_statistics:
                self._baseline_bytes = self.allocator.read("current") if has_statistics else self._counted_bytes
                self.resident_bytes = sum({id(t): size_of(t) for t in tensors_in(arguments)}.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        from tensorflow.python.framework import op_callbacks

        op_callbacks.add_op_callback(self._after_op)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(patched(tf, "cond", functools.partial(self._noting, bool)))
                stack.enter_context(patched(tf, "switch_case", functools.partial(self._noting, int)))
                yield
        finally:
            op_callbacks.remove_op_callback(self._after_op)

    def _noting(self, kind: type, original: Any) -> Any:
        @functools.wraps(original)
        def branch(*args: Any, **kwargs: Any) -> Any:
            if args and tf.executing_eagerly():
                choice = kind(args[0])
                self.took(f"{str(choice).lower()} branch" if kind is bool else f"branch {choice}")
            return original(*args, **kwargs)

        return branch

    def _after_op(
        self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is not None:
            return
        if op_type != "ReadVariableOp":
            self._track_outputs(op_type, inputs, outputs)
        if self.allocator.has_statistics:
            live_bytes = self.allocator.read("peak")
            self.allocator.reset()
        else:
            live_bytes = self._counted_bytes
        self.ran(str(op_type), users_line(), live_bytes - self._baseline_bytes)

    def _track_outputs(self, op_type: Any, inputs: Any, outputs: Any) -> None:
        for position, tensor in enumerate(outputs):
            if id(tensor) not in self._buffers:
                shared = inputs[position] if op_type in _ALIASING and position < len(inputs) else None
                if shared is None or id(shared) in self._buffers or op_type == "_EagerConst":
                    self._track(tensor, self._buffers.get(id(shared)))

    def _track(self, tensor: Any, buffer: list[int] | None) -> None:
        if buffer is None:
            buffer = [size_of(tensor), 0]
            self._counted_bytes += buffer[0]
            self.made(id(buffer), buffer[0], shape_text(tensor.dtype.name, tensor.shape))
        buffer[1] += 1
        self._buffers[id(tensor)] = buffer
        weakref.finalize(tensor, self._release, id(tensor)).atexit = False

    def _release(self, identity: int) -> None:
        buffer = self._buffers.pop(identity)
        buffer[1] -= 1
        if not buffer[1]:
            self._counted_bytes -= buffer[0]
            self.freed(id(buffer))
