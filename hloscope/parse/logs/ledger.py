"""Decides which failure a printing belongs to.

One failure is often printed several times: by the allocator, by the runtime, in the traceback, and for each device.
Printings whose sizes agree within their rounding are one failure.

For example, "trying to allocate 1.74GiB" from the allocator and "allocate 1866481664 bytes" in the exception are one
failure, which keeps the exact size.
"""

from __future__ import annotations

from collections.abc import Callable

from hloscope.model.hlo import Source
from hloscope.model.log import Hint, Incident

# These bound the time and memory that an endless log takes. XLA itself lists 15 or 20 buffers.
MAX_FAILURES, MAX_ENTRIES = 1000, 200
_RECENT_FAILURES = 50
"""A new printing is compared with this many failures before it, since devices and workers print in turns."""
# How far apart the parts of one message lie at most, in characters without whitespace.
SAME_MESSAGE = 3000
SAME_ERROR_LINE = 600
"""The name of a failure's module, or the autotuning error that it caused, follows within this distance."""
NEXT_LINE = 200
_SAME_AUTOTUNING_ERROR = 300_000
"""An autotuning error can be this long, since it prints HLO before the failed allocation."""
_REPEATING_MARKS = frozenset({"autotuning", "driver", "refused"})
"""Within one run, failures with these marks come again and again, for one size after another."""
_WARNED_SIZES = {"rematerialization": "reduced_to", "arguments_too_large": "arguments_and_results"}

Size = tuple[int | None, int]
"""A size is a number of bytes, and how far the true size may be from it."""
NO_SIZE: Size = (None, 0)


