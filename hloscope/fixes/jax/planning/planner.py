"""Chooses the edits with the least predicted time that bring the predicted peak down to a target.

The values at the predicted peak propose options. The planner takes the one that removes the most excess for each added
second, and repeats until the target is met. Then it weakens or drops each option as far as the target allows. Excess
is counted over the whole run and not only at the peak, so that an edit also gains if another place is just as high.

Microbatches and local edits are rivals, and whichever is taken first tends to shut out the other. So each kind of
wide chunks opens a plan of its own, and one more plan does without them. Every part launches all its kernels again, so
the best of these plans gets rivals with fewer parts and more local edits, and with more parts and fewer.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax.catalog import PREDICTED, batches
from hloscope.fixes.jax.ir.program import Block
from hloscope.fixes.jax.planning.forecast import Forecast, Forecaster
from hloscope.fixes.jax.rewrite import Applied, Option, Situation, Stage
from hloscope.fixes.plan import Edits, PlanError
from hloscope.fixes.search import LEAST_GAIN

_MOST_ROUNDS = 16
_MOST_OPENINGS = 3
_LONGEST_STRIDE = 8
"""One round aims at no less than this fraction of the peak, since what matters lower down is not yet in sight."""
_FREE_SHARE = 0.005
"""An option counts as adding at least this share of the time, so that among nearly free ones the largest wins."""

_MOST_VISITS = 2_000_000
"""Once a choice has visited this many ops, which takes a few minutes, its plans are given as they stand."""
_DEAR_VISITS = 100_000
"""In a very deep program, an option whose edits visit more ops is tried only when the others have no more to give."""

_IMPOSSIBLE = Forecast([(1e9, 1 << 62)], [], [])

Levels = Mapping[Option, int]


class Draft(NamedTuple):
    levels: Levels
    edits: Edits
    forecast: Forecast


@dataclass(frozen=True)
class Goal:
    target_bytes: float
    """The most temporary bytes that the forecast may show."""
    fixed_bytes: int
    """Arguments and results, against which a gain is judged too."""
    explanation: Explanation
    kept: Levels
    """The options that compiling has shown to help, which every plan has."""
    until: float = math.inf
    """After this time, in `time.monotonic`'s seconds, plans are given as they stand."""


