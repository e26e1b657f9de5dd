"""Finds the largest batch that fits a budget, by compiling at the sizes that `BatchModel` proposes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hloscope.analysis.batches.model import MAX_BATCH, BatchModel
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.fit import FitAnswer
from hloscope.model.errors import HloscopeError

_MOST_COMPILATIONS = 24  # halving alone then settles any batch below 16 million
# The model is usually right at once. It is wrong time after time only where XLA changes its plan with the batch.
_MOST_MISSES = 2


@dataclass
class _Bounds:
    fitting: int
    """This is the largest batch that is known to fit, or 0."""
    too_large: int
    """This is the smallest batch that is known not to fit, or MAX_BATCH."""
    misses: int = 0
    """This counts how often the model's estimate lay outside the bounds."""

    @property
    def is_settled(self) -> bool:
        return self.too_large - self.fitting <= 1

    def narrow(self, batch: int, tried: Explanation, budget_bytes: int) -> None:
        if tried.has_timeline and tried.timeline.allocated_bytes <= budget_bytes:
            self.fitting = batch
        else:
            self.too_large = batch

    def next_batch(self, estimate: int) -> int:
        """Follows the estimate while the model is trusted.

        After that, it doubles until a batch is too large, and then halves.
        """
        if not self.fitting <= estimate < self.too_large:
            self.misses += 1
        if self.misses <= _MOST_MISSES:
            least = self.fitting + 1
        elif self.too_large == MAX_BATCH:
            least = 2 * self.fitting
        else:
            return (self.fitting + self.too_large) // 2
        return min(max(estimate, least), self.too_large - 1)


def search_largest_batch(
    answer: FitAnswer,
    given: Explanation,
    batch: int | None,
    positions: Sequence[int],
    compile_at: Callable[[int], Explanation],
) -> FitAnswer:
    """Adds the largest batch to the `answer` for `given`, whose arguments at `positions` have the size `batch`."""
    if batch is None:
        return _noted(answer, "No argument has a batch dimension. Name those that do in batch_args.")
    answer = replace(answer, batch=batch)
    bounds, guess = (_Bounds(batch, MAX_BATCH), 2 * batch) if answer.fits else (_Bounds(0, batch), batch // 2)
    latest = (given, batch)
    for _ in range(_MOST_COMPILATIONS):
        if bounds.is_settled:
            break
        try:
            tried = compile_at(guess)
        except HloscopeError as error:
            reason = f"The search for the largest batch stopped; batch_args may help. At batch {guess:,}, {error}"
            return _noted(answer, reason)
        bounds.narrow(guess, tried, answer.budget_bytes)
        estimate = 0
        if tried.has_timeline:
            estimate = BatchModel(*latest, tried, guess).largest_batch(answer.budget_bytes)
            latest = (tried, guess)
        if estimate >= MAX_BATCH:
            return _noted(answer, "No buffer grows with the batch.")
        guess = bounds.next_batch(estimate)
    note = f"The batch is the first dimension of the arguments at positions {', '.join(map(str, positions))}."
    if not bounds.is_settled:
        note += f" The search stopped after {_MOST_COMPILATIONS} compilations, so a larger one may fit."
    return _noted(replace(answer, max_batch=bounds.fitting, max_batch_kind="compiled"), note)


def _noted(answer: FitAnswer, note: str) -> FitAnswer:
    return replace(answer, notes=(*answer.notes, note))
