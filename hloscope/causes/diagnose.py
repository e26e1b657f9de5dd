"""Asks each cause in turn, and turns the suspects that matter at the peak into findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hloscope.causes.catalog import CAUSES
from hloscope.causes.evidence import MIN_SHARE, Evidence
from hloscope.causes.record import Cause, Suspect
from hloscope.causes.repeating import first_steps, ops_at_stake
from hloscope.frameworks.base import JAX
from hloscope.frameworks.libraries import KERAS, KERAS_2, has_keras_dropout
from hloscope.frameworks.names import plain_op_name
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import saving
from hloscope.memory.timeline import padding_bytes
from hloscope.model.findings import Finding
from hloscope.model.hlo import Source

_MOST_PLACES = 8
"""A finding lists at most this many lines and op names, since a reader follows the first two or three."""
_Detections = dict[str, tuple[list[Buffer], list[Suspect]]]
"""For each cause, this holds the free buffers that its detector was given, and what it found among them."""


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    """The finding that saves most comes first."""
    suspects: tuple[Suspect, ...]
    """There is one suspect for each finding, in the same order."""
    owners: dict[Buffer, int]
    """This gives the position of the finding that a buffer belongs to, at the peak or at any other time."""

    def cause_of(self, buffer: Buffer) -> str | None:
        return self.findings[self.owners[buffer]].cause if buffer in self.owners else None


def diagnose(evidence: Evidence) -> Diagnosis:
    # The eager side may still be under way. The causes that need it seldom claim anything, so the others go first.
    detections: _Detections = {}
    _claims(evidence, [cause for cause in CAUSES.values() if not cause.reads_eager], detections)
    reported = []
    for cause, claimant, held in _claims(evidence, CAUSES.values(), detections):
        suspect = _worded(evidence, replace(claimant, cause=cause.id))
        reported.append((_finding(evidence, cause, suspect, held), suspect))
    ranked = sorted(range(len(reported)), key=lambda at: (-reported[at][0].saving_bytes, -reported[at][0].bytes))
    owners: dict[Buffer, int] = {}
    for at, (_, suspect) in enumerate(reported):
        position = ranked.index(at)
        for buffer in suspect.buffers:
            owners.setdefault(buffer, position)
    return Diagnosis(tuple(reported[at][0] for at in ranked), tuple(reported[at][1] for at in ranked), owners)


def _claims(
    evidence: Evidence, causes: Iterable[Cause], detections: _Detections
) -> list[tuple[Cause, Suspect, dict[Buffer, int]]]:
    """Gives the suspects that matter, with what they hold at the peak. A buffer goes to the first cause to claim it."""
    at_peak, free = evidence.timeline.at_peak, evidence.timeline.sizeable
    claimed: set[Buffer] = set()
    claims = []
    for cause in causes:
        if cause.id not in detections or detections[cause.id][0] != free:
            detections[cause.id] = free, list(cause.detect(evidence, free) if cause.detect else ())
        for suspect in detections[cause.id][1]:
            held = {b: at_peak[b] for b in suspect.buffers if b in at_peak and b not in claimed}
            if _matters(evidence, cause, suspect, held):
                claimed.update(suspect.buffers)
                claims.append((cause, suspect, held))
        if claims and claims[-1][0] is cause:
            free = [buffer for buffer in free if buffer not in claimed]
    return claims


def _worded(evidence: Evidence, suspect: Suspect) -> Suspect:
    """Settles the library whose words the remedy uses, and on TensorFlow what must come before a checkpoint."""
    library = suspect.library or evidence.library
    if evidence.framework.name == JAX:
        return replace(suspect, library=library)
    ops = ops_at_stake(evidence, suspect.instructions)
    if evidence.library == KERAS_2:  # A cell's names are alike in both versions.
        library = KERAS_2
    elif library is None and has_keras_dropout(ops):
        library = KERAS
    return replace(suspect, library=library, details={**suspect.details, "first": first_steps(evidence, ops)})


def _matters(evidence: Evidence, cause: Cause, suspect: Suspect, held: dict[Buffer, int]) -> bool:
    if suspect.own_bytes is not None:
        return True
    if not evidence.is_worth_reporting(sum(held.values())):
        return False
    return not (cause.is_compilers_doing and evidence.join and not evidence.join.excess_bytes(held))


def _finding(evidence: Evidence, cause: Cause, suspect: Suspect, held: dict[Buffer, int]) -> Finding:
    return Finding(
        cause=cause.id,
        bytes=sum(held.values()) if suspect.own_bytes is None else suspect.own_bytes,
        excess_bytes=_excess_bytes(evidence, suspect, held),
        saving_bytes=saving(evidence.timeline, suspect.edit()),
        instructions=tuple(instruction.name for instruction in suspect.instructions),
        sources=_sources(evidence, suspect, held),
        summary=suspect.describe(held),
        remedy=suspect.remedy.text(evidence.framework.name, evidence.backend, suspect.library, suspect.details),
        op_names=_op_names(evidence, suspect, held),
        docs=cause.docs,
    )


def _excess_bytes(evidence: Evidence, suspect: Suspect, held: dict[Buffer, int]) -> int | None:
    join = evidence.join
    # Eager mode on a TPU pads too, and its estimate does not, so the padding would pass for an excess.
    omits_padding = evidence.backend == "tpu" and evidence.eager.measured is None
    if join is None or (omits_padding and padding_bytes(held) > MIN_SHARE * sum(held.values())):
        return None
    return join.excess_bytes(held) if suspect.own_bytes is None else min(suspect.own_bytes, join.gap_bytes)


def _sources(evidence: Evidence, suspect: Suspect, held: dict[Buffer, int]) -> tuple[Source, ...]:
    lines: Counter[Source | None] = Counter()
    for buffer, size_bytes in held.items():
        lines[evidence.attribution.source(buffer)] += size_bytes
    ordered = list(filter(None, [*suspect.lead, *(line for line, _ in lines.most_common())]))
    # One line of the user's, such as `model.fit`, may stand for a whole installed model, whose own line comes next.
    if len(lines.keys() - {None}) < 2:
        inside: Counter[Source | None] = Counter()
        for buffer, size_bytes in held.items():
            op = evidence.attribution.named_op(buffer)
            inside[op and evidence.attribution.locator.library_source(op)] += size_bytes
        ordered[1:1] = [line for line, _ in inside.most_common(1) if line]
    return tuple(dict.fromkeys(ordered))[:_MOST_PLACES]


def _op_names(evidence: Evidence, suspect: Suspect, held: dict[Buffer, int]) -> tuple[str, ...]:
    names: Counter[str] = Counter()
    for buffer, size_bytes in held.items():
        names[evidence.attribution.op_name(buffer)] += size_bytes
    leading = [instruction.op_name for instruction in suspect.instructions] if suspect.lead else []
    ordered = [*leading, *(name for name, _ in names.most_common(_MOST_PLACES))]
    real = (evidence.layers.with_real_names(plain_op_name(name)) for name in ordered if name)
    return tuple(dict.fromkeys(real))[:_MOST_PLACES]
