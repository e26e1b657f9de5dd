"""What a logger puts around a log's lines: JSON, or a start such as a time, a rank or a line number.

No logger is known by name. A start is whatever neighbouring lines have in common, their digits aside.

For example, "[rank 3] 12:01:07 Limit:" and "[rank 3] 12:01:08 InUse:" both have the start "[rank 0] 0:0:0 ", once each
number is written as 0.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from os.path import commonprefix

# {"log": "Limit: 8\n", "stream": "stderr"}, or one member of an indented document, such as a notebook
_JSON_LINE = re.compile(r'^[ \t]*(?:[\[,]? ?\{ ?"|"(?=[^\n\\]*\\)).*', re.M)
_LONGEST_START = 200
_STARTS_TRIED = 2
"""This many starts are tried besides the one that all lines share. Each costs one more reading of the text."""
_SAMPLED_LINES = 2000
_DIGITS, _BLANKS = re.compile(r"\d+"), re.compile(r"[ \t]+")
_WHOLE_WORDS = re.compile(r".*[^\w*=]")
_NUMBER_ALONE = re.compile(r"^\d{1,9}\r?\n", re.M)
_NUMBERED_SHARE = 1 / 3
"""Copied from a web page, each line's number stands on a line of its own, so about half the lines are numbers."""


def without_json(text: str) -> str:
    """Decodes JSON line by line, so that a document of any length streams, and a cut one still gives its start."""
    return _JSON_LINE.sub(_decoded, text) if '"' in text else text


def _decoded(line: re.Match[str]) -> str:
    member = line[0].strip().strip(",")
    for document in (f"[{member}]", f"{{{member}}}", f"{member}]"):
        try:
            strings = list(_strings(json.loads(document)))
        except (ValueError, RecursionError):
            continue
        # Names, levels and times are single words.
        messages = [string for string in strings if re.search(r"\s", string)] or strings
        return "\n".join(message.removesuffix("\n") for message in messages)
    return line[0]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def readings(text: str) -> Iterator[str]:
    """Yields the text as it is, and then without each start that its lines seem to have.

    Lines that repeat a message have a common start too, so the caller keeps the reading that says most.
    """
    if len(_NUMBER_ALONE.findall(text)) > max(_NUMBERED_SHARE * text.count("\n"), 1):
        text = _NUMBER_ALONE.sub("", text)
    yield text
    lines = text.split("\n")
    for start in _likely_starts(lines):
        yield "\n".join(_without_start(lines, start))


def _likely_starts(lines: list[str]) -> list[str]:
    heads = [line[:_LONGEST_START].strip() for line in lines[-_SAMPLED_LINES:]]
    forms = [_DIGITS.sub("0", _BLANKS.sub(" ", head)) + " " for head in heads if head]
    shared = Counter(_common_start(pair) for pair in pairwise(forms))
    del shared[""]
    # The first and the last line may be cut.
    starts = [_common_start(forms[1:-1]) if len(forms) > 3 else "", *dict(shared.most_common(_STARTS_TRIED))]
    return list(filter(None, dict.fromkeys(starts)))


def _common_start(forms: tuple[str, ...] | list[str]) -> str:
    found = _WHOLE_WORDS.match(commonprefix(forms))
    return found[0] if found else ""


def _without_start(lines: list[str], start: str) -> Iterator[str]:
    """Removes the start from lines whose neighbour has it too.

    Alone, it may be the digits that continue a wrapped number.
    """
    parts = {"0": r"\d+", " ": r"(?:\s+|$)"}
    pattern = re.compile(r"\s*" + "".join(parts.get(letter) or re.escape(letter) for letter in start))
    found = [None, *map(pattern.match, lines), None]
    for line, before, own, after in zip(lines, found, found[1:], found[2:], strict=False):
        yield line[own.end() :] if own and (before or after) else line