class Planner:
    _op_count = _visits = 0

    def __init__(self, original: Block, compiled: Explanation, devices: int) -> None:
        self._original, self._devices = original, devices
        self.forecast = Forecaster(original, compiled, devices)
        self._applied: dict[Edits, Applied] = {(): Applied(original, ())}
        self._edits_of = functools.lru_cache(maxsize=None)(self._edits_after)
        self._plain_seconds = self.forecast(original).seconds or 1.0
        self._op_count = sum(len(block.ops) for block in original.everywhere())

    def applied(self, edits: Edits) -> Applied:
        """Gives the edited program, with the ops that the last batch of edits took hold of."""
        if edits not in self._applied:
            *_, (rewrite, batch) = batches(edits)
            self._applied[edits] = rewrite.apply(self.applied(edits[: -len(batch)]).block, batch)
        return self._applied[edits]

    def draft(self, levels: Levels) -> Draft:
        edits: Edits = ()
        try:
            for option in sorted(levels, key=lambda option: option.stage):
                edits += self._edits_of(edits, option, levels[option])
            return Draft(levels, edits, self.forecast(self.applied(edits).block))
        except PlanError:  # one option has taken away the site of another
            return Draft(levels, (), _IMPOSSIBLE)

    def _edits_after(self, earlier: Edits, option: Option, level: int) -> Edits:
        self._visits += option.walks * self._op_count
        return option.edits(self.applied(earlier).block, level)

    def _is_spent(self, goal: Goal) -> bool:
        return self._visits > _MOST_VISITS or time.monotonic() > goal.until

    def situation(self, draft: Draft, ratio: float, explanation: Explanation) -> Situation:
        def block_for(stage: Stage) -> Block:
            earlier = {option: level for option, level in draft.levels.items() if option.stage <= stage}
            return self.applied(self.draft(earlier).edits).block

        return Situation(block_for, draft.forecast, ratio, explanation, self._devices)

    def choose(self, goal: Goal) -> list[Draft]:
        """Gives the rival plans. Those that meet the target come first, the quickest leading, and then the smallest."""
        self._visits, start = 0, self.draft(goal.kept)
        ratio = start.forecast.peak_bytes / max(goal.target_bytes, start.forecast.peak_bytes / _LONGEST_STRIDE, 1)
        wide = [move for move in self._moves(start, ratio, goal) if move[0].stage is Stage.WIDE_CHUNKS]
        openings = [start, *(self.draft({**goal.kept, option: level}) for option, level in wide[:_MOST_OPENINGS])]
        drafts = [self._trimmed(self._grown(draft, goal, may_widen=draft is not start), goal) for draft in openings]
        drafts += self._with_other_counts(min(drafts, key=lambda draft: _rank(draft, goal.target_bytes)), goal)
        lowest = min(draft.forecast.peak_bytes for draft in drafts)
        enough = max(goal.target_bytes, lowest + self._slack(lowest, goal) if lowest > goal.target_bytes else 0)
        return sorted(drafts, key=lambda draft: _rank(draft, enough))

    def _with_other_counts(self, draft: Draft, goal: Goal) -> Iterator[Draft]:
        """Takes the wide chunks of a plan that fits one level down or up, and chooses the local edits anew."""
        wide = {option: level for option, level in draft.levels.items() if option.stage is Stage.WIDE_CHUNKS}
        has_local_edits = len(draft.levels) > len({**goal.kept, **wide})
        for option, level in wide.items() if draft.forecast.peak_bytes <= goal.target_bytes else ():
            for other in (level - 1, level + 1) if has_local_edits else (level - 1,):
                if 1 <= other <= option.levels:
                    opening = self.draft({**goal.kept, **wide, option: other})
                    yield self._trimmed(self._grown(opening, goal, may_widen=False), goal)

    def _slack(self, peak_bytes: float, goal: Goal) -> float:
        return LEAST_GAIN * (peak_bytes + goal.fixed_bytes)

    def _grown(self, draft: Draft, goal: Goal, *, may_widen: bool) -> Draft:
        """Cheap moves can lead to a dead end. The plan then goes on from the move that came nearest to the target."""
        nearest = draft
        for _ in range(_MOST_ROUNDS):
            peak_bytes = draft.forecast.peak_bytes
            if peak_bytes <= goal.target_bytes:
                break
            if draft.levels != goal.kept and self._is_spent(goal):
                return nearest
            aim = max(goal.target_bytes, peak_bytes / _LONGEST_STRIDE)
            open_moves = [
                (option, level)
                for option, level in self._moves(draft, peak_bytes / aim, goal)
                if may_widen or option.stage is not Stage.WIDE_CHUNKS
            ]
            for is_dear in (False, True):
                moves = [
                    self.draft({**draft.levels, option: level})
                    for option, level in open_moves
                    if is_dear == (option.walks > 1 and option.walks * self._op_count > _DEAR_VISITS)
                ]
                nearest = min([nearest, *moves], key=lambda move: _rank(move, goal.target_bytes))
                if worthiest := self._worthiest(draft, moves, aim, goal):
                    break
            if worthiest:
                draft = worthiest
            elif nearest.forecast.peak_bytes <= max(goal.target_bytes, peak_bytes - self._slack(peak_bytes, goal)):
                draft = nearest
            else:
                break
        return draft

    def _worthiest(self, draft: Draft, moves: list[Draft], aim: float, goal: Goal) -> Draft | None:
        """Gives the move that frees most for each added second, unless none frees enough."""
        peak_bytes = draft.forecast.peak_bytes
        excess, least_gain = self._excess(draft, aim), min(self._slack(peak_bytes, goal), peak_bytes - aim) / 2
        worths = {
            at: gain / max(move.forecast.seconds - draft.forecast.seconds, _FREE_SHARE * self._plain_seconds)
            for at, move in enumerate(moves)
            if (gain := excess - self._excess(move, aim)) > least_gain
        }
        return moves[max(worths, key=worths.__getitem__)] if worths else None

    def _moves(self, draft: Draft, ratio: float, goal: Goal) -> Iterator[tuple[Option, int]]:
        for option, level in draft.levels.items():
            steps = (1, 3, option.rung)
            yield from ((option, higher) for higher in {min(level + step, option.levels) for step in steps} - {level})
        situation = self.situation(draft, ratio, goal.explanation)
        proposed = (option for rewrite in PREDICTED for option in rewrite.propose(situation))
        for option in (option for option in proposed if option not in draft.levels):
            yield option, option.first_level
            yield from [(option, option.levels)] if option.rung else ()

    def _excess(self, draft: Draft, aim: float) -> float:
        """Adds the bytes over the aim at the peak to their mean over the original's time."""
        over = sum(seconds * (size - aim) for seconds, size in draft.forecast.moments if size > aim)
        return max(draft.forecast.peak_bytes - aim, 0) + over / self._plain_seconds

    def _trimmed(self, draft: Draft, goal: Goal) -> Draft:
        """If the target is out of reach, a little of what was reached is given up for time."""
        peak_bytes = draft.forecast.peak_bytes
        limit = goal.target_bytes if peak_bytes <= goal.target_bytes else peak_bytes + self._slack(peak_bytes, goal)
        free = [option for option in draft.levels if option not in goal.kept and not self._is_spent(goal)]

        def at_level(option: Option, level: int) -> Draft:
            levels = {**draft.levels, option: level}
            return self.draft({each: own for each, own in levels.items() if own})

        for option in sorted(free, key=lambda option: at_level(option, 0).forecast.seconds):  # the dearest first
            low, high, middle = -1, draft.levels[option], 0
            while high - low > 1:
                weaker = at_level(option, middle)
                if weaker.forecast.peak_bytes <= limit:
                    high, best = middle, weaker
                else:
                    low = middle
                middle = (low + high) // 2
            if high < draft.levels[option]:
                draft = best
        return draft


def _rank(draft: Draft, enough_bytes: float) -> tuple[float, float]:
    return max(draft.forecast.peak_bytes, enough_bytes), draft.forecast.seconds
