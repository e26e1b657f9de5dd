"""Runs a function over batches of work: here, on a process pool, or on any executor."""

from __future__ import annotations

import contextlib
import gc
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from typing import Any, TypeVar

from hloscope.model.errors import HloscopeError, MissingDependencyError

Item = TypeVar("Item")
Result = TypeVar("Result")
SCAN_GC_THRESHOLDS = (200_000, 10, 10)
"""A scan collects garbage more rarely than Python would, since an analysis frees little.

Unlike one analysis, a scan does leave garbage.
"""
_BATCHES_FOR_EACH_WORKER = 16
"""Modules differ much in size, and with many batches the workers still finish together."""
_LARGEST_BATCH = 128
"""A worker that dies has its whole batch tried again, one module at a time."""
_IN_FLIGHT_FOR_EACH_WORKER = 2
"""Each worker has one batch that runs and one that waits, so that it never idles."""
_IN_FLIGHT_ELSEWHERE = 256
"""An executor does not tell its size. This fills a large cluster, and bounds the files that are held for sending."""
_SECONDS_BETWEEN_LOOKS = 2
_SECONDS_TO_CONNECT = 15
"""This is long enough for a busy scheduler, and short enough to report a mistyped address soon."""


class NoWorkersError(HloscopeError):
    """A cluster has had no worker for too long."""


class ClusterWatch:
    """Notices a Dask cluster without workers, which would keep its tasks waiting in silence."""

    def __init__(self, executor: Executor | None, tell: Callable[[str], None], patience_seconds: float) -> None:
        self._client: Any = getattr(executor, "_client", None)  # Dask's executor has no public way to its client
        self._tell, self._patience_seconds = tell, patience_seconds
        self._empty_since: float | None = None

    def look(self) -> None:
        try:
            has_workers = not hasattr(self._client, "nthreads") or self._client.nthreads()
        except OSError as error:
            raise NoWorkersError(f"the Dask scheduler no longer answers ({error}). Start it again.") from None
        if has_workers:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = time.monotonic()
            self._tell("the Dask scheduler has no workers. Waiting for one: start it with `dask worker ADDRESS`.")
        elif time.monotonic() - self._empty_since > self._patience_seconds:
            raise NoWorkersError(
                f"the Dask scheduler had no workers for {self._patience_seconds:g} s. Start one with "
                "`dask worker ADDRESS`, or give a cluster that grows on demand more time with --wait."
            )


class Workers:
    def __init__(self, count: int | None, executor: Executor | None, watch: ClusterWatch | None = None) -> None:
        """The pool is loky's: it neither forks a process that has JAX's threads, nor runs the caller's script again."""
        import loky

        self.is_elsewhere, self._watch = executor is not None, watch
        self._count, self._executor = count or int(loky.cpu_count()), executor

    def close(self) -> None:
        if self._executor and not self.is_elsewhere:
            self._executor.shutdown(kill_workers=True)  # type: ignore[call-arg]
            self._executor = None

    def map(
        self, function: Callable[[list[Item]], list[Result]], items: Sequence[Item], prepare: Callable[[Item], Item]
    ) -> Iterator[tuple[int, Result | str]]:
        """Yields each item's position and result, as they finish.

        An item that kills its worker gets the reason instead.
        """
        size = max(min(len(items) // (_BATCHES_FOR_EACH_WORKER * self._count), _LARGEST_BATCH), 1)
        batches = [range(at, min(at + size, len(items))) for at in range(0, len(items), size)]
        if not self.is_elsewhere and (self._count == 1 or len(items) < 2):
            for batch in batches:
                yield from zip(batch, function([items[at] for at in batch]), strict=True)
            return

        def start(batch: range) -> Future[list[Result]]:
            return self._submit(function, [prepare(items[at]) for at in batch])

        # What was running when a worker died is tried again alone, so that only the culprit fails twice.
        suspects: list[range] = []
        at_once = _IN_FLIGHT_ELSEWHERE if self.is_elsewhere else _IN_FLIGHT_FOR_EACH_WORKER * self._count
        for batch, future in self._run(start, batches, at_once):
            try:
                yield from zip(batch, future.result(), strict=True)
            except Exception:
                suspects += (range(at, at + 1) for at in batch)
        for batch, future in self._run(start, suspects, 1):
            try:
                yield batch[0], future.result()[0]
            except Exception as error:
                yield batch[0], f"the worker died or was lost ({type(error).__name__})"

    def _run(
        self, start: Callable[[range], Future[Result]], batches: list[range], at_once: int
    ) -> Iterator[tuple[range, Future[Result]]]:
        pending = deque(batches)
        running: dict[Future[Result], range] = {}
        try:
            while pending or running:
                while pending and len(running) < at_once:
                    batch = pending.popleft()
                    running[start(batch)] = batch
                done = wait(running, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done
                if not done and self._watch:
                    self._watch.look()
                for future in done:
                    yield running.pop(future), future
        finally:
            if self.is_elsewhere:
                for future in running:
                    future.cancel()

    def _submit(self, function: Callable[[list[Item]], list[Result]], batch: list[Item]) -> Future[list[Result]]:
        import loky

        for _ in range(2):  # a pool that a dead worker broke is replaced once
            self._executor = self._executor or loky.ProcessPoolExecutor(self._count, initializer=_start_worker)
            try:
                return self._executor.submit(function, batch)
            except (BrokenExecutor, RuntimeError) as error:
                problem = error
                self.close()
        raise HloscopeError(f"the executor takes no more work ({problem}). Start it again.")


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which keeps the rows so far
    gc.set_threshold(*SCAN_GC_THRESHOLDS)


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise MissingDependencyError("--scheduler", "'dask[distributed]'") from None
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT)
    except (OSError, ValueError) as error:
        raise HloscopeError(
            f"{address}: no Dask scheduler answers there ({error}). Start one with `dask scheduler`."
        ) from None
    with client:
        yield client.get_executor(pure=False)
