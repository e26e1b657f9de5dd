"""Undoes what pasting does to a log.

Lines get wrapped in mid-word, joined and re-indented, so whitespace is removed and the patterns are written without it.
It stays only where it ends a number, which would otherwise run on into the next line's date. Every repeat is bounded.

So "Out of mem", a line break and "ory while" become "Outofmemorywhile", as they do on one line.
"""

from __future__ import annotations

import html
import re

KEPT_SPACE = "\ue000"
"""This character stands for a space inside a path."""
_MAX_PASSES = 3
"""Markup comes in layers, in any order, and one can split another. The bound keeps the time linear."""

_JUNK = re.compile("\r(?=\n)|[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f\u200b\ufeff\ufffd`]")
_SPACED_PATH = re.compile(r'(?<=[fF]ile[= ]")[^"\n ]{1,300} [^"\n]{0,300}(?=\.py")')
# A repr's "\n" is told from the one in C:\new by what follows it.
_IS_REPR = re.compile(r"\\n(?:[\\A-Z=\d\[ ])|\\x1b|\\u001b")
_ESCAPE = re.compile(r"\\{1,4}\n?([nrt'\"]|x\n?1\n?b|u001b|033)")
_ESCAPED = {"n": "\n", "r": "", "t": " ", "'": "'", '"': '"'}
_MARKDOWN_ESCAPE = re.compile(r"\\([*_\[\]()#<>=.'\"-])")
_COLOR = re.compile(r"[\x1b␛]\n?\[[\d;?\n]{0,30}[A-Za-z]|(?<!\x1b)\[\d{1,2}(?:;\d{1,3}){0,4}m(?![a-z]{2})")
_LINE_TAG = re.compile(r"<br ?/?>\n?")
_TAG = re.compile(
    r"</?(?:span|div|pre|code|p|b|i|em|strong|font|td|tr|details|summary)"
    r" ?(?:/|(?:class|style|color|id)=[^<>]{0,300})?>"
)

_WRAP, _END = "\x01", "\x02"  # free, since `unwrap` removes them
# The rest of a wrapped number that has no unit, alone on its line.
_WRAPPED_DIGITS = re.compile(r"\n(?<=\d\n)(?=\d{1,20}$)", re.M)
_MAY_BE_WRAP = re.compile(r"\n(?<=\d\n)[ \t]{0,80}(?=\d|\Z)")
# What follows could be taken for more digits or for a unit, as the B of "Buffer".
_NUMBER_END = re.compile(r"(\d)\s{1,200}(?=\d|\Z|[KMGT](?!i?B?(?![A-Za-z]))|B(?!ytes)[A-Za-z])")
_SQUEEZE = {**dict.fromkeys([*range(0x21), 0xA0]), ord(_WRAP): "\n", ord(_END): " "}


def unwrap(text: str) -> str:
    """Removes colours, HTML and escapes. It is safe to apply twice."""
    text = _JUNK.sub("", text)
    for _ in range(_MAX_PASSES):
        before = len(text)
        if "\\" in text:
            if _IS_REPR.search(text):
                text = _ESCAPE.sub(lambda found: _ESCAPED.get(found[1], "\x1b"), text)
            text = _MARKDOWN_ESCAPE.sub(r"\1", text)
        text = _COLOR.sub("", _TAG.sub("", _LINE_TAG.sub("\n", text)))
        if "&" in text:
            text = html.unescape(text)
        if len(text) == before:
            break
    return text


def squeeze(text: str) -> str:
    """Removes whitespace, but for a newline between two digits and a space at a number's end."""
    if 'ile="' in text or 'File "' in text:
        text = _SPACED_PATH.sub(lambda path: path[0].replace(" ", KEPT_SPACE), text)
    text = _MAY_BE_WRAP.sub(_WRAP, _WRAPPED_DIGITS.sub("", text))
    return _NUMBER_END.sub(rf"\1{_END}", text).translate(_SQUEEZE)
