"""Shows how far `shrink` has come, on a terminal's standard error or in a notebook. Elsewhere it is silent."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from hloscope.fixes.search import Change, Outcome
from hloscope.model.units import format_bytes
from hloscope.render.words import printable
from hloscope.runtime.progress import waiting

_BAR_WIDTH = 12  # the whole line fits in 80 columns
_OPENING = "Compiling the program as it is"


@contextlib.contextmanager
def progress_bar(budget_bytes: int | None) -> Iterator[Callable[[Sequence[Change], Outcome], None]]:
    """Yields the `progress` hook of `search`. The bar is wiped when the block ends."""
    with _in_notebook() if _is_notebook() else _on_terminal() as show:
        yield lambda changes, outcome: show(_status(changes[-1], outcome, budget_bytes))


def _status(change: Change, outcome: Outcome, budget_bytes: int | None) -> str:
    """Nobody knows how many compilations are to come, so the bar is the way from the original to the budget."""
    start_bytes, best_bytes = outcome.compiled[0].allocated_bytes, outcome.best.allocated_bytes
    filled = _BAR_WIDTH * (start_bytes - best_bytes) // max(start_bytes - (budget_bytes or 0), 1)
    number = len(outcome.compiled) + len(outcome.failures)
    return f"{'█' * filled:░<{_BAR_WIDTH}} {format_bytes(best_bytes)}, trying edit {number}, {printable(change.kind)}"


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def _on_terminal() -> Iterator[Callable[[str], None]]:
    lines = [_OPENING]
    with waiting(lambda: lines[-1]):
        yield lines.append


@contextlib.contextmanager
def _in_notebook() -> Iterator[Callable[[str], None]]:
    display = sys.modules["IPython.display"].display
    handle = display({"text/plain": _OPENING}, raw=True, display_id=True)
    try:
        yield lambda text: handle.update({"text/plain": text}, raw=True)
    finally:
        handle.update({"text/plain": ""}, raw=True)
