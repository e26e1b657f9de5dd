"""Makes the planner's edits in a model's `train_step`, on either back end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import keras

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax.jitted import Change
from hloscope.fixes.jax.problem import InnerProblem, changing
from hloscope.fixes.keras.hooks import replaced
from hloscope.fixes.plan import Edits
from hloscope.fixes.task import Task
from hloscope.frameworks.base import JAX
from hloscope.model.errors import HloscopeError
from hloscope.runtime.keras_step import KerasSubject, untraced
from hloscope.runtime.subject import FunctionSubject

Hooked = Callable[[], AbstractContextManager[Any]]
"""Gives the block in which the edits of the model's layers hold."""


def planner_for(task: Task, before: Explanation, subject: KerasSubject, hooked: Hooked) -> InnerProblem:
    if subject.framework == JAX:
        return _OnJax(task, before, subject, hooked)
    if not subject.model.jit_compile:
        raise HloscopeError("the model's jit_compile is off")
    from hloscope.fixes.tensorflow.compiled import CompiledFormProblem

    with hooked(), subject.step() as step:
        return CompiledFormProblem(task, before, step.function, step.args, {})


def edited_step(train_step: Callable[..., Any], edits: Edits) -> Callable[..., Any]:
    """The result is traced as `train_step` would be. On TensorFlow, that must be under XLA and with known shapes."""
    if keras.backend.backend() == JAX:
        return changing(edits)(untraced(train_step))
    from hloscope.fixes.tensorflow.compiled import through_compiled_form

    return through_compiled_form(train_step, edits)


@contextlib.contextmanager
def in_fit(model: Any, edits: Edits) -> Iterator[None]:
    """On TensorFlow, `fit` traces its step for a batch of any size. So it is compiled further in, for each size."""
    step = edited_step(model.train_step, edits)
    if keras.backend.backend() == JAX:
        with replaced(model, "train_step", step):
            yield
        return
    import tensorflow as tf

    from hloscope.fixes.tensorflow.by_shape import by_shape

    def make_train_function(*args: Any, make: Any = model.make_train_function, **kwargs: Any) -> Any:
        model.jit_compile = False
        try:
            return make(*args, **kwargs)
        finally:
            model.jit_compile = True

    compiled = by_shape(model.train_step, tf.function(step, jit_compile=True))
    with replaced(model, "train_step", compiled), replaced(model, "make_train_function", make_train_function):
        yield


class _OnJax(InnerProblem):
    def __init__(self, task: Task, before: Explanation, subject: KerasSubject, hooked: Hooked) -> None:
        super().__init__(task, before, "train_step")
        self._subject, self._hooked = subject, hooked

    def trace(self, change: Change) -> None:
        with self._changed(change), self._subject.step() as step:
            step.lower_for(self._task.target)

    def subject_with(self, change: Change, xla: Mapping[str, object]) -> FunctionSubject:
        return replace(self._subject, around=lambda: self._changed(change))

    @contextlib.contextmanager
    def _changed(self, change: Change) -> Iterator[None]:
        model = self._subject.model
        with self._hooked(), replaced(model, "train_step", change(untraced(model.train_step))):
            yield
