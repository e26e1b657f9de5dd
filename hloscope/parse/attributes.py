"""Splits an instruction's or a module's attribute text into keys and values."""

from __future__ import annotations

import re

_PIECE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|\'[^\']*\'?|[(\[{]|[)\]}]|, ')


def split_attributes(text: str) -> list[tuple[str, str]]:
    """For `, a={1, 2}, b="x, y"`. Commas inside brackets and strings do not split."""
    cuts, depth = [], 0
    for piece in _PIECE.finditer(text):
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
        if depth == 0 and piece[0] == ", ":
            cuts.append(piece.start())
    parts = (text[start + 2 : end].partition("=") for start, end in zip(cuts, [*cuts[1:], len(text)], strict=False))
    return [(key, value) for key, _, value in parts]
