"""Proposes plans for a side that cannot predict sizes, by climbing ladders of ever stronger edits.

The rungs of a ladder are alternatives, the least added work first: for instance the early layers alone, and then all
layers. Once a ladder has improved on the best program, that program's own findings give the next ladders. The order
does not depend on the budget, which only says where to stop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from hloscope.fixes.plan import Edits
from hloscope.fixes.search import Candidate, Outcome

Ladder = Iterable[Edits]
"""Each rung holds the edits to add. It is made only when it is asked for."""


def climb(ladders_for: Callable[[Candidate], Iterable[Ladder]], outcome: Outcome) -> Iterator[Edits]:
    base = None
    while outcome.best is not base and not outcome.fits(outcome.best):
        base = outcome.best
        for ladder in ladders_for(base):
            for rung in ladder:
                earlier = outcome.best
                yield (*base.edits, *rung)
                # A first rung may be too weak to move the peak. Once one has helped, one that does not ends the ladder.
                if outcome.fits(outcome.best) or (outcome.best is earlier and earlier is not base):
                    break
            if outcome.best is not base:
                break
