"""The public functions `fit` and `trials`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hloscope.analysis.batches.search import search_largest_batch
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.fit import FitAnswer, fit_dumps, fit_one
from hloscope.analysis.levers import Lever
from hloscope.api.analysis import Analysis, as_analysis
from hloscope.api.targets import current_target
from hloscope.model.devices import Device, device_named
from hloscope.model.errors import HloscopeError
from hloscope.model.units import parse_size
from hloscope.render.json import SCHEMA, fit_json

if TYPE_CHECKING:
    import pandas


class Fit:
    """Whether a program fits a budget, and what would make it. It has an attribute for each key of `fit --json`."""

    schema = SCHEMA
    fits: bool
    max_batch: int | None
    levers: tuple[Lever, ...]
    plan: tuple[Lever, ...]
    target: str | None = None
    is_within_error: bool = False

    def __init__(self, answer: FitAnswer) -> None:
        self._answer = answer
        vars(self).update(vars(answer))

    def to_dict(self) -> dict[str, Any]:
        return fit_json(self._answer)

    def __repr__(self) -> str:
        from hloscope.render.terminal.explanation import as_text
        from hloscope.render.terminal.fit import fit_parts

        return as_text(fit_parts(self._answer))


def fit(
    *subjects: Any,
    budget: int | float | str | None = None,
    device: str | None = None,
    module: str | int | None = None,
    batch_args: Sequence[int] | None = None,
) -> Fit:
    """Say whether a program fits `budget` (bytes, or text such as "16GiB"), and what would make it.

    Give one dump, dumps at two or more batch sizes (paths or analyses), or a function and its arguments. With a
    function the largest batch is found by compiling. `batch_args` lists the positions of the arguments whose first
    dimension is the batch; by default, those that share the last array argument's. Inside `target`, the program
    is compiled for that device, whose usable pool is the default budget.

    >>> [lever.lever for lever in fit("sample_dumps/gpu_cond_residuals", budget="1GiB").plan]
    ['recompute']
    """
    target = current_target()
    if budget is not None:
        budget_bytes = parse_size(budget)
    elif target:
        budget_bytes = target.pool_bytes
    else:
        raise HloscopeError("fit needs a budget, such as 16GiB, or a target, whose usable pool is then the budget.")
    card = device_named(device) if device else target.device if target else None
    if len(subjects) == 1 and isinstance(subjects[0], (list, tuple)):
        subjects = tuple(subjects[0])
    if not subjects:
        raise HloscopeError("fit needs a dump, or a function and its arguments.")
    if not isinstance(subjects[0], (str, os.PathLike, Analysis)):
        return Fit(_search(subjects[0], subjects[1:], budget_bytes, card, batch_args))
    explanations = [as_analysis(subject, module)._explanation for subject in subjects]
    if budget is None:  # a plan has the pool of the JAX version and the settings that its program ran with
        budget_bytes = min(explanation.record.limit_bytes or budget_bytes for explanation in explanations)
    return Fit(fit_dumps(explanations, budget_bytes, card))


def _search(
    fn: Any, args: tuple[Any, ...], budget_bytes: int, device: Device | None, positions: Sequence[int] | None
) -> FitAnswer:
    from hloscope.api.functions import analyze
    from hloscope.runtime.batching import batch_shards, batched_arguments, with_batch

    given = analyze(fn, *args)._explanation
    answer = fit_one(given, budget_bytes, device)
    batch, batched = batched_arguments(args, positions)
    shards = batch_shards(args, batched) if batch else 1

    def compile_at(size: int) -> Explanation:
        try:
            return analyze(fn, *with_batch(args, batched, size * shards, given.framework.name))._explanation
        except HloscopeError as error:
            if shards == 1:
                raise
            raise HloscopeError(f"on each of {shards} shards, {error}") from error

    # The search is over the batch of one shard.
    found = search_largest_batch(answer, given, batch and batch // shards, batched, compile_at)
    return replace(found, batch=batch, max_batch=found.max_batch and found.max_batch * shards)


def trials(fn: Any, /, *args: Any, **kwargs: Any) -> pandas.DataFrame:
    """Compile `fn` again with each remedy that needs no change of code, and compare prediction and outcome.

    One row for each trial, after the first, which is the program as it is. `predicted_bytes` and `actual_bytes` are
    allocated bytes. A trial that cannot be made has its reason in `status`. Inside `target`, every row is planned
    for that device. For TensorFlow, the last row runs the function in graph mode, where that can be measured.

    >>> import jax
    >>> table = trials(lambda x: x.at[0].set(1.0), jax.ShapeDtypeStruct((1 << 20,), "float32")).set_index("trial")
    >>> int(table.saving_bytes["donation"])
    4194304
    """
    import pandas

    from hloscope.runtime.recognise import subject_for
    from hloscope.runtime.trials import run_trials

    table = pandas.DataFrame(run_trials(subject_for(fn, args, kwargs), current_target()))
    return table.astype({"predicted_bytes": "Int64", "actual_bytes": "Int64", "saving_bytes": "Int64"})
