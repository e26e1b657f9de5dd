"""Finds a line that speaks of a lack of memory and gives a size, in a wording that no phrase knows.

It counts only where the log has no known failure. Little is concluded from it: the line is quoted, and a size is taken
for the request only where the words before it say so.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from hloscope.model.log import Incident
from hloscope.parse.logs.phrases import PHRASES, WARNINGS, rounded_size
from hloscope.parse.logs.text import squeeze

_REACH = 300
"""This much of a line is read on each side of the words that tell of the lack."""
_MOST_LINES = 50
"""No more lines of a piece are weighed, so that a log of nothing else is still read quickly."""
_LACK = re.compile(
    r"out of (?:\w+ ){0,2}memory|\boom\b|resource.?exhausted|memoryerror|insufficient|not (?:have )?enough"
    # What is exceeded must be a memory or a size.
    r"|(?<!not )(?<!never )exceed(?=.{0,60}(?:memory|hbm|ram\b|\d ?(?:[kmgt]i?b|bytes)\b))"
    r"|(?:memory|hbm) \w{0,9} ?exceeded"
    r"|(?:fail\w{0,3}|unable|cannot|can't|could not|couldn't) (?:to )?(?:allocate|reserve|fit)|allocation fail",
    re.I,
)
_MEMORY = re.compile(r"memory|alloc|\b(?:oom|hbm|[vd]?ram|[vs]mem)\b", re.I)
# 12.5 GiB, 1,073,741,824 bytes, 212.40G
_SIZE = r"(?<![\w.,-])(\d{1,20}(?:,\d{3}){0,6}(?:\.\d{1,6})?) ?((?i:[KMGTP]i?B|bytes)|[KMGTB])\b"
_ANY_SIZE = re.compile(_SIZE)
_REQUEST = re.compile(
    r"(?i:\b(?:allocat(?:e|ing|ion of)|reserve|request(?:ed|ing)?|requir(?:es|ed|ing)|need(?:s|ed)?)"
    r"(?: (?:an?|at least|about|another|buffer|memory|size|of|for)){0,4})[:=]? ?\(?" + _SIZE
)
# "W0000 00:00:17", "2025-03-02 10:15:41.1: I tensorflow/core", "UserWarning:", "[info]"
_MERE_REMARK = re.compile(
    r"(?:^|[\s\]])[WI](?:\d{4} | \S+\.(?:cc|h):)|(?i:warn|\binfo\b|\bdebug\b|retrying|falling back)"
)
_ERROR = re.compile(r"Error\b|EXHAUSTED|exhausted|(?i:fatal)")
# The disk's space, a message's size and a quota are exhausted in the same words.
_OTHER_RESOURCE = re.compile(r"\b(?:disk|quota|message larger)\b", re.I)
_HOST = re.compile(r"(?<!OutOf)MemoryError|CPUAllocator|(?i:host memory|system memory)")
_KNOWN_WARNINGS = [pattern for kind, pattern in PHRASES if kind in WARNINGS]


def lines_about_memory(text: str) -> Iterator[str]:
    end = 0
    for _ in range(_MOST_LINES):
        if (lack := _LACK.search(text, end)) is None:
            return
        before = text[max(lack.start() - _REACH, 0) : lack.start()].rpartition("\n")[2]
        after = text[lack.start() : lack.end() + _REACH].partition("\n")[0]
        end, line = lack.start() + len(after), " ".join((before + after).split())
        is_failure = not _MERE_REMARK.search(line) or _ERROR.search(line)
        is_about_memory = _MEMORY.search(line) and _ANY_SIZE.search(line) and not _OTHER_RESOURCE.search(line)
        if is_failure and is_about_memory and not any(known.search(squeeze(line)) for known in _KNOWN_WARNINGS):
            yield "".join(filter(str.isprintable, line))


def unlisted_failure(lines: list[str], *, has_warnings: bool) -> Incident | None:
    """Takes the last error, or else the last line. Beside a known warning, any but an error may be a piece of that."""
    candidates = [line for line in lines if _ERROR.search(line)] or ([] if has_warnings else lines)
    if not candidates:
        return None
    line = candidates[-1]
    incident = Incident(marks={"unlisted"}, quote=line, memory_space="host" if _HOST.search(line) else "")
    if len(requests := set(_REQUEST.findall(line))) == 1:
        number, unit = requests.pop()
        incident.requested_bytes, incident.rounding_bytes = rounded_size(number.replace(",", "") + unit.upper())
    return incident
