"""Buffer-assignment and live-range text.

Older XLA writes one file with every section, and newer XLA three, so sections are found by their headings.
Every line of a section must parse: one that is skipped could change a byte count.
"""

from __future__ import annotations

import re
from functools import lru_cache
from operator import itemgetter

from hloscope.model.assignment import Allocation, Assignment, LiveRanges, Value, ValueKey
from hloscope.model.errors import FormatError
from hloscope.model.shapes import ShapeIndex
from hloscope.model.spaces import DEVICE, memory_space
from hloscope.parse.shapes import parse_shape

# allocation 1: size 67108864, page 0, parameter 0, shape |f32[16384,1024]| at ShapeIndex {}:
_ALLOCATION = re.compile(r"(\d{1,10}): (?:0x[0-9a-f]+, )?size (\d{1,19})((?:,.*)?):$", re.ASCII)
_HEADING = re.compile(r"\nallocation \d+: (?:0x\w+, )?size (\d{1,19})(?!\d)(.*)", re.ASCII)
# The first mark decides: a donated argument is live out too.
_KINDS = {
    ", parameter ": "argument",
    ", constant": "constant",
    "maybe-live-out": "output",
    "preallocated-temp": "temporary",
}
_COLOR = re.compile(r", color (\d{1,10})", re.ASCII)
_PARAMETER = re.compile(r", parameter (\d{1,10})", re.ASCII)
#  value: <36 cond.1{0} (phi) @0> (size=67108864,offset=0): f32[16384,1024]{1,0}
_VALUE = re.compile(
    r" value: <\d+ ([^\s{]+)(?:\{([\d,]*)\})?( \(phi\))? ?(?:@\d+)?> \(size=(\d{1,19}),offset=(\d{1,19})\): (.+)",
    re.ASCII,
)
_VALUE_NAME = re.compile(r"value: <\d+ ([^\s{]+)")
# Total bytes used: 2281702444 (2.12GiB)
_TOTAL = re.compile(r"Total bytes used: (\d{1,19})\s", re.ASCII)
# HloLiveRange (max 18):
_RANGES_HEADING = re.compile(r"HloLiveRange \(max (\d{1,10})\):\n *InstructionSequence:\n", re.ASCII)
_RANGES_SUBHEADING = "BufferLiveRange:\n"
#     custom-call.1{0}:6-8
_RANGE = re.compile(r"^ *([^\s{]+)\{([\d,]*)\}:(\d{1,10})-(\d{1,10})\n", re.M | re.ASCII)
#     7:get-tuple-element.4
_STEP = re.compile(r"^ *(\d{1,10}):(\S+)\n", re.M | re.ASCII)
# The first line after the ranges: "Live ranges at 9 (peak):", or a notice in its place.
_AFTER_RANGES = re.compile(r"\n *[A-Za-z]+ [a-z]")


def parse_assignment(text: str, origin: str = "buffer assignment", backend: str | None = None) -> Assignment:
    """Reads the allocations and their values. `backend` decides what the colours mean."""
    if not text.lstrip().startswith("BufferAssignment:"):
        raise FormatError(f"{origin}: expected text that starts with 'BufferAssignment:', found {text[:40]!r}")
    end = text.find("\nTotal bytes used")
    if end < 0 and not text.endswith(("\n", "}", ")", "]")):
        raise FormatError(f"{origin}: cut short in the middle of a line")
    head, *blocks = (text[:end] if end >= 0 else text).strip().split("\nallocation ")
    if head != "BufferAssignment:" or not blocks:
        raise FormatError(f"{origin}, line 2: expected the first allocation, so the file is cut short or damaged")
    allocations, total_bytes, thread_local = [], 0, []
    for number, block in enumerate(blocks):
        heading, _, rest = block.partition("\n")
        try:
            header = _ALLOCATION.match(heading)
            if header is None or header[1] != str(number):
                raise FormatError(f"expected allocation {number}, found {heading[:60]!r}")
            total_bytes += int(header[2])
            if "thread-local" in heading:
                thread_local.append(rest)
            else:
                values = [_value(line) for line in rest.split("\n") if line]
                allocations.append(_allocation(header, values, backend))
        except FormatError as error:
            line_number = 2 + sum(earlier.count("\n") + 1 for earlier in blocks[:number])
            raise FormatError(f"{origin}, in the allocation at line {line_number}: {error}") from None
    return Assignment(tuple(allocations), total_bytes, frozenset(_VALUE_NAME.findall("".join(thread_local))))


