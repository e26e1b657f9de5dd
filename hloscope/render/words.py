"""Short names for buffers, ops and places. Text that comes from a dump is made safe to print here."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hloscope.analysis import partial
from hloscope.analysis.explanation import Explanation
from hloscope.causes.catalog import CAUSES
from hloscope.dumps.source_text import SourceText
from hloscope.frameworks.names import named_scopes, scope_path
from hloscope.model.findings import Finding, LiveBuffer
from hloscope.model.hlo import Source
from hloscope.model.roles import Role
from hloscope.model.spaces import memory_space
from hloscope.model.units import format_bytes

if TYPE_CHECKING:
    from hloscope.analysis.diff import Change

REGION_TITLES = {"conditional": "inside a conditional (one band for each branch)", "while": "inside a loop"}
KIND_TITLES = {"argument": "arguments", "output": "outputs", "constant": "constants", "temporary": "temporaries"}
ROLE_TITLES = {role: role.value.replace("_", " ") for role in Role}

SOURCES_SHOWN = 2  # the line to change and one more; JSON has them all
_SCOPE_DEPTH = 3  # the outermost scopes name the model, the block and the layer
_OP_PATH_DEPTH = 4  # an op and the layers nearest to it
# Generated code and tuple shapes can run to thousands of characters.
_CODE_WIDTH, _SHAPE_WIDTH = 160, 60
_LINE_WIDTH = 28  # of a file name with its line number, in a table

# Control characters, the marks that reorder text, and what XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str, width: int | None = None) -> str:
    """Makes text from a dump safe to print. With `width`, the end is kept, since that is where a name says most."""
    text = _UNPRINTABLE.sub("\ufffd", text)
    return text if width is None or len(text) <= width else "…" + text[1 - width :]


def short_line(source: Source) -> str:
    """A long file name loses its start, so that the line number stays."""
    return printable(source.short, _LINE_WIDTH)


def listed(items: Sequence[str], most: int, width: int | None = None) -> str:
    """Returns the first items, and an ellipsis if there are more."""
    text = printable(", ".join(items[:most]), width)
    return f"{text}, ..." if len(items) > most else text


def change_title(change: Change) -> str:
    if change.cause:
        return f"{CAUSES[change.cause].title} [{change.cause}]"
    if change.what == "temporary":
        return "other temporaries"
    return KIND_TITLES.get(change.what, change.what)


def places(finding: Finding, source_text: SourceText | None) -> list[tuple[str, str]]:
    """Returns where to look, each with its line of code if the file is at hand."""
    found = []
    for source in finding.sources[:SOURCES_SHOWN]:
        code = source_text.quote(source) if source_text else None
        found.append((printable(source.short if code else str(source)), printable(code or "")[:_CODE_WIDTH]))
    if not found:
        return [(f"at {place}", "")] if (place := place_of(finding)) else []
    return found + [(f"in {scopes}", "")] if (scopes := scopes_of(finding)) else found


def largest_without_timeline(explanation: Explanation, top: int) -> list[tuple[str, str, str, str]]:
    """Lists the size, shape, kind and origin of the largest values, from the assignment or else from the HLO alone."""
    if explanation.has_timeline:
        return []
    if explanation.dump.assignment:
        return [
            (format_bytes(v.size_bytes), v.shape.text[:_SHAPE_WIDTH], kind, v.name)
            for v, kind in partial.largest_values(explanation.dump)[:top]
        ]
    rows = []
    for op in partial.largest_results(explanation.dump)[:top]:
        origin = source.short if (source := explanation.locator.source(op)) else op_path(op.op_name)
        rows.append((format_bytes(op.shape.logical_bytes), op.shape.text[:_SHAPE_WIDTH], op.opcode, origin))
    return rows


def place_of(finding: Finding) -> str:
    """Returns the line to change, or the op and layer names where there is none."""
    if finding.sources:
        return printable(finding.sources[0].short, 60)
    names = list(dict.fromkeys(filter(None, map(op_path, finding.op_names))))
    return listed(names, 1, width=60)


def scopes_of(finding: Finding) -> str:
    """Names the culprits' layers, which say more than a line that only calls `fit`."""
    paths = map(named_scopes, finding.op_names)
    scopes = list(dict.fromkeys("/".join(path[:_SCOPE_DEPTH]) for path in paths if path))
    return listed(scopes, 3, width=100)


def op_path(op_name: str) -> str:
    return "/".join(scope_path(op_name)[-_OP_PATH_DEPTH:])


def origin_of(like: Sequence[LiveBuffer]) -> str:
    """Returns what made a group of like buffers, such as "cos, sin at model.py:23"."""
    source = like[0].source
    if like[0].kind == "argument":
        return _first_names([buffer.op_name or buffer.name for buffer in like], 1)
    if source is None:
        return _first_names([op_path(buffer.op_name) or buffer.name for buffer in like], 1)
    ops = _first_names(["".join(scope_path(buffer.op_name)[-1:]) for buffer in like], 3)
    where = printable(source.short, 40)
    return f"{ops} at {where}" if ops else where


def _first_names(names: list[str], most: int) -> str:
    return listed(list(dict.fromkeys(filter(None, names))), most, width=48)


def times_shape(count: int, shape: str) -> str:
    shape = "tuple table" if shape.startswith("(") else shape
    return shape if count == 1 else f"{count:,} × {shape}"


def space_name(color: int, backend: str | None) -> str:
    return memory_space(color, backend) or f"memory space {color}"
