"""The part of a target's child process that compiles a lowered JAX function. `jax_target.plan_lowered` asks for it."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context
from jaxlib import _jax


def serve(request: Mapping[str, Any], devices: Sequence[Any]) -> None:
    """The request's options say where to dump, and its "devices" are positions in `devices`. Raises XLA's errors."""
    used = tuple(devices[position] for position in request["devices"])
    options = _jax.CompileOptions.ParseFromString(base64.b64decode(request["options"]))
    options.device_assignment = _jax.DeviceAssignment.create(numpy.array([[device.id for device in used]]))
    with make_ir_context():
        module = ir.Module.parse(base64.b64decode(request["module"]))
        used[0].client.compile(module, _jax.DeviceList(used), options)
