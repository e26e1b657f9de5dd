"""Finds the phrases that matter in a log of any length, a block at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hloscope.parse.logs.lines import readings, without_json
from hloscope.parse.logs.phrases import CLIENTS, CUT_FIGURE, KEYWORDS, PHRASES
from hloscope.parse.logs.text import KEPT_SPACE, squeeze, unwrap
from hloscope.parse.logs.unlisted import lines_about_memory

_LONGEST_TOKEN = 4096
"""No pattern matches more, so this much of a block's end is read again with the next block."""
_PIECE = 1 << 18
"""A piece is long enough to hold the HLO inside an autotuning error, and short enough to read several times over."""
_LEAD_IN = 65_536
"""This much is read before a block that mentions memory, for the traceback that leads up to the error."""
_KEYWORD_OVERLAP = 64
"""This overlap finds a keyword that the end of a block splits, even with a wrapped line's indentation in it."""
_MANY_PHRASES = 500
"""A piece with more phrases is from a file, not a wrapped paste, and reading it only once saves two thirds of the time.
"""
_GAP = 1 << 20
"""Skipped blocks add this much to positions, so that no message seems to go on across them."""
_NO_BLANKS = str.maketrans("", "", " \t\r\n\0")
_AS_PRINTED = str.maketrans(KEPT_SPACE, " ", " \n")

_Found = tuple[int, int, str, re.Match[str]]


class Token(NamedTuple):
    kind: str
    fields: tuple[str | None, ...]
    position: int
    """The position counts squeezed characters, and tells how near two tokens are."""


def tokens(blocks: Iterable[str]) -> Iterator[Token]:
    carried, offset = "", 0
    for block, is_last in _relevant(_pieces(blocks)):
        plain = unwrap(without_json(block))
        yield from (Token("client", (name,), offset) for name in _clients(plain))
        text, found = _best_reading(carried, plain)
        if len(found) <= _MANY_PHRASES:
            yield from (Token("unlisted", (line,), offset) for line in lines_about_memory(plain))
        safe = len(text) if is_last else max(len(text) - _LONGEST_TOKEN, 0)
        done = 0
        for start, _, kind, match in found:
            if done <= start < safe:
                done = match.end()
                yield Token(kind, _fields(match), offset + start)
        if is_last and CUT_FIGURE.search(text[-_KEYWORD_OVERLAP:]):
            yield Token("cut", (), offset + len(text))
        read = max(done, safe)
        carried, offset = text[read:], offset + read + (_GAP if is_last else 0)


def _clients(text: str) -> list[str]:
    return [name for name, words in CLIENTS.items() if any(word in text for word in words)]


def _fields(match: re.Match[str]) -> tuple[str | None, ...]:
    return tuple(field and field.translate(_AS_PRINTED) for field in match.groups())


def _best_reading(carried: str, plain: str) -> tuple[str, list[_Found]]:
    """A line's start can split a wrapped phrase, so the right reading is the one with the most phrases.

    In a tie the start is left out, since its digits could pass for the rest of a wrapped number.
    """
    others = readings(plain)
    as_it_is = _read(carried, next(others))
    if len(as_it_is[1]) > _MANY_PHRASES:
        return as_it_is
    return max([*(_read(carried, other) for other in others), as_it_is], key=lambda read: len(read[1]))


def _read(carried: str, lines: str) -> tuple[str, list[_Found]]:
    # Markup that a line's start or a wrap had split is whole only once those are gone.
    text = squeeze(unwrap(carried + squeeze(unwrap(lines))))
    # Separate searches are far quicker than one alternation, since each can skip to its first letters.
    return text, sorted(
        (match.start(), rank, kind, match)
        for rank, (kind, pattern) in enumerate(PHRASES)
        for match in pattern.finditer(text)
    )


def _pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts blocks into pieces that end with a line, and are at least `_PIECE` long unless the block is shorter."""
    for block in blocks:
        start = 0
        while len(block) - start > 2 * _PIECE and (end := block.find("\n", start + _PIECE, -_PIECE) + 1):
            yield block[start:end]
            start = end
        yield block[start:]


def _relevant(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yields the blocks worth reading, each with whether a gap or the end follows it."""
    rest = iter(blocks)
    block = next(rest, "")
    has_keyword, follows_keyword = True, False  # the first block is always read
    for following in rest:
        precedes_keyword = _has_keyword(block[-_KEYWORD_OVERLAP:] + following)
        if has_keyword or follows_keyword:
            yield block, not (has_keyword or precedes_keyword)
        elif precedes_keyword:
            yield block[-_LEAD_IN:], False
        block, follows_keyword, has_keyword = following, has_keyword, precedes_keyword
    yield block if has_keyword or follows_keyword else "", True


def _has_keyword(text: str) -> bool:
    bare = text.translate(_NO_BLANKS)
    return any(word in bare for word in KEYWORDS)
