"""Takes a dump file's text out of what pasting put around it: a Markdown fence, a quotation or indentation."""

from __future__ import annotations

import re

from hloscope.model.errors import FormatError

SEARCHED_BYTES = 1 << 16
"""A dump's first line is looked for this far into a file, which is the most that a GitHub comment holds."""
_FIRST_LINE = r"(?P<margin>[ >]*)(?:HloModule |BufferAssignment:|HloLiveRange|Total bytes used:)"
# Above it may stand comments, a heading, or the shell's prompt: "// RUN: hlo-opt %s", "$ cat module.txt"
_BARE = re.compile(r"(?: *(?:(?://|#|\$ ).*)?\n)*" + _FIRST_LINE)
# ```hlo
_FENCED = re.compile(r"^[ >]*(?:```|~~~).*\n(?:[ >]*\n)*" + _FIRST_LINE, re.M)
_CLOSING_FENCE = re.compile(r"```|~~~")
_ENTRY_MARGIN = re.compile(r"\n([ >]*)(?:ENTRY |allocation 0: )")


def unwrapped(text: str, origin: str) -> str:
    """Removes a fence, quotation or indentation from around a dump file. Any other text comes back as it is."""
    first = _BARE.match(text, 0, SEARCHED_BYTES)
    if first is None and (first := _FENCED.search(text, 0, SEARCHED_BYTES)):
        closing = _CLOSING_FENCE.search(text, first.end())
        if closing and _FENCED.search(text, closing.end()):
            raise FormatError(f"{origin}: holds more than one fenced dump file. Save each as a file of its own")
        text = text[: closing.start()].rstrip(" >") if closing else text
    if first is None:
        return text
    # Selecting text often leaves out the first line's indentation, so the margin is taken from a later line.
    later = _ENTRY_MARGIN.search(text) if text.rfind("\nENTRY ") < 0 else None
    margin = later[1] if later else first["margin"]
    text = text[first.end("margin") :]
    if not margin:
        return text
    return re.sub(f"\n(?:{margin}|{margin.rstrip()}$)", "\n", text, flags=re.M)
