"""Turns HLO into StableHLO and back into bytes, and lets a primitive lower to ops of its own choice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hloscope.runtime.jax.private.missing import needed_for

_FEATURE = "Editing a TensorFlow function's compiled form"


@needed_for(_FEATURE)
def stablehlo_from(hlo_proto: bytes) -> Any:
    """The module keeps its own context alive."""
    from jax.interpreters.mlir import ir, make_ir_context
    from jaxlib import _jax

    with make_ir_context():
        return ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo_proto))


@needed_for(_FEATURE)
def portable_bytes(module: Any, version: str) -> bytes:
    """Writes a module so that any reader of that version of StableHLO, or a later one, takes it."""
    from jax.interpreters.mlir import module_to_bytecode
    from jaxlib import _jax

    return bytes(_jax.mlir.serialize_portable_artifact(module_to_bytecode(module), version))


@needed_for(_FEATURE)
def register_lowering(primitive: Any, rule: Callable[..., Any]) -> None:
    from jax.interpreters import mlir

    mlir.register_lowering(primitive, rule)
