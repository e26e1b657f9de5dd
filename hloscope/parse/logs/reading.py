"""Gathers a log's tokens into failures and warnings. A reader takes the tokens for which it has an `on_` method."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from hloscope.model.log import Hint, Incident
from hloscope.parse.logs.ledger import MAX_ENTRIES, Ledger
from hloscope.parse.logs.phrases import CLIENTS, WARNINGS, size_bytes
from hloscope.parse.logs.plan import PlanReader
from hloscope.parse.logs.pool import PoolReader
from hloscope.parse.logs.requests import RequestReader
from hloscope.parse.logs.tokens import tokens
from hloscope.parse.logs.tpu import TpuReader
from hloscope.parse.logs.unlisted import unlisted_failure


def parse_log(blocks: Iterable[str]) -> tuple[list[Incident], list[Hint]]:
    ledger, clients = Ledger(), set[str]()
    plan, pool = PlanReader(ledger), PoolReader(ledger)
    ledger.before_printing, ledger.after_printing = plan.end_list, [pool.complete, plan.add_last_graph]
    readers = (RequestReader(ledger), TpuReader(ledger), plan, pool)
    handlers = {name[3:]: getattr(reader, name) for reader in readers for name in dir(reader) if name.startswith("on_")}
    unlisted: deque[str] = deque(maxlen=MAX_ENTRIES)
    handlers |= {"client": clients.add, "unlisted": unlisted.append}
    for kind, fields, position in tokens(blocks):
        ledger.position = position
        if kind in WARNINGS:
            ledger.hint(kind, size_bytes(*reversed(fields)) or None)
        elif kind in handlers:
            handlers[kind](*fields)
        ledger.seen[kind] = position
    plan.end_list()
    if "failure" not in ledger.seen and (other := unlisted_failure(list(unlisted), has_warnings=bool(ledger.hints))):
        ledger.incidents.append(other)
    client = next((name for name in CLIENTS if name in clients), "")
    for incident in ledger.incidents:
        incident.client = client
    # A TPU's error gives its size late, so a shortened second printing has none to be matched by, and is dropped.
    sized = {incident.memory_space for incident in ledger.incidents if incident.requested_bytes}
    kept = [
        i for i in ledger.incidents if i.requested_bytes or "tpu_compile" not in i.marks or i.memory_space not in sized
    ]
    return kept, list(ledger.hints.values())
