"""The search's problem for a JAX function that the user has handed to `shrink`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax import drafts
from hloscope.fixes.jax.catalog import batches
from hloscope.fixes.jax.edited import EditedFunction
from hloscope.fixes.jax.jitted import Change, step_of
from hloscope.fixes.jax.problem import JaxProblem, changing
from hloscope.fixes.jax.recipes.checking import Aim, Checker, option_lines, wording
from hloscope.fixes.jax.recipes.guesses import guesses_for
from hloscope.fixes.jax.recipes.source import Calls
from hloscope.fixes.plan import Edits
from hloscope.fixes.search import Outcome
from hloscope.fixes.task import Task
from hloscope.frameworks.libraries import library_of
from hloscope.runtime.jax import nnx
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

    def recipes(self, outcome: Outcome, savings: Sequence[int]) -> Iterator[str]:
        """Yields code for the best plan's changes, until one has none. A later saving rests on the earlier edits."""
        planner, calls, library = self._planner, Calls(), library_of(self._before.dump.optimised)
        checker = Checker(
            self._traced,
            lambda block: planner.forecast(block).peak_bytes,
            self._compiled_bytes,
            planner.applied(()).block,
            outcome.compiled[0].allocated_bytes,
        )
        done = outcome.best.edits[:0]
        # Blocks that keep more and blocks that keep less are made by the same line.
        for _, alike in itertools.groupby(
            zip(batches(outcome.best.edits), savings, strict=True), lambda each: each[0][0]
        ):
            own, earlier, ops = list(alike), done, []
            for (_, batch), _ in own:
                done += batch
                ops += planner.applied(done).ops
            options, lines = self._options(done), []
            if options != self._options(earlier):
                lines = option_lines(options, has_own_jit_options=not nnx.is_jitted(self._step.jitted))
            before, after = (checker.forecast(planner.applied(edits).block) for edits in (earlier, done))
            aim = Aim(sum(saving for _, saving in own), before - after, options)
            splices = checker.accept_one(guesses_for(done[-1], ops, calls, library), aim)
            if splices is None:
                return
            yield wording(splices, lines, checker.allocated_bytes, outcome.budget_bytes)
            yield from ["# The change above makes this edit too."] * (len(own) - 1)

    def _compiled_bytes(self, xla: Mapping[str, object]) -> int:
        subject = self.subject_with(_afresh, xla)
        _, explanation = self._task.explain(drafts.Draft.of(subject) if drafts.wants_drafts(self._task) else subject)
        return explanation.timeline.allocated_bytes

    def _subject(self, jitted: Any) -> JaxSubject:
        return JaxSubject(jitted, *self._step.completed(self._task.args, self._task.kwargs))


def _afresh(function: Any) -> Any:
    """JAX keeps its trace of a function, and would not see that the code has changed."""
    return functools.wraps(function, updated=())(lambda *args, **kwargs: function(*args, **kwargs))