def parse_total(text: str) -> int | None:
    """Returns XLA's own sum of all allocations, if this text states it."""
    return _number_in(_TOTAL, text)


def skim_device_allocations(text: str, backend: str | None) -> list[int]:
    """Returns the sizes of the allocations in device memory, from their headings alone and unchecked."""
    return [
        int(size)
        for size, attributes in _HEADING.findall(text)
        if "thread-local" not in attributes and memory_space(_number_in(_COLOR, attributes) or 0, backend) == DEVICE
    ]


def parse_live_ranges(text: str, origin: str = "live ranges") -> LiveRanges | None:
    """Reads the schedule and the live ranges. It returns None where XLA says that it has none for the module."""
    heading = _RANGES_HEADING.search(text)
    if heading is None:
        if "HloLiveRange not available" in text:
            return None
        raise FormatError(f"{origin}: has no 'HloLiveRange' section, so it is cut short or another kind of file")
    middle = text.find(_RANGES_SUBHEADING, heading.end())
    first_range = middle + len(_RANGES_SUBHEADING)
    closing = _AFTER_RANGES.search(text, first_range - 1) if middle >= 0 else None
    if closing is None:
        raise FormatError(f"{origin}: cut short before the end of the live ranges")
    steps, length = _STEP.findall(text[heading.end() : middle]), int(heading[1])
    if len(steps) != length or list(map(int, map(itemgetter(0), steps))) != list(range(length)):
        raise FormatError(f"{origin}: expected steps 0 to {length - 1} in order, found {len(steps)} steps")
    sequence = tuple(map(itemgetter(1), steps))
    return LiveRanges(sequence, _ranges(text[first_range : closing.start() + 1], length, origin))


def _ranges(text: str, length: int, origin: str) -> dict[ValueKey, tuple[int, int]]:
    rows = _RANGE.findall(text)
    if len(rows) != text.count("\n"):
        raise FormatError(f"{origin}: a line under 'BufferLiveRange' is not of the form name{{}}:start-end")
    ranges = {}
    for name, index, first, last in rows:
        start, end = int(first), int(last)
        if not start <= end <= length:
            raise FormatError(f"{origin}: the range {start}-{end} of {name} is not within the {length} steps")
        ranges[name, _shape_index(index)] = (start, end)
    return ranges


@lru_cache(maxsize=4096)
def _shape_index(text: str | None) -> ShapeIndex:
    return tuple(int(part[:9]) for part in text.split(",") if part) if text else ()


def _value(line: str) -> Value:
    found = _VALUE.match(line)
    if found is None:
        raise FormatError(f"expected a value with its size and offset, found {line.strip()[:60]!r}")
    name, index, phi, size, offset, shape = found.groups()
    fields = (name, _shape_index(index), phi is not None, int(size), int(offset), parse_shape(shape))
    return tuple.__new__(Value, fields)  # in half the time that its own constructor takes


def _allocation(header: re.Match[str], values: list[Value], backend: str | None) -> Allocation:
    number, size_bytes, attributes = int(header[1]), int(header[2]), header[3]
    if size_bytes and not values:
        raise FormatError(f"allocation {number} lists no value, so the file is cut short or damaged")
    for value in values:
        if value.offset_bytes + value.size_bytes > size_bytes:
            raise FormatError(f"a value lies outside allocation {number}, so the file is damaged")
    for mark in _KINDS:
        if mark in attributes:
            break
    else:
        raise FormatError(f"allocation {number} is not marked as parameter, output, constant or temp")
    color, position = _number_in(_COLOR, attributes) or 0, _number_in(_PARAMETER, attributes)
    is_live_out, space = "maybe-live-out" in attributes, memory_space(color, backend)
    return Allocation(number, size_bytes, color, _KINDS[mark], position, is_live_out, tuple(values), space)


def _number_in(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    return int(found[1]) if found else None
