"""The search's problem for a JAX function that the user has handed to `shrink`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax.edited import EditedFunction
from hloscope.fixes.jax.jitted import Change, step_of
from hloscope.fixes.jax.problem import JaxProblem, changing
from hloscope.fixes.plan import Edits
from hloscope.fixes.task import Task
from hloscope.runtime.jax.function import JaxSubject
from hloscope.runtime.jax.lowering import Call


class FunctionProblem(JaxProblem):
    def __init__(self, task: Task, before: Explanation) -> None:
        self._step = step_of(Call(task.function, task.args, task.kwargs))
        super().__init__(task, before, self._step.name)

    def trace(self, change: Change) -> None:
        """Traces through the user's own jit, so that static arguments and shardings are as in a compilation."""
        if self._step.can_be_changed:
            self._subject(self._step.jitted_with(change, {})).lower_for(self._task.target)

    def subject_with(self, change: Change, xla: Mapping[str, object]) -> JaxSubject:
        return self._subject(self._step.placed_with(change, xla))

    def edited(self, edits: Edits) -> EditedFunction:
        return EditedFunction(self._step, changing(edits), self._options(edits))

    def _subject(self, jitted: Any) -> JaxSubject:
        return JaxSubject(jitted, *self._step.completed(self._task.args, self._task.kwargs))
