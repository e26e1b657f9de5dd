"""Reads what the GPU's allocator says of its pool: its size, its statistics, its chunks and its bar."""

from __future__ import annotations

from hloscope.model.log import Incident
from hloscope.parse.logs.ledger import MAX_ENTRIES, NEXT_LINE, SAME_MESSAGE, Ledger
from hloscope.parse.logs.phrases import rounded_size, size_bytes

_BAR_TO_ERROR = 300
"""The error on the line after a bar lies within this distance of the bar's start."""


class PoolReader:
    def __init__(self, ledger: Ledger) -> None:
        self._log = ledger
        self._announced_bytes = 0
        self._limit = ""
        self._in_use = ""
        """The limit and the bytes in use wait for the next line, which shows that their digits are whole."""
        self._bar = ""
        """A bar waits here until its error comes."""

    def complete(self, incident: Incident) -> None:
        """Gives a failure, at each of its printings, what was said of the pool before it."""
        if self._announced_bytes:
            incident.sizes.setdefault("announced", self._announced_bytes)
        # A row of only stars or only underscores is also a common decoration.
        reach = SAME_MESSAGE if len(set(self._bar)) > 1 else _BAR_TO_ERROR
        if self._bar and self._log.follows("bar", reach) and "request" in incident.marks:
            incident.bar, self._bar = incident.bar or self._bar, ""

    def on_pool_announced(self, rounded: str, exact: str | None = None) -> None:
        self._announced_bytes = size_bytes(exact, rounded)

    on_tensorflow_pool = on_pool_announced

    def _reported(self) -> Incident:
        """After an exception that had its report, another report with no headline is a new failure's."""
        current = self._log.current
        is_over = self._log.is_after("raised", "headline") and self._log.is_after("failure", "most_in_use")
        if current and current.requested_bytes and is_over and self._log.is_after("most_in_use", "headline"):
            return self._log.open()
        return self._log.incident

    def on_limit(self, size: str | None, count: str | None) -> None:
        self._limit = size or count or ""  # a word too common to prove a failure by itself

    def on_in_use(self, size: str | None, count: str | None) -> None:
        self._in_use = size or count or ""
        if not self._log.follows("limit", NEXT_LINE):
            self._limit = ""
        if self._limit:
            incident = self._reported()
            incident.sizes["limit"] = size_bytes(self._limit)
            if not self._limit.isdigit():
                incident.marks.add("may_grow")  # the versions that print units here include those whose pool grows
        if size or (self._limit and len(self._in_use) >= len(self._limit)):
            self._keep_in_use()

    def on_most_in_use(self, size: str | None, count: str | None) -> None:
        if self._log.follows("in_use", NEXT_LINE):
            self._keep_in_use()
            if self._log.current:
                # If it is cut it is too small, which does no harm: it serves as the least that the pool has.
                self._log.current.sizes["most_in_use"] = size_bytes(size, count)

    def _keep_in_use(self) -> None:
        if self._log.current:
            self._log.current.sizes["in_use"] = size_bytes(self._in_use)

    def on_chunks_in_use(self, size: str) -> None:
        self._reported().sizes["in_use"] = size_bytes(size)

    def on_pool_sizes(self, pool: str | None, pool_count: str | None, limit: str | None, count: str | None) -> None:
        self._reported().sizes.update(pool=size_bytes(pool, pool_count), limit=size_bytes(limit, count))

    def on_pool_summary(self, request: str) -> None:
        if self._reported().requested_bytes is None:
            self._log.open(rounded_size(request), "request")

    def on_summary_free(self, size: str) -> None:
        self._log.incident.sizes["free"] = size_bytes(size)

    def on_summary_largest(self, size: str) -> None:
        if self._log.follows("summary_free", NEXT_LINE):
            self._log.incident.sizes["largest_free"] = size_bytes(size)

    def on_summary_pool(self, pool: str, limit: str) -> None:
        self._log.incident.sizes.update(pool=size_bytes(pool), limit=size_bytes(limit))

    def on_pool_dump(self) -> None:
        incident = self._reported()
        incident.holders.clear()
        incident.sizes["largest_free"] = 0

    def on_free_chunk(self, size: str | None, at_line_end: str | None) -> None:
        sizes = self._log.incident.sizes
        if "largest_free" in sizes:  # without the list's head, the largest may be missing
            sizes["largest_free"] = max(sizes["largest_free"], size_bytes(size, at_line_end))

    def on_held_chunk(self, size: str, executable: str) -> None:
        holders = self._log.incident.holders
        if executable in holders or len(holders) < MAX_ENTRIES:
            holders[executable] = holders.get(executable, 0) + int(size)

    def on_bar(self, bar: str) -> None:
        log = self._log
        if log.follows("bar", NEXT_LINE):
            return  # a rule under the bar
        if log.current and (log.follows("headline") or log.follows("in_use")):
            log.current.bar = bar
        elif log.follows("allocator_line", NEXT_LINE) and log.current is None:
            log.incident.bar = bar
        else:
            self._bar = bar
