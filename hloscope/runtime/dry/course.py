"""Decides when a dry run has seen enough, or can go no further, and ends the script."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

from hloscope.runtime.agent.patching import users_line
from hloscope.runtime.agent.steps import StepCounter
from hloscope.runtime.dry.files import FileGuard

# A script that has made this many calls, in this many seconds, since it compiled anything is taken to be in its loop.
_IDLE_CALLS = 100
_IDLE_SECONDS = 20.0
_IDLE_SECONDS_BEFORE_TRAINING = 300.0
"""Many scripts begin with a long evaluation, and their largest program is still to come."""

End = Callable[[str, bool], None]
"""Takes the reason, and whether the script was kept from going on. It does not return."""


class Course:
    def __init__(self, started_ns: int, steps: int | None, end: End) -> None:
        """With `steps` of None, something else counts the steps, and only the guards end the script."""
        self._end = end
        self._counter = None if steps is None else StepCounter(steps, lambda: end(_enough(steps), False))
        self._idle_since, self._idle_calls = time.monotonic(), 0
        self._has_gradient = False
        self.guard = FileGuard(started_ns, self._before_loss)

    def note_made_up(self) -> None:
        self.guard.is_armed = True

    def note_new_program(self, *, has_gradient: bool = False) -> None:
        self._has_gradient = self._has_gradient or has_gradient
        self._idle_since, self._idle_calls = time.monotonic(), 0

    def before_step(self, key: object) -> None:
        self._has_gradient = True
        if self._counter:
            self._counter.count(key)

    def before_repeat(self) -> None:
        """Notes a call of a program that is already listed."""
        self._idle_calls += 1
        seconds = _IDLE_SECONDS if self._has_gradient else _IDLE_SECONDS_BEFORE_TRAINING
        if self._counter and self._idle_calls > _IDLE_CALLS and time.monotonic() - self._idle_since > seconds:
            self._end(f"it had compiled nothing new for {seconds:.0f} s", not self._has_gradient)

    def before_read(self, shape: str) -> None:
        self._end(f"{_line()} was about to read an array of {shape}, which was never computed", True)

    def _before_loss(self, path: str) -> None:
        self._end(f"{_line()} was about to replace or delete {path}, which is left as it was", True)


def _enough(steps: int) -> str:
    return f"a step with a gradient had been called {'once' if steps == 1 else f'{steps} times'}"


def _line() -> str:
    """A library that saves in the background has none of the user's lines on its own stack."""
    found = users_line() or users_line(sys._current_frames().get(threading.main_thread().ident or 0))
    return f"{found[0]}:{found[1]}" if found else "the script"
