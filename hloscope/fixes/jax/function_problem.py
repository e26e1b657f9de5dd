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
from hloscope.fixes.jax.ir.program import Op
from hloscope.fixes.jax.jitted import Change, step_of
from hloscope.fixes.jax.problem import JaxProblem, changing
from hloscope.fixes.jax.recipes.checking import Aim, Checker, option_lines, size_line
from hloscope.fixes.jax.recipes.guesses import guesses_for
from hloscope.fixes.jax.recipes.source import Calls, diff_of
from hloscope.fixes.jax.rewrites import segments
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
        done, remaining = outcome.best.edits[:0], iter(savings)
        for group in _written_together(outcome.best.edits):
            earlier, ops = done, list[Op]()
            for batch in group:
                done += batch
                ops += planner.applied(done).ops
            before, after = (checker.forecast(planner.applied(edits).block) for edits in (earlier, done))
            aim = Aim(sum(itertools.islice(remaining, len(group))), before - after, self._options(done))
            splices = checker.accept_one(guesses_for(done[-1], ops, calls, library), aim)
            if splices is None:
                return
            lines = list(diff_of(splices))
            if aim.options != self._options(earlier):
                lines += option_lines(aim.options, has_own_jit_options=not nnx.is_jitted(self._step.jitted))
            basis = "planned" if self._task.target else "compiled"
            yield "\n".join([*lines, size_line(checker.allocated_bytes, outcome.budget_bytes, basis)])
            yield from ["# The change above makes this edit too."] * (len(group) - 1)

    def _compiled_bytes(self, xla: Mapping[str, object]) -> int:
        subject = self.subject_with(_afresh, xla)
        _, explanation = self._task.explain(drafts.Draft.of(subject) if drafts.wants_drafts(self._task) else subject)
        return explanation.timeline.allocated_bytes

    def _subject(self, jitted: Any) -> JaxSubject:
        return JaxSubject(jitted, *self._step.completed(self._task.args, self._task.kwargs))


def _written_together(edits: Edits) -> list[list[Edits]]:
    """Blocks that keep more and blocks that keep less come from one line of the source, so they share a recipe."""
    groups = itertools.groupby(batches(edits), lambda pair: pair[0] if pair[0] is segments.REWRITE else pair[1])
    return [[batch for _, batch in group] for _, group in groups]


def _afresh(function: Any) -> Any:
    """JAX keeps its trace of a function, and would not see that the code has changed."""
    return functools.wraps(function, updated=())(lambda *args, **kwargs: function(*args, **kwargs))
