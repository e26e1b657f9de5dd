"""`shrink`, and its result."""

from __future__ import annotations

import numbers
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hloscope.api.analysis import Analysis, Path
from hloscope.api.scratch import scratch_directory
from hloscope.api.targets import current_target
from hloscope.dumps.output import write_atomically
from hloscope.fixes.account import Edit, account_of
from hloscope.fixes.plan import Plan, plan_for, read_plans
from hloscope.fixes.search import Candidate, EditingProblem, Outcome, follow, search
from hloscope.fixes.starting import started
from hloscope.model.errors import HloscopeError
from hloscope.model.units import parse_size
from hloscope.render import shrink_words
from hloscope.render.terminal.progress import progress_bar
from hloscope.runtime.scratch import removed_on_sigterm

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from hloscope.fixes.verification import Verification


class Shrunk:
    """What `shrink` found. Call it in place of the function, or train a Keras model inside `applied()`.

    `before` and `after` are analyses of the two compiled programs, and `edits` leads from one to the other. If `fits`
    is false, `after` is the smallest program that was found. Sizes are bytes on one device.
    """

    def __init__(self, problem: EditingProblem, outcome: Outcome, *, is_given: bool) -> None:
        self._edited = problem.edited(outcome.best.edits)
        self._account = account = account_of(problem, outcome, is_given=is_given)
        self.budget_bytes = outcome.budget_bytes
        self.plan = Plan(problem.subject, problem.name, outcome.best.edits)
        self.before, self.after = _analysis(outcome.compiled[0]), _analysis(outcome.best)
        self.fits: bool | None = account.fits
        self.edits: list[Edit] = account.edits
        self.notes: list[str] = list(shrink_words.notes(account))
        self.function: Callable[..., Any] | None = self._edited.function
        self.jit_options: dict[str, Any] = dict(self._edited.jit_options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._edited.call(args, kwargs)

    def applied(self) -> AbstractContextManager[Any]:
        """For a Keras model: the edits hold inside the block. Outside it, the model is as it was."""
        return self._edited.applied()

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Run the original and the shrunk program on real arguments, and compare results and times. No state changes.

        The original must fit the device for this, so a smaller batch may be needed.
        """
        return self._edited.verify(args, kwargs)

    @cached_property
    def frontier(self) -> pandas.DataFrame:
        """One row for each candidate that was compiled, the program as it is first.

        `added_work` is an estimate for the device in `estimated_for`: 0.1 means 10% more time. It is missing where
        the dump does not give a loop's trips.
        """
        import pandas

        points = self._account.frontier
        return pandas.DataFrame(
            {
                "edits": [tuple(change.summary for change in point.changes) for point in points],
                "allocated_bytes": [point.allocated_bytes for point in points],
                "added_work": pandas.Series([point.added_work for point in points], dtype="float64"),
                "estimated_for": self._account.device.name,
                "chosen": [point.is_chosen for point in points],
            }
        )

    def plot(self) -> Figure:
        """A matplotlib figure of memory against estimated added work. Candidates are numbered as in `frontier`."""
        from hloscope.render.plots.shrink import plot_frontier

        return plot_frontier(self._account)

    def report(self, path: Path | None = None, *, source: bool = True) -> str:
        """One offline HTML page, also written to `path` if given. `source=False` leaves out the text of your code."""
        from hloscope.render.report.shrink import shrink_page

        page = shrink_page(self._account, self.before._source_text if source else None)
        if path is not None:
            write_atomically(path, page)
        return page

    def _repr_html_(self) -> str:
        from hloscope.render.report.pages import framed

        return framed(self.report(), 760 if len(self._account.frontier) > 1 else 270)

    def __repr__(self) -> str:
        from hloscope.render.terminal.shrink import shrink_text

        return shrink_text(self._account, self.before._source_text)


def shrink(
    fn: Any,
    /,
    *args: Any,
    budget: int | float | str | None = None,
    time_budget: float | None = None,
    plan: Plan | Path | None = None,
    **kwargs: Any,
) -> Shrunk:
    """Rewrite a step so that it needs less memory, and let the compiler confirm each edit. Nothing is run.

    `fn` and its arguments are as for `analyze`, so shapes are enough. With a `budget` (bytes, or text such as "16GiB")
    it looks for the least added time that fits, and without one for the smallest program. After `time_budget` seconds,
    or Ctrl-C, it returns the best so far. Inside `target`, every candidate is planned for that device. With a `plan`,
    which is an earlier result's `plan` or the path of a saved one, it makes those edits and searches nothing.

    >>> import jax, jax.numpy as jnp
    >>> def nearest(x):
    ...     return jnp.sort(x @ x.T)[:, -2]
    >>> x = jnp.ones((512, 8))
    >>> shrunk = shrink(nearest, x, budget="512KiB")
    >>> shrunk.fits, shrunk(x).shape
    (True, (512,))
    """
    budget_bytes, deadline = budget_in_bytes(budget), _deadline(time_budget)
    plans = None if plan is None else read_plans(plan)
    results: list[object] = []
    with scratch_directory(results) as directory, removed_on_sigterm(directory), progress_bar(budget_bytes) as progress:
        problem, start = started(fn, args, kwargs, current_target(), directory, budget_bytes)
        if plans is None:
            outcome = search(problem, start, budget_bytes, deadline=deadline, progress=progress)
        else:
            outcome = follow(problem, start, budget_bytes, plan_for(plans, problem.subject, problem.name).edits)
        shrunk = Shrunk(problem, outcome, is_given=plans is not None)
        results += [shrunk, shrunk.before, shrunk.after]
    return shrunk


def budget_in_bytes(budget: int | float | str | None) -> int | None:
    try:
        return None if budget is None else parse_size(budget)
    except HloscopeError as error:
        raise HloscopeError(f"budget: {error}") from None


def _deadline(time_budget: object) -> float | None:
    if time_budget is None:
        return None
    if isinstance(time_budget, bool) or not isinstance(time_budget, numbers.Real) or not float(time_budget) >= 0:
        raise HloscopeError(f"time_budget must be a number of seconds, 0 or more, found {time_budget!r}.")
    return time.monotonic() + float(time_budget)


def _analysis(candidate: Candidate) -> Analysis:
    return Analysis(candidate.files, candidate.explanation, record=candidate.explanation.record)
