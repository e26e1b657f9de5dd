"""Traces and runs a whole training step on TensorFlow. `jax_step` has the same functions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hloscope.fixes.keras.internals import variables_of
from hloscope.fixes.keras.on_tensorflow import side_effects
from hloscope.fixes.tensorflow import retracing
from hloscope.model.targets import Target
from hloscope.runtime.keras_step import KerasSubject

APPLY = "apply"
"""Every update goes through the optimizer's method of this name."""


def name_scope(around: str, name: str) -> str:
    """Gives the scope of the layer that is being called. TensorFlow adds a number to a name that it has seen."""
    return str(tf.get_current_name_scope())


def trace(step: Any, target: Target | None, restart: Callable[[], None]) -> list[tuple[str, str]]:
    """Traces the step, and lists its side effects. `restart` runs before each trace, of which there can be two."""

    def train_step(*data: Any) -> Any:
        restart()
        return step.function(*data)

    return side_effects(tf.function(train_step, jit_compile=True).get_concrete_function(*step.args).graph)


def gradients_in(optimizer: Any, grads: Any, trainable_variables: Any = None) -> list[tuple[Any, Any]]:
    pairs = zip(trainable_variables or variables_of(optimizer), grads, strict=True)
    return [(variable, None if each is None else tf.convert_to_tensor(each)) for variable, each in pairs]


@contextlib.contextmanager
def runnable(
    subject: KerasSubject, step: Any, function: Callable[..., Any]
) -> Iterator[tuple[Callable[[], Callable[[], Any]], int]]:
    """Gives a function that prepares a run and returns it, and the number of callbacks in the compiled step.

    Each run starts from the model's state, and gives logs, gradients, and each variable with its new value.
    """
    data = tf.nest.map_structure(lambda leaf: leaf if leaf is None else tf.convert_to_tensor(leaf), subject.batch)
    compiled = tf.function(function, jit_compile=True, autograph=False)
    used = compiled.get_concrete_function(data).variables  # The model may not know of all these.
    start = [variable.numpy() for variable in used]
    optimizers = subject.optimizers().values()
    variables = [
        *subject.model.variables,
        *subject.model.metrics_variables,
        *(v for o in optimizers for v in o.variables),
    ]

    def run() -> Any:
        logs, gradients = compiled(data)
        tf.test.experimental.sync_devices()
        return logs, gradients, [(variable, variable.value) for variable in variables]

    def prepare() -> Callable[[], Any]:
        for variable, value in zip(used, start, strict=True):
            variable.assign(value)
        return run

    try:
        yield prepare, 0  # XLA compiles no callback of TensorFlow's.
    finally:
        prepare()


def retraced(model: Any) -> contextlib.AbstractContextManager[None]:
    """A `tf.function` of the user's keeps its trace of the model, from before the block or from inside it."""
    variables = [variable.value for variable in model.variables]
    return retracing.retraced(
        lambda function: retracing.is_untraced(function) or retracing.uses_any(function, variables)
    )
