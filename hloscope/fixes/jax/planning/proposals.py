"""Decides which plan to compile next, from how the compiled ones compare with their forecasts."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Container, Iterator

from hloscope.fixes.jax.catalog import FIRST, TRIED
from hloscope.fixes.jax.planning.forecast import Forecast
from hloscope.fixes.jax.planning.planner import Draft, Goal, Levels, Planner
from hloscope.fixes.jax.rewrite import Option, Stage
from hloscope.fixes.plan import Edits
from hloscope.fixes.search import LEAST_GAIN, Candidate, Outcome
from hloscope.frameworks.names import CHUNK_LOOP

_MOST_PLANS = 5
_MARGIN = 0.97
"""A plan aims at this share of the room, since a near miss costs another compilation."""
_WORTH_COMPILING = 0.98
"""Once a plan fits, another is compiled only if its predicted time is at most this share of that plan's."""
_ALIKE = 0.005
"""Two plans count as one if their predicted peaks and times differ by less than this share."""
_CHUNKS_A_LEVEL = 1.6
"""Each level of a chunk edit has about this many times the parts of the one before."""
_TIGHTENINGS = (1, 0.85, 0.7, 0.5)
"""If the plan for a target has failed already, the target is lowered by these factors."""


class Proposals:
    def __init__(self, planner: Planner, outcome: Outcome, without: Container[str] = ()) -> None:
        """No plan has an edit of the kinds in `without`."""
        self._planner, self._outcome = planner, outcome
        self._drafts: dict[Edits, Draft] = {(): planner.draft({})}
        first, self._rewrites = ([each for each in own if each.kinds[0] not in without] for own in (FIRST, TRIED))
        situation = planner.situation(self._drafts[()], 1, outcome.best.explanation)
        self._first = [option for rewrite in first for option in rewrite.propose(situation)]
        self._kept: Levels = dict.fromkeys(self._first, 1)
        self._tried: set[Option] = set()

    def rounds(self, width: int = 1) -> Iterator[list[Edits]]:
        """Each round has up to `width` plans, all of which are compiled before the next round is asked for."""
        for _ in range(_MOST_PLANS):
            yield from ([edits] for edits in self._trials(only_for_leading_finding=True))
            drafts = self._next_drafts()[:width] or self._with_more_chunks()
            if not drafts:
                break
            yield list(map(self._entered, drafts))
            compiled = {candidate.edits for candidate in self._outcome.compiled}
            if not any(draft.edits in compiled for draft in drafts):
                self._kept = {option: level for option, level in self._kept.items() if option not in self._first}
        yield from ([edits] for edits in self._trials(only_for_leading_finding=False))

    def _entered(self, draft: Draft) -> Edits:
        self._drafts[draft.edits] = draft
        return draft.edits

    def _trials(self, *, only_for_leading_finding: bool) -> Iterator[Edits]:
        """Adds what only the compiler can judge to the best plan, one option at a time, and keeps what helps."""
        outcome = self._outcome
        for rewrite in self._rewrites[:1] if only_for_leading_finding else self._rewrites:
            explanation = outcome.best.explanation
            situation = self._planner.situation(self._drafts[outcome.best.edits], 1, explanation)
            leading = max(explanation.findings, key=lambda finding: finding.saving_bytes, default=None)
            for option in rewrite.propose(situation):
                best = outcome.best
                is_due = not only_for_leading_finding or (leading is not None and leading.cause in option.causes)
                if outcome.fits(best) or option in self._tried or not is_due:
                    continue
                self._tried.add(option)
                draft = self._planner.draft({**self._drafts[best.edits].levels, option: 1})
                if draft.edits not in self._drafts:
                    yield self._entered(draft)
                if outcome.best is not best:
                    self._kept = {**self._kept, option: 1}

    def _next_drafts(self) -> list[Draft]:
        best, budget_bytes = self._outcome.best, self._outcome.budget_bytes or 0
        fixed_bytes = best.allocated_bytes - _temporary_bytes(best)
        room_bytes, fits = max(budget_bytes - fixed_bytes, 0), self._outcome.fits(best)
        own = self._drafts[best.edits].forecast
        until = (time.monotonic() + self._outcome.deadline) / 2  # so that what is planned is also compiled

        def is_promising(forecast: Forecast, target_bytes: float) -> bool:
            if fits:
                return forecast.peak_bytes <= target_bytes and forecast.seconds <= _WORTH_COMPILING * own.seconds
            gain_bytes = own.peak_bytes - forecast.peak_bytes
            return forecast.peak_bytes <= target_bytes or gain_bytes > LEAST_GAIN * (fixed_bytes + own.peak_bytes)

        for factor in _TIGHTENINGS if room_bytes and not fits else (1,):
            target_bytes = factor * _MARGIN * room_bytes * self._scale(room_bytes)
            drafts = self._planner.choose(Goal(target_bytes, fixed_bytes, best.explanation, self._kept, until))
            fresh = [draft for draft in self._unlike(drafts) if is_promising(draft.forecast, target_bytes)]
            if fresh or drafts[0].forecast.peak_bytes > target_bytes:
                return fresh
        return []

    def _with_more_chunks(self) -> list[Draft]:
        """The forecast takes some values for fused that XLA stores. A loop that has them gets more chunks."""
        outcome, best = self._outcome, self._outcome.best
        if outcome.fits(best) or not best.edits:
            return []
        at_peak, name_of = best.explanation.timeline.at_peak.items(), best.explanation.attribution.op_name
        in_loops = sum(size for buffer, size in at_peak if buffer.is_temporary and CHUNK_LOOP in name_of(buffer))
        room_bytes = (outcome.budget_bytes or 0) - (best.allocated_bytes - in_loops)
        if 2 * in_loops < _temporary_bytes(best) or in_loops < LEAST_GAIN * best.allocated_bytes:
            return []
        ratio = in_loops / max(_MARGIN * room_bytes, LEAST_GAIN * best.allocated_bytes)
        steps = math.ceil(math.log(max(ratio, _CHUNKS_A_LEVEL), _CHUNKS_A_LEVEL))
        levels = {
            option: min(level + steps, option.levels) if option.stage in (Stage.CHUNKS, Stage.WIDE_CHUNKS) else level
            for option, level in self._drafts[best.edits].levels.items()
        }
        draft = self._planner.draft(levels)
        return [] if draft.edits in self._drafts else [draft]

    def _unlike(self, drafts: list[Draft]) -> Iterator[Draft]:
        """Different seeds often lead to nearly the same loop, which is not worth a second compilation."""
        seen = [draft.forecast for draft in self._drafts.values()]
        for draft in drafts:
            own = draft.forecast.peak_bytes, draft.forecast.seconds
            others = ((each.peak_bytes, each.seconds) for each in seen)
            if not any(all(map(functools.partial(math.isclose, rel_tol=_ALIKE), own, other)) for other in others):
                seen.append(draft.forecast)
                yield draft

    def _scale(self, room_bytes: int) -> float:
        """Gives predicted over compiled bytes, for the candidate that came nearest to the room."""
        pairs = [
            (self._drafts[c.edits].forecast.peak_bytes + 1, _temporary_bytes(c) + 1) for c in self._outcome.compiled
        ]
        predicted, compiled = min(pairs, key=lambda pair: abs(math.log(pair[1] / (room_bytes + 1))))
        return predicted / compiled


def _temporary_bytes(candidate: Candidate) -> int:
    assignment = candidate.explanation.dump.assignment
    return assignment.bytes_by_kind().get("temporary", 0) if assignment else 0
