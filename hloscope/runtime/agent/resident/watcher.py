"""Counts the calls of compiled programs, and takes a census before as many of them as its share of the time allows."""

from __future__ import annotations

import threading
import time
from typing import Any

from ..patching import users_line
from .census import Call, take_census

_SHARE = 0.003
"""The censuses may take this much of the time."""
_SAVED_SECONDS = 3.0  # the share of this long may be saved up, for a short run
_FIRST_CALLS, _FIRST_CALLS_OF_A_LEAK, _FIRST_SECONDS = 4, 32, 0.5
"""Growth needs a few counts, so the first calls have an allowance of their own, and more of them while it goes on."""
_LEAST_GROWTH_BYTES = 1 << 16  # a list of losses grows too, but does not matter
_MOST_SAMPLES, _MOST_PROGRAMS = 128, 64
_OBJECTS_IN_A_STEP, _OBJECTS_AT_THE_END = 200_000, 2_000_000
_work_seconds = getattr(time, "thread_time", time.perf_counter)


class _Program:
    def __init__(self) -> None:
        self.calls, self.due = 0, 0.0
        self.early_calls, self.total_bytes = _FIRST_CALLS, 0
        self.samples: list[dict[str, Any]] = []
        self.last: dict[str, Any] | None = None
        self.line: tuple[str, int] | None = None


class Watcher:
    def __init__(self) -> None:
        self.frameworks: list[Any] = []
        self._programs: dict[str, _Program] = {}
        self._first_seconds = _FIRST_SECONDS
        self._counting = threading.Lock()
        self._problem: str | None = None

    def notice(self, name: str, arguments: Any, results: Any = ()) -> None:
        """Notes one call of a program. This runs on every call, and never raises."""
        program = self._programs.get(name)
        if program is None:
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.pop(min(list(self._programs.items()), key=lambda each: each[1].calls)[0], None)
            program = self._programs[name] = _Program()
        program.calls += 1
        is_early = program.calls <= program.early_calls and self._first_seconds > 0
        if (is_early or time.monotonic() >= program.due) and not self._problem and self._counting.acquire(False):
            try:
                self._sample(program, Call(arguments, results), is_early)
            except Exception as error:
                self._problem = repr(error)
            finally:
                self._counting.release()

    def _sample(self, program: _Program, call: Call, is_early: bool) -> None:
        start, now = _work_seconds(), time.monotonic()
        census = take_census(self.frameworks, call, None, _OBJECTS_IN_A_STEP)
        program.last, program.line = census, users_line()
        total_bytes = sum(row["bytes"] for row in census["holders"])
        is_growing = total_bytes - program.total_bytes >= _LEAST_GROWTH_BYTES
        program.early_calls, program.total_bytes = _FIRST_CALLS_OF_A_LEAK if is_growing else _FIRST_CALLS, total_bytes
        program.samples.append(
            {
                "calls": {name: each.calls for name, each in list(self._programs.items())},
                "holders": [(row["path"], row["bytes"]) for row in census["holders"]],
            }
        )
        if len(program.samples) > _MOST_SAMPLES:
            self._thin(program)
        seconds = _work_seconds() - start
        if is_early:
            self._first_seconds -= seconds
        else:
            active = sum(each.calls > _FIRST_CALLS for each in list(self._programs.values())) or 1
            program.due = max(program.due, now - _SAVED_SECONDS) + seconds * active / _SHARE

    def _thin(self, program: _Program) -> None:
        """Drops the sample whose neighbours are closest, so that the rest stay spread over the whole run."""
        calls = [sum(sample["calls"].values()) for sample in program.samples]
        del program.samples[min(range(1, len(calls) - 1), key=lambda at: calls[at + 1] - calls[at - 1])]

    def finish(self, failure: Any) -> dict[str, Any]:
        """Takes the last census. `failure` is the traceback of the error that ended the code, or None."""
        programs = {
            name: {"calls": each.calls, "samples": list(each.samples), "last": each.last, "line": each.line}
            for name, each in list(self._programs.items())
            if each.last
        }
        final = take_census(self.frameworks, Call(), failure, _OBJECTS_AT_THE_END)
        return {"programs": programs, "final": final, "has_failed": failure is not None, "problem": self._problem}
