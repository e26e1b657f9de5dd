"""What changed between two dumps. Instruction names and line numbers shift, so neither is relied on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.frameworks.names import function_name, scope_path
from hloscope.model.errors import HloscopeError
from hloscope.model.findings import Finding, LiveBuffer
from hloscope.model.hlo import Source

_SMALLEST_SHARE_THAT_COUNTS = 0.01
"""A module below this share of the largest old one is a single op of the framework, whose growth decides nothing."""


@dataclass(frozen=True)
class Change:
    delta_bytes: int
    """The change is B less A. All of them add up to the change in allocated bytes."""
    cause: str | None
    sources: tuple[Source, ...]
    status: str
    """The status is "came", "went", "grew" or "shrank"."""
    what: str
    """Bytes that no cause explains are named by their kind, or as "packing loss"."""
    before_bytes: int | None = None
    after_bytes: int | None = None
    """These two are what the cause's findings hold in A and in B. They are None for bytes that no cause explains."""

    @property
    def relabelled_bytes(self) -> int:
        """Counts the bytes that both peaks have, but that the cause holds only in B, less those only in A."""
        if self.before_bytes is None or self.after_bytes is None:
            return 0
        return self.after_bytes - self.before_bytes - self.delta_bytes


@dataclass(frozen=True)
class Difference:
    before: Explanation
    after: Explanation
    changes: tuple[Change, ...]
    came: tuple[LiveBuffer, ...]
    """These buffers are live at B's peak, and have no like buffer at A's."""
    went: tuple[LiveBuffer, ...]

    @property
    def allocated_delta_bytes(self) -> int:
        return self.after.timeline.allocated_bytes - self.before.timeline.allocated_bytes


@dataclass(frozen=True)
class ModulePair:
    """Holds the bytes that one function's module allocates in two directories, or None where it is absent."""

    module: str
    before_bytes: int | None
    after_bytes: int | None


@dataclass(frozen=True)
class Growth:
    share: float = 0.0
    size_bytes: int = 0


def grown_past(pairs: Sequence[ModulePair], allowed: Growth) -> list[ModulePair]:
    """Returns the modules that grew by more than is allowed. A new module is held against the largest old one."""
    largest = max((pair.before_bytes or 0 for pair in pairs), default=0)
    grown = []
    for pair in pairs:
        before, after = largest if pair.before_bytes is None else pair.before_bytes, pair.after_bytes or 0
        has_grown = after - before > allowed.share * before + allowed.size_bytes
        if has_grown and after / (largest or 1) >= _SMALLEST_SHARE_THAT_COUNTS:
            grown.append(pair)
    return grown


def _file(buffer: LiveBuffer) -> str | None:
    return buffer.source.short.rpartition(":")[0] if buffer.source else None


# Buffers are paired by these keys, the strictest first, since versions rename ops and scopes, and edits move lines.
_KEYS: tuple[Callable[[LiveBuffer], object], ...] = (
    lambda b: (tuple(scope_path(b.op_name)), b.source and b.source.short),
    lambda b: (tuple(scope_path(b.op_name)), _file(b)),
    lambda b: (b.source and b.source.short,),
    lambda b: id(b) if b.kind == "temporary" and not b.shape.startswith("(") else None,
)


def difference(before: Explanation, after: Explanation) -> Difference:
    """Pairs off the buffers of the two peaks, and accounts for those that are left by cause, or else by kind and line.

    A buffer that both peaks have is no change, even if only one side reports a cause for it. So if A's finding holds
    three buffers of 1 GiB and B still has one of them, the change is -2 GiB. What the buffers do not explain of the
    change in allocated bytes is packing loss.
    """
    _check_comparable(before, after)
    went, came = peak.live_at_peak(before), peak.live_at_peak(after)
    for key in _KEYS:
        went, came = _without_partners(went, came, key), _without_partners(came, went, key)

    changes = []
    for cause in dict.fromkeys(finding.cause for finding in (*before.findings, *after.findings)):
        old, new = ([finding for finding in side.findings if finding.cause == cause] for side in (before, after))
        old_bytes, new_bytes = _bytes_of(cause, old), _bytes_of(cause, new)
        delta_bytes = _bytes_of(cause, came) - _bytes_of(cause, went)
        if cause == "fragmentation":  # its bytes lie between the buffers
            delta_bytes = new_bytes - old_bytes
        if delta_bytes or bool(old) != bool(new):
            sources = tuple(dict.fromkeys(source for finding in new or old for source in finding.sources))
            status = _status(bool(old), bool(new), delta_bytes)
            changes.append(Change(delta_bytes, cause, sources, status, cause, old_bytes, new_bytes))

    lost, gained = _bytes_without_cause(went), _bytes_without_cause(came)
    for kind, source in dict.fromkeys([*lost, *gained]):
        if delta_bytes := gained[kind, source] - lost[kind, source]:
            status = _status((kind, source) in lost, (kind, source) in gained, delta_bytes)
            changes.append(Change(delta_bytes, None, (source,) if source else (), status, kind))

    whole_bytes = after.timeline.allocated_bytes - before.timeline.allocated_bytes
    if rest_bytes := whole_bytes - sum(change.delta_bytes for change in changes):
        changes.append(Change(rest_bytes, None, (), _status(True, True, rest_bytes), "packing loss"))
    changes.sort(key=lambda change: -abs(change.delta_bytes))
    return Difference(before, after, tuple(changes), tuple(came), tuple(went))


def _bytes_of(cause: str, holders: Sequence[Finding | LiveBuffer]) -> int:
    return sum(holder.bytes for holder in holders if holder.cause == cause)


def _bytes_without_cause(buffers: Sequence[LiveBuffer]) -> Counter[tuple[str, Source | None]]:
    """Adds up the buffers that no finding holds, by kind. Temporaries are also told apart by source line."""
    sizes: Counter[tuple[str, Source | None]] = Counter()
    for buffer in buffers:
        if buffer.cause is None:
            sizes[buffer.kind, buffer.source if buffer.kind == "temporary" else None] += buffer.bytes
    return sizes


def _status(was_there: bool, is_there: bool, delta_bytes: int) -> str:
    if not was_there:
        return "came"
    if not is_there:
        return "went"
    return "grew" if delta_bytes > 0 else "shrank"


def _without_partners(
    buffers: Sequence[LiveBuffer], others: Sequence[LiveBuffer], key: Callable[[LiveBuffer], object]
) -> list[LiveBuffer]:
    """Returns the buffers that have no like buffer among `others`, each of which can be a partner only once."""

    def likeness(buffer: LiveBuffer) -> object:
        return buffer.kind, buffer.shape, buffer.bytes, key(buffer)

    free = Counter(map(likeness, others))
    alone = []
    for buffer in buffers:
        own = likeness(buffer)
        if free[own]:
            free[own] -= 1
        else:
            alone.append(buffer)
    return alone


def _check_comparable(before: Explanation, after: Explanation) -> None:
    backends = before.dump.backend, after.dump.backend
    if None not in backends and backends[0] != backends[1]:
        raise HloscopeError(
            f"the dumps are for different backends ({backends[0]} and {backends[1]}), whose plans say nothing about "
            "each other. Compare two dumps from one kind of device."
        )
    is_renamed = function_name(before.dump.name) != function_name(after.dump.name)
    ranks = [[(shape.element_type, len(shape.dimensions)) for shape in e.dump.arguments] for e in (before, after)]
    if is_renamed and ranks[0] != ranks[1]:
        raise HloscopeError(
            f"{before.title} and {after.title} are different programs: both their names and their arguments differ. "
            "Compare two dumps of one function, or pick it with --module."
        )
