"""Studies the unoptimised module in a second process while this one reads the compiled side: each is half of the work.

Only the command line does this. The process is forked, since starting Python afresh would take much of the time that
it saves, and a library must not fork a process that may have other threads.
"""

from __future__ import annotations

import atexit
import os
import signal
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from hloscope.attribution.arguments import Arguments, classify_arguments
from hloscope.dumps.files import BEFORE, DumpFile, ModuleFiles
from hloscope.dumps.text import read_text
from hloscope.eager.estimate import Estimate, estimate_eager
from hloscope.frameworks.base import Framework
from hloscope.frameworks.identify import identify
from hloscope.model.hlo import Module
from hloscope.model.record import Record
from hloscope.model.units import MIB
from hloscope.parse.hlo import parse_module

if TYPE_CHECKING:
    from concurrent.futures import Future

_Result = TypeVar("_Result")
_WORTH_A_PROCESS_BYTES = MIB
"""With less unoptimised HLO than this, the estimate takes no longer than a second process takes to start and answer."""


class Study(NamedTuple):
    """Each function waits for its result. That is None if anything went wrong, for the caller to find out itself."""

    arguments: Callable[[], Arguments | None]
    estimate: Callable[[], Estimate | None]


def start_study(module: ModuleFiles, record: Record) -> Study | None:
    file = module.files.get(BEFORE)
    try:
        return _submit(file, record.argument_names) if file and _is_worth_forking(file) else None
    except (OSError, NotImplementedError):  # no /proc, no semaphores, or no more processes
        return None


def _is_worth_forking(file: DumpFile) -> bool:
    threads = len(os.listdir("/proc/self/task"))  # `threading` does not see native ones, such as JAX's
    return threads == 1 and len(os.sched_getaffinity(0)) > 1 and os.path.getsize(file.path) >= _WORTH_A_PROCESS_BYTES


def _submit(file: DumpFile, argument_names: Mapping[int, str]) -> Study:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    executor = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=_end_with_parent)
    # The arguments come first, so that roles and layers can be worked out while the estimate is made.
    arguments, estimate = executor.submit(_arguments, file, argument_names), executor.submit(_estimate, file)
    executor.shutdown(wait=False)
    for worker in multiprocessing.active_children():
        atexit.register(worker.kill)  # or an error here would be reported only once the estimate is done
    return Study(partial(_outcome, arguments), partial(_outcome, estimate))


def _outcome(future: Future[_Result]) -> _Result | None:
    return None if future.exception() else future.result()


def _end_with_parent() -> None:
    """An executor's worker would otherwise wait for ever if the command is killed, and hold its output open."""
    from multiprocessing import parent_process

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to report
    threading.Thread(target=watch, daemon=True).start()


@cache
def _parsed(file: DumpFile) -> tuple[Module, Framework]:
    """Only the second process calls this, for one file."""
    module = parse_module(read_text(file))
    return module, identify(module)


def _arguments(file: DumpFile, argument_names: Mapping[int, str]) -> Arguments:
    return classify_arguments(*_parsed(file), argument_names)


def _estimate(file: DumpFile) -> Estimate:
    return estimate_eager(*_parsed(file)).without_trace()
