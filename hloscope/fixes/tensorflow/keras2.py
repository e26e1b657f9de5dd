"""Shrinks a Keras 2 model, whose `train_step` takes the edits of any TensorFlow function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.edited import Edited
from hloscope.fixes.plan import Edits
from hloscope.fixes.task import Task
from hloscope.fixes.tensorflow import internals, retracing
from hloscope.fixes.tensorflow.edited import EditedFunction
from hloscope.fixes.tensorflow.keras2_rows import with_fixed_sizes
from hloscope.fixes.tensorflow.problem import TensorFlowProblem
from hloscope.fixes.tensorflow.sites import Levels
from hloscope.fixes.two_levels import by_level
from hloscope.fixes.verification import Verification
from hloscope.model.errors import HloscopeError
from hloscope.runtime.keras2_step import is_compiled, keras2_subject
from hloscope.runtime.keras_step import NOT_COMPILED, replaced

if TYPE_CHECKING:
    from hloscope.fixes.jax.problem import InnerProblem

_TRACED = ("train_function", "train_tf_function", "test_function", "predict_function")
_COMPILED = ("optimizer", "compiled_loss", "compiled_metrics")
"""`model.compile` replaces the objects of these names."""


class Keras2Problem(TensorFlowProblem):
    def __init__(self, task: Task) -> None:
        self._model, step = task.function, keras2_subject(task.function, task.args, task.kwargs)
        super().__init__(replace(task, function=step.function, args=step.args, kwargs={}))
        self.name = type(self._model).__name__
        self.notes = [] if is_compiled(self._model) else [NOT_COMPILED]

    def edited(self, edits: Edits) -> Edited:
        traced, planned = by_level(edits)
        return _EditedModel(self._model, self._sites.levels(traced) if traced else {}, planned)

    def program_problem(self, edits: Edits, before: Explanation) -> InnerProblem:
        if not is_compiled(self._model):
            raise HloscopeError("the model's jit_compile is off")
        step = _for_the_planner(self._model, self._task.function)
        return TensorFlowProblem(replace(self._task, function=step)).program_problem(edits, before)


class _EditedModel(Edited):
    def __init__(self, model: Any, levels: Levels, planned: Edits) -> None:
        self._model, self._levels, self._planned = model, levels, planned
        self._plain = model.train_step
        """The unedited method is kept, so that `verify` can run the original inside `applied` too."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[Any]:
        model = self._model
        if not self._levels and not self._planned:
            yield model
            return
        traced = {name: getattr(model, name, None) for name in _TRACED}
        compiled, variables = [getattr(model, name) for name in _COMPILED], model.variables
        try:
            model.train_function = None
            with (
                replaced(model, "train_step", self._train_step()),
                replaced(model, "make_train_function", _leaving_xla_to_the_step(model)),
                retracing.retraced(lambda each: retracing.is_untraced(each) or retracing.uses_any(each, variables)),
            ):
                yield model
        finally:
            # After a `compile` inside the block, the earlier functions would train with the earlier optimizer.
            is_current = all(getattr(model, name) is each for name, each in zip(_COMPILED, compiled, strict=True))
            for name, function in traced.items():
                setattr(model, name, function if is_current else None)

    def _train_step(self) -> Callable[[Any], Any]:
        """Each `compile` gets an edited function of its own, since a trace holds the optimizer and the loss."""
        model, is_jitted = self._model, is_compiled(self._model)
        made: dict[Any, Edited] = {}

        def train_step(data: Any) -> Any:
            if (key := model.compiled_loss) not in made:
                made.clear()
                made[key] = self._edited(tf.function(lambda data: self._plain(data), jit_compile=is_jitted))
            return made[key].call((data,), {})

        internals.autograph_artifact(train_step)
        return train_step

    def verify(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Verification:
        with replaced(self._model, "train_step", self._plain):
            step = keras2_subject(self._model, args, kwargs)
            step.trace()  # A trace that makes variables is repeated, and its random ops would then get other seeds.
            return self._edited(step.function).verify(step.args, {})

    def _edited(self, step: Any) -> EditedFunction:
        traced = _for_the_planner(self._model, step) if self._planned else step
        return EditedFunction(step, self._levels, self._planned, stand_in=traced)


def _for_the_planner(model: Any, step: Any) -> Any:
    return tf.function(with_fixed_sizes(model, step.python_function), jit_compile=True)


def _leaving_xla_to_the_step(model: Any) -> Callable[..., Any]:
    """Gives a `make_train_function` whose result does not compile the step, which does that for each batch size.

    Keras 2 reads `jit_compile` while it traces, and setting that would drop the functions that it has traced.
    """
    make = model.make_train_function

    def make_train_function(*args: Any, **kwargs: Any) -> Any:
        function = make(*args, **kwargs)
        if hasattr(function, "leaves_xla_to_the_step"):  # `fit` stores the result, and Keras hands that out again
            return function

        def train_function(iterator: Any) -> Any:
            with replaced(model, "_jit_compile", False):
                return function(iterator)

        vars(train_function)["leaves_xla_to_the_step"] = True
        return train_function

    return make_train_function
