"""TensorFlow's variables and eager tensors. TensorFlow lists neither, and keeps no stack, so large ones get a mark."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import execute
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from ..patching import patched, users_line
from .census import Call, Piece

_MARK = "_hloscope_line"
_LEAST_MARKED_ELEMENTS = 1 << 14  # finding the line would cost a noticeable part of a smaller op
_RESOURCE = tf.resource.as_datatype_enum
_NOT_DATA = (tf.resource, tf.variant, tf.string)
# __inference_train_step_1234
_FUNCTION = re.compile(r"__(?:inference|forward)_(.+)_\d+")
_pointer_in = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Arrays:
    types = (EagerTensor, BaseResourceVariable)

    def pieces(self, held: list[Any], call: Call) -> Iterator[tuple[Any, Piece, bool]]:
        arguments = set(map(id, call.arguments))
        # Looking through every object takes too long for a step, so only the last census finds what no variable holds.
        others = call.arguments or gc.get_objects()
        for array in (*held, *(each for each in others if issubclass(type(each), self.types))):
            tensor = array if type(array) is EagerTensor else vars(array).get("_handle")
            if type(tensor) is not EagerTensor or array.dtype in _NOT_DATA or not array.shape.is_fully_defined():
                continue
            dimensions = tuple(array.shape)
            place = tensor.backing_device if tensor is array else tensor.device
            device, size_bytes = place.rpartition("device:")[2].lower(), math.prod(dimensions) * array.dtype.size
            is_large = tensor is array and math.prod(dimensions) >= _LEAST_MARKED_ELEMENTS
            memory = (_address(tensor), size_bytes) if is_large else id(tensor)
            piece = Piece(device, memory, size_bytes, array.dtype, dimensions, getattr(tensor, _MARK, None))
            yield array, piece, id(tensor) in arguments


def _address(tensor: Any) -> int:
    """A reshaped tensor shares its original's memory, which only DLPack shows: its record begins with the address."""
    try:
        capsule = tf.experimental.dlpack.to_dlpack(tensor)
    except tf.errors.OpError:  # DLPack does not know this type or device
        return id(tensor)
    return _pointer_in(capsule, b"dltensor").contents.value or id(tensor)


class _Marker:
    """TensorFlow calls `created` with each new eager tensor, which may be a variable's handle."""

    def created(self, tensor: Any) -> None:
        try:
            elements = tensor._num_elements()
            if elements >= _LEAST_MARKED_ELEMENTS or (elements == 1 and tensor._datatype_enum() == _RESOURCE):
                setattr(tensor, _MARK, users_line(sys._getframe(1)))
        except Exception:  # a line number is never worth the user's program
            return


@contextlib.contextmanager
def noticing_calls(notice: Callable[..., None]) -> Iterator[None]:
    """Gives `notice` the name and the inputs of each `tf.function` that is about to run."""

    def wrap(original: Any) -> Any:
        def run(op_name: Any, num_outputs: int, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            found = isinstance(op_name, str) and _FUNCTION.fullmatch(op_name)
            if found:
                notice(found[1], inputs or [None])
            return original(op_name, num_outputs, inputs, *args, **kwargs)

        return run

    earlier = pywrap_tfe.TFE_Py_SetEagerTensorProfiler(_Marker())
    try:
        with patched(execute, "execute", wrap):
            yield
    finally:
        pywrap_tfe.TFE_Py_SetEagerTensorProfiler(earlier if hasattr(earlier, "created") else None)
