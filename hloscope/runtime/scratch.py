"""A temporary folder that does not outlast a scheduler's SIGTERM."""

from __future__ import annotations

import contextlib
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator

from hloscope.runtime.targets.hlo_text import close_processes


@contextlib.contextmanager
def removed_when_ended(parent: str | None) -> Iterator[str]:
    made = tempfile.TemporaryDirectory(prefix="hloscope-", dir=parent, ignore_cleanup_errors=True)
    with made as directory, removed_on_sigterm(directory):
        yield directory


@contextlib.contextmanager
def removed_on_sigterm(directory: str) -> Iterator[None]:
    """A program's own handler is left in place: it ends the program by an exception, or not at all."""

    def end(number: int, frame: object) -> None:
        close_processes()  # they would go on writing
        shutil.rmtree(directory, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    is_ours = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_ours:
        signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
