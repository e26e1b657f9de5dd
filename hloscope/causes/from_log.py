"""Finds the causes that a log's list of buffers shows by itself."""

from __future__ import annotations

from dataclasses import dataclass

from hloscope.causes.catalog import CAUSES
from hloscope.causes.evidence import MIN_SHARE
from hloscope.causes.record import Cause, Listing, LogRule
from hloscope.frameworks.base import TENSORFLOW
from hloscope.frameworks.identify import framework_mentioned_in, framework_named
from hloscope.model.hlo import Source
from hloscope.model.log import Incident, LogBuffer
from hloscope.model.units import counted, format_bytes


@dataclass(frozen=True)
class LogFinding:
    cause: str
    bytes: int
    """This is the sum over the listed buffers, which need not be live together."""
    sources: tuple[Source, ...]
    summary: str
    remedy: str
    docs: str


def framework_in(incident: Incident) -> str | None:
    if "tensor" in incident.marks:
        return TENSORFLOW
    if incident.client in ("elixir", "julia", "torch"):
        return None
    clues = [incident.module or "", *(b.op_name for b in incident.buffers), *(f.file for f in incident.frames)]
    return framework_mentioned_in(" ".join(clues)).name


def findings_in(incident: Incident, buffers: list[LogBuffer]) -> list[LogFinding]:
    listing = Listing(
        free=[buffer for buffer in buffers if not buffer.is_argument],
        arguments=[buffer for buffer in buffers if buffer.is_argument],
        sizes=incident.sizes,
        whole_bytes=incident.sizes.get("total") or max(incident.requested_bytes or 0, sum(b.bytes for b in buffers)),
        framework=framework_named(framework_in(incident)),
    )
    findings = []
    # The error for one allocation says nothing of the rest of the program, which the other causes compare with.
    for cause in [CAUSES["padding"]] if "one_allocation" in incident.marks else CAUSES.values():
        held = cause.in_log.pick(listing) if cause.in_log else []
        if cause.in_log and held and sum(buffer.bytes for buffer in held) >= MIN_SHARE * listing.whole_bytes:
            findings.append(_finding(cause, cause.in_log, held, listing.framework.name))
            taken = set(map(id, held))  # like buffers are equal
            listing = listing._replace(free=[buffer for buffer in listing.free if id(buffer) not in taken])
    if all(finding.cause != "padding" for finding in findings):
        findings += _padding_in_summary(listing)
    return sorted(findings, key=lambda finding: -finding.bytes)


def _padding_in_summary(listing: Listing) -> list[LogFinding]:
    """A TPU's summary gives the padding of all temporaries, which counts where the list does not show it."""
    cause, padded_bytes, data_bytes = CAUSES["padding"], listing.sizes.get("padded", 0), listing.sizes.get("unpadded")
    together = listing._replace(free=[LogBuffer(padded_bytes, "", unpadded_bytes=data_bytes)])
    if (
        not (data_bytes and cause.in_log and cause.in_log.pick(together))
        or padded_bytes < MIN_SHARE * listing.whole_bytes
    ):
        return []
    figures = f"the temporaries take {format_bytes(padded_bytes)} for {format_bytes(data_bytes)} of data"
    remedy = cause.remedies[0].text(listing.framework.name)
    return [LogFinding(cause.id, padded_bytes, (), f"{cause.in_log.summary} ({figures}).", remedy, cause.docs)]


def _finding(cause: Cause, rule: LogRule, held: list[LogBuffer], framework: str | None) -> LogFinding:
    largest = max(held, key=lambda buffer: buffer.bytes)
    listed = f"{counted(len(held), 'listed buffer')}, the largest {largest.shape} of {format_bytes(largest.bytes)}"
    return LogFinding(
        cause=cause.id,
        bytes=sum(buffer.bytes for buffer in held),
        sources=tuple(dict.fromkeys(buffer.source for buffer in held if buffer.source)),
        summary=f"{rule.summary} ({listed}).",
        remedy=cause.remedies[0].text(framework),
        docs=cause.docs,
    )