class Ledger:
    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self.hints: dict[str, Hint] = {}
        self.current: Incident | None = None
        self.position = 0
        self.seen: dict[str, int] = {}
        """This holds the position at which each kind of token was last seen."""
        self.frames: list[Source] = []
        self.before_printing: Callable[[], None] = lambda: None
        self.after_printing: list[Callable[[Incident], None]] = []
        """The readers set these hooks. A printing ends the list before it, and takes up what was said before."""
        self._repeating: dict[str, Incident] = {}
        """This holds the current run's failure for each of the repeating marks."""
        self._last_raised: Size | None = None

    def hint(self, kind: str, size_bytes: int | None = None) -> None:
        hint = self.hints.setdefault(kind, Hint(kind))
        hint.count, hint.size_bytes = hint.count + 1, size_bytes
        # The program's arguments can fill the pool before it is compiled, so this warning may come second.
        if kind == "arguments_too_large" and size_bytes and (incident := self.recent()):
            incident.sizes.setdefault(_WARNED_SIZES[kind], size_bytes)

    def follows(self, kind: str, distance: int = SAME_MESSAGE) -> bool:
        return kind in self.seen and self.position - self.seen[kind] < distance

    def is_after(self, kind: str, other: str) -> bool:
        return self.seen.get(kind, -1) > self.seen.get(other, -1)

    def recent(self, distance: int = SAME_MESSAGE) -> Incident | None:
        return self.current if self.follows("failure", distance) else None

    @property
    def incident(self) -> Incident:
        """Returns the current failure. Where a report's head is missing, it starts here."""
        return self.current or self.open()

    def open(self, size: Size = NO_SIZE, *marks: str, space: str = "") -> Incident:
        """Returns the failure that a new printing belongs to."""
        self.before_printing()
        marks += self._marks_from_context(size)
        incident = self._known(size, marks, space) or self._new()
        if size[0] is not None and (incident.requested_bytes is None or _is_finer(size, incident)):
            incident.requested_bytes, incident.rounding_bytes = size
        incident.marks.update(marks)
        incident.memory_space = space or incident.memory_space
        self._repeating |= dict.fromkeys(_REPEATING_MARKS.intersection(marks), incident)
        for kind, name in _WARNED_SIZES.items():
            if (hint := self.hints.get(kind)) and hint.size_bytes:
                incident.sizes.setdefault(name, hint.size_bytes)
        if self.follows("frame") or self.follows("ipython_frame"):
            incident.frames = self.frames
        self.current, self.seen["failure"] = incident, self.position
        for complete in self.after_printing:
            complete(incident)
        return incident

    def remove(self, incident: Incident) -> None:
        self.incidents = [other for other in self.incidents if other is not incident]
        self._repeating = {mark: other for mark, other in self._repeating.items() if other is not incident}
        if self.current is incident:
            self.current = None

    def name_module(self, module: str) -> None:
        """If the failure has another name already, a second program failed for the same size."""
        current = self.incident
        if current.module in (None, module):
            current.module = module
            return
        size = current.requested_bytes, current.rounding_bytes
        self.current = next((i for i in self.incidents if i.module == module and _has_size(i, size)), None)
        if self.current is None:
            self.current = self._new()
            self.current.requested_bytes, self.current.rounding_bytes = size
            self.current.module, self.current.memory_space = module, current.memory_space

    def _marks_from_context(self, size: Size) -> tuple[str, ...]:
        marks: tuple[str, ...] = ()
        if self.is_after("raised", "failure"):
            marks += ("raised",)
            if self._last_raised not in (None, size):
                self._repeating.clear()  # an exception ends a run, so another exception is from another run
            self._last_raised = size
        if self._is_caused_by("autotuning", _SAME_AUTOTUNING_ERROR) or self._is_caused_by("cudnn_search"):
            marks += ("autotuning",)
        return marks

    def _is_caused_by(self, kind: str, distance: int = SAME_MESSAGE) -> bool:
        """An error that wraps a failed allocation wraps only the next one, and none in a later exception."""
        return self.follows(kind, distance) and self.is_after(kind, "failure") and self.is_after(kind, "raised")

    def _known(self, size: Size, marks: tuple[str, ...], space: str) -> Incident | None:
        recent = reversed(self.incidents[-_RECENT_FAILURES:])
        same = next((incident for incident in recent if _has_size(incident, size)), None)
        same = same or next((self._repeating[mark] for mark in marks if mark in self._repeating), None)
        current = self.current
        if current is None:
            return same
        if "refused" in current.marks and "refused" not in marks:
            # The driver's refusal only led up to this failure.
            self._repeating.pop("refused", None)
            current.marks -= {"refused", "pinned"}
            current.marks.add("after_refusal")
            if same is not current and "request" not in current.marks:
                current.requested_bytes, current.memory_space = None, ""
                return self._merged(current, same)
            return same or self._new()
        if _is_headless(current, marks, space):
            # The head of this report was missing, or its size comes only now.
            return self._merged(current, same)
        return same

    def _merged(self, headless: Incident, earlier: Incident | None) -> Incident:
        if earlier is None or earlier is headless:
            return headless
        earlier.buffers = max(earlier.buffers, headless.buffers, key=len)
        earlier.sizes = headless.sizes | earlier.sizes
        self.remove(headless)
        return earlier

    def _new(self) -> Incident:
        if len(self.incidents) == MAX_FAILURES:
            self.remove(self.incidents[-1])
            self.hint("too_many")
        self.incidents.append(Incident())
        return self.incidents[-1]


def _has_size(incident: Incident, size: Size) -> bool:
    size_bytes, rounding = size
    if size_bytes is None or incident.requested_bytes is None:
        return False
    return abs(incident.requested_bytes - size_bytes) <= rounding + incident.rounding_bytes


def _is_headless(incident: Incident, marks: tuple[str, ...], space: str) -> bool:
    is_other_space = bool(space) and incident.memory_space not in ("", space)
    return incident.requested_bytes is None and not is_other_space and "driver" not in {*incident.marks, *marks}


def _is_finer(size: Size, incident: Incident) -> bool:
    return size[1] < incident.rounding_bytes and _has_size(incident, size)
