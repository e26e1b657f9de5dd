"""Finds the options of Keras and Optax that make an update conditional, and layers that update their own state."""

from __future__ import annotations

import re
from enum import Enum, auto

from hloscope.frameworks.base import TENSORFLOW, Framework
from hloscope.frameworks.libraries import KERAS, library_of
from hloscope.model.hlo import Frame, Instruction, Module


class UpdateOption(Enum):
    KERAS_LOSS_SCALE = auto()
    KERAS_ACCUMULATION = auto()
    OPTAX_IF_FINITE = auto()
    OPTAX_MULTI_STEPS = auto()


# Before Python 3.11 a frame has no qualified name, only `update` or the like, and Optax's options go unnamed.
_FRAMES = {
    UpdateOption.KERAS_LOSS_SCALE: re.compile(r"/keras/src/optimizers/loss_scale_optimizer\.py:.*apply"),
    UpdateOption.OPTAX_IF_FINITE: re.compile(r"/optax/.*:apply_if_finite\."),
    UpdateOption.OPTAX_MULTI_STEPS: re.compile(r"/optax/.*:MultiSteps\.update"),
}
_KERAS_JAX_UPDATE = re.compile(r"/keras/src/backend/jax/optimizer\.py:.*_backend_apply_gradients")
# Keras scales the loss outside any name scope, and accumulates inside the optimizer's: cond, but adam/cond.
_TF_CONDITIONAL = re.compile(r"(?:StatefulPartitionedCall/)?(?P<scope>[^/]+/)??cond(?:_\d+)?(?:/|$)")
_BATCH_NORM = re.compile(r"batch_?norm", re.IGNORECASE)
_LAYER_NORM = re.compile(r"layer_?norm", re.IGNORECASE)


def ops_by_option(module: Module, framework: Framework, ops: list[Instruction]) -> dict[UpdateOption, set[str]]:
    """Gives the names of those of an update's `ops` that each option made or encloses.

    XLA turns a cheap conditional into selects, so they need not be conditionals any more.
    """
    if framework.name == TENSORFLOW:
        return _by_name(module, ops) if library_of(module) == KERAS else {}
    found: dict[UpdateOption, set[str]] = {}
    stacks = {location: module.stack(location) for location in {op.location for op in ops}}
    options = {location: next(filter(None, map(_option_of, stack)), None) for location, stack in stacks.items()}
    for op in ops:
        if option := options[op.location] or _keras_accumulation(op, stacks[op.location]):
            found.setdefault(option, set()).add(op.name)
    return found


def may_have_options(module: Module, framework: Framework) -> bool:
    """This quick test of the module's stack frames spares opening the update's fusions."""
    if framework.name == TENSORFLOW:
        return library_of(module) == KERAS
    return any(_option_of(frame) or _KERAS_JAX_UPDATE.search(_place(frame)) for frame in module.frames.values())


def is_batch_norm(op_name: str) -> bool:
    """Keras 2's LayerNormalization is built on the same ops, but has no statistics."""
    return bool(_BATCH_NORM.search(op_name)) and not _LAYER_NORM.search(op_name)


def _place(frame: Frame) -> str:
    return f"{frame.source.file}:{frame.function}".replace("\\", "/")


def _option_of(frame: Frame) -> UpdateOption | None:
    place = _place(frame)
    return next((option for option, pattern in _FRAMES.items() if pattern.search(place)), None)


def _keras_accumulation(op: Instruction, stack: list[Frame]) -> UpdateOption | None:
    """Every update passes through this function, which has conditionals of its own only when it accumulates."""
    is_its_conditional = stack and op.op_name.endswith("/cond") and _KERAS_JAX_UPDATE.search(_place(stack[-1]))
    return UpdateOption.KERAS_ACCUMULATION if is_its_conditional else None


def _by_name(module: Module, ops: list[Instruction]) -> dict[UpdateOption, set[str]]:
    found: dict[UpdateOption, set[str]] = {}
    for op in ops:
        if match := _TF_CONDITIONAL.match(op.op_name):
            option = UpdateOption.KERAS_ACCUMULATION if match["scope"] else UpdateOption.KERAS_LOSS_SCALE
            found.setdefault(option, set()).add(op.name)
    checks = (op for i in module.instructions() for op in module.fused(i) if op.opcode == "is-finite")
    if UpdateOption.KERAS_LOSS_SCALE in found and not any(checks):
        del found[UpdateOption.KERAS_LOSS_SCALE]
    return found
