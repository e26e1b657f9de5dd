"""Runs the user's command: output streams through, and signals and the exit status pass on."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from hloscope.model.errors import HloscopeError
from hloscope.runtime.agent.process import REPORT_PREFIX

_CHUNK_BYTES = 1 << 14
_KEPT_CHUNKS = 4096  # a chunk is often one line, and an out-of-memory report has thousands
_DRAIN_SECONDS = 2  # a daemon that the command left behind may keep the pipe open for ever
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU")
# These would end us too, but a job may take them as a request, such as a scheduler's to write a checkpoint.
_REQUESTING = ("SIGUSR1", "SIGUSR2", "SIGALRM")


@dataclass(frozen=True)
class Outcome:
    status: int
    """As a shell gives it: 128 plus the number of a fatal signal."""
    killed_by: str | None
    was_interrupted: bool
    error_text: str
    """The end of standard error."""


def new_run_folder(directory: str) -> str:
    """A folder that no earlier or concurrent run has."""
    try:
        os.makedirs(directory, exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder := os.path.join(os.path.abspath(directory), f"run-{number:03}"))
                break
    except OSError as error:
        raise HloscopeError(
            f"{directory}: cannot hold the dump ({error.strerror}). Choose another directory."
        ) from None
    return folder


def run_command(
    command: Sequence[str],
    changes: Mapping[str, str],
    *,
    stdout_to_stderr: bool = False,
    on_start: Callable[[], None] | None = None,
) -> Outcome:
    try:
        child = subprocess.Popen(
            command, env={**os.environ, **changes}, stdout=2 if stdout_to_stderr else None, stderr=subprocess.PIPE
        )
    except OSError as error:
        problem = "command not found" if isinstance(error, FileNotFoundError) else f"cannot be run ({error.strerror})"
        raise HloscopeError(
            f"{command[0]}: {problem}. Give the whole command, as in: hloscope run -- python train.py"
        ) from None
    kept: deque[bytes] = deque(maxlen=_KEPT_CHUNKS)
    copier = threading.Thread(target=_copy, args=(child.stderr, kept), daemon=True)
    copier.start()
    with _passing_signals(child) as received:
        if on_start:
            on_start()
        code = child.wait()
    copier.join(_DRAIN_SECONDS)
    killed_by = (signal.strsignal(-code) or f"signal {-code}") if code < 0 else None
    text = b"".join(list(kept)).decode(errors="replace")
    was_interrupted = any(name in _STOPPING or code != 0 for name in received)
    return Outcome(128 - code if code < 0 else code, killed_by, was_interrupted, text)


def take_reports(folder: str, mode: str) -> dict[str, dict[str, Any]]:
    """What the agents left, by the folder of their process. A process that was killed leaves nothing."""
    reports = {}
    prefix = f"{REPORT_PREFIX}{mode}-"
    for path in sorted(glob.glob(os.path.join(glob.escape(folder), f"{prefix}*.json"))):
        with contextlib.suppress(OSError, ValueError):
            with open(path, encoding="utf-8") as stream:
                reports[os.path.basename(path)[len(prefix) : -len(".json")]] = json.load(stream)
            os.unlink(path)
    return reports


def _copy(pipe: IO[bytes], kept: deque[bytes]) -> None:
    with pipe:
        while chunk := os.read(pipe.fileno(), _CHUNK_BYTES):
            kept.append(chunk)
            with contextlib.suppress(OSError):  # the child must not block because our own reader has gone
                while chunk:
                    chunk = chunk[os.write(2, chunk) :]


@contextlib.contextmanager
def _passing_signals(child: subprocess.Popen[bytes]) -> Iterator[list[str]]:
    """Yields the names of the signals received, less those that we were started to ignore, as under nohup."""
    received: list[str] = []
    names = (*_STOPPING, *_REQUESTING) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.getsignal(number) for number in signal.Signals if number.name in names}

    def pass_on(number: int, frame: object) -> None:
        known = signal.Signals(number)
        if earlier[known] != signal.SIG_IGN:
            received.append(known.name)
        if number != signal.SIGINT or not _is_in_foreground():  # a terminal's Ctrl-C has reached the child already
            child.send_signal(number)

    for number in earlier:
        signal.signal(number, pass_on)
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    if not hasattr(os, "tcgetpgrp"):
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
