"""Compiles HLO text in a process of its own, which can be killed: bad HLO can crash XLA, and good HLO take hours."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.agent.process import SETTINGS
from hloscope.runtime.progress import waiting
from hloscope.runtime.subject import Options
from hloscope.runtime.targets import tpu
from hloscope.runtime.targets.absent_devices import check_gpu_compiler

_SERVER = "hloscope.runtime.targets.hlo_server"
_IMPORT_ROOT = str(Path(__file__).resolve().parents[3])
_DUMP_FLAG = re.compile(r"""--xla_dump_(?:"[^"]*"|'[^']*'|\S)*""")
_processes: dict[tuple[str, int, str | None], CompilerProcess] = {}


@dataclass(frozen=True)
class HloSubject:
    """Unoptimised HLO text, for `compile`. A failure, a crash or a timeout raises `HloscopeError` with the reason.

    with CompilerProcess("cpu") as process:
        process.start(seconds=60)  # optional: raises at once if there is no JAX, or no such device
        compile(HloSubject(text, process, seconds=60), into=directory)
    """

    text: str
    process: CompilerProcess
    seconds: float | None = None
    """The time limit includes starting the process if it is not running."""
    replicas: int = 1
    can_donate = False

    def dump(self, directory: str, options: Options) -> None:
        request = {"text": self.text, "directory": os.path.abspath(directory), "xla": dict(options.xla)}
        self.process.ask({**request, "replicas": self.replicas}, self.seconds)

    def plan(self, directory: str, target: Target, options: Options) -> None:
        replace(self, process=process_for(target)).dump(directory, options)


def process_for(target: Target) -> CompilerProcess:
    """Returns the one child for these devices.

    It starts with the first request, and stays warm until the program ends.
    """
    key = (target.spec, target.count, os.environ.get("XLA_FLAGS"))  # XLA reads its flags once
    return _processes.setdefault(key, CompilerProcess(target))


@atexit.register
def close_processes() -> None:
    for process in _processes.values():
        process.close()


if hasattr(os, "register_at_fork"):  # a fork must neither share its parent's children nor end them
    os.register_at_fork(after_in_child=_processes.clear)


class CompilerProcess:
    """A child that runs hlo_server.py. A crash, a timeout or Ctrl-C ends it, and the next request starts another."""

    def __init__(self, device: str | Target) -> None:
        """`device` is a target, or the backend of a local device."""
        self._target = device if isinstance(device, Target) else None
        self._backend = device.backend if isinstance(device, Target) else device
        self._turn = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def __enter__(self) -> CompilerProcess:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def start(self, seconds: float | None = None) -> None:
        """Starts the child unless it is running, or raises `HloscopeError` with what stands in the way."""
        if self._child is not None and self._child.poll() is None:
            return
        self.close()  # Ctrl-C at a prompt also ends a child that is idle
        self._check_installed()
        paths = os.pathsep.join(filter(None, [_IMPORT_ROOT, os.environ.get("PYTHONPATH")]))
        changes = {"PYTHONPATH": paths, "PYTHONSAFEPATH": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        changes[SETTINGS] = ""  # this child is no part of a script that `hloscope run` follows
        if self._target or self._backend == "cpu":
            changes["JAX_PLATFORMS"] = "cpu"
        if self._target:  # it sees no real card, and leaves the user's dump alone
            changes |= {
                "CUDA_VISIBLE_DEVICES": "",
                "XLA_FLAGS": _DUMP_FLAG.sub("", os.environ.get("XLA_FLAGS", "")).strip(),
            }
        if self._target and self._backend == "tpu":
            changes |= tpu.ENVIRONMENT
        self._child = subprocess.Popen(
            [sys.executable, "-m", _SERVER],
            env={**os.environ, **changes},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        target = self._target and {name: value for name, value in vars(self._target).items() if name != "device"}
        try:
            self._exchange({"backend": self._backend, "target": target}, seconds)
        except HloscopeError:
            self.close()
            raise

    def ask(self, request: object, seconds: float | None) -> None:
        progress = waiting(f"Compiling for {self._target.name}") if self._target else contextlib.nullcontext()
        with self._turn, progress:
            began = time.monotonic()
            self.start(seconds)
            if seconds is not None:
                seconds -= time.monotonic() - began
            self._exchange(request, seconds)

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with contextlib.suppress(OSError), child:  # closes the pipes, and waits
                pass

    def _check_installed(self) -> None:
        if self._target and self._backend == "gpu":
            check_gpu_compiler()
        if "jax" not in sys.modules and find_spec("jax") is None:
            raise HloscopeError("JAX is not installed (pip install jax)")

    def _exchange(self, request: object, seconds: float | None) -> None:
        child = self._child
        assert child and child.stdin and child.stdout
        timer = threading.Timer(
            threading.TIMEOUT_MAX if seconds is None else min(seconds, threading.TIMEOUT_MAX), child.kill
        )
        answer = ""
        try:
            timer.start()
            with contextlib.suppress(OSError):  # the pipe breaks if the child has died
                print(json.dumps(request), file=child.stdin, flush=True)
                answer = child.stdout.readline()
        finally:
            timer.cancel()
            if not answer:  # also on Ctrl-C, which must not leave a compilation running
                self.close()
        if not answer:
            raise HloscopeError("the compiler crashed" + ("" if seconds is None else " or ran out of time"))
        if problem := json.loads(answer)["problem"]:
            raise HloscopeError(problem)
