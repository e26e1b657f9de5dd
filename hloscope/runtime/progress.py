"""Shows on a terminal that a long wait is still going on."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

ON_TERMINAL = "HLOSCOPE_ON_TERMINAL"
"""`hloscope run` sets this variable for a command whose standard error it copies to a terminal."""
_QUIET_SECONDS = 2.0  # a shorter wait needs no explanation
_TICK_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"
_THE_LINE = threading.Lock()
"""Held by the wait that is shown. One that begins during it is silent, or the two would overwrite each other."""


@contextlib.contextmanager
def waiting(activity: str | Callable[[], str]) -> Iterator[None]:
    """Counts the seconds on standard error, and wipes the line afterwards."""
    stream = sys.stderr
    if not (stream and (stream.isatty() or os.environ.get(ON_TERMINAL)) and _THE_LINE.acquire(blocking=False)):
        yield
        return
    began, done = time.monotonic(), threading.Event()

    def count() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        while not done.is_set():
            seconds = time.monotonic() - began
            text = f"{activity() if callable(activity) else activity}: {seconds:.0f} s (Ctrl-C ends it)"
            width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be wiped
            print(_CLEAR_LINE + text[:width], end="", file=stream, flush=True)
            done.wait(_TICK_SECONDS)
        print(_CLEAR_LINE, end="", file=stream, flush=True)

    thread = threading.Thread(target=count, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        _THE_LINE.release()
        thread.join()
