"""HLO text, before or after optimisation.

Computations are indexed at once and parsed on first use. Unknown opcodes and attributes pass through.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from sys import intern
from typing import TypeVar

from hloscope.model.errors import FormatError
from hloscope.model.hlo import Computation, Frame, Instruction, LazyComputations, Module, Source
from hloscope.model.shapes import Shape
from hloscope.parse.attributes import AttributeText
from hloscope.parse.shapes import parse_shape

# HloModule jit_step, is_scheduled=true, entry_computation_layout={...}
HEADER = re.compile(r"\s*HloModule ([^\s,]+)(.*)")
# ENTRY %main.5 (x.5: f32[8]) -> f32[8] {
_OPENING = re.compile(r"\n(ENTRY )?%?([^\s(){}]+)(?: \(.*| )\{\n")
_CLOSING = re.compile(r"\n\}")  # twice as quick as str.find
#   ROOT %add.1 = f32[8]{0} add(%x, %y#1), metadata={op_name="jit(f)/add" stack_frame_id=2}
_INSTRUCTION = re.compile(r" +(ROOT )?%?(\S+) = (b?\(.*?\)|\S+) ([a-z][\w-]*)\(([^()]*)(.)")
# op_type="Add" op_name="cond/add" source_file="/app/a.py" source_line=7}
_STRING = r'"([^"\\]*(?:\\.[^"\\]*)*)"'
_METADATA = re.compile(r'[^"}]*(?:"[^"\\]*(?:\\.[^"\\]*)*"[^"{}]*|\{[^{}]*\}[^"{}]*)*\}')
_OP_NAME = re.compile("op_name=" + _STRING)
_FILE_AND_LINE = re.compile("source_file=" + _STRING + r" source_line=(\d{1,10})")
_FRAME_ID = re.compile(r"stack_frame_id=(\d{1,10})(?: |$)")
# Nearly every line is this plain, and one match for all of it takes half the time. `_unusual_line` reads the others.
# A class that excludes one character, such as [^"], is matched several times as fast as any other.
# `(?:x|)` is matched more quickly than `(?:x)?`, and so is a dot that need not look for the end of the line.
_USUAL_LINE = re.compile(
    r"  (ROOT |)%?([^ ]+) = ((?:\([^)]*\)|)[^(]*)\(([^()/\[]*)\)"
    r"((?:,(?! metadata=\{)[^,]*)*)"
    r'(?:, metadata=\{(?:op_type="\w*" |)(?:op_name="([^"]*)(?<!\\)" ?|)'
    r'(?:deduplicated_name="[^"]*" ?|)(?:scheduling_name="[^"]*" ?|)'
    r'(stack_frame_id=\d+|source_file="[^"]*"[^"{}]*|)\}(.*)|)',
    re.DOTALL,
)
_SHAPE_AND_OPCODE = re.compile(r"(\([^()]*\)|[^ (][^ ]*) ([a-z][a-z0-9-]*)")
# Comments, and the shapes that some printers put before each operand.
_OPERAND_NOISE = re.compile(r"/\*[^*]*\*/|\b\w+\[[^\]]*\](?:\{[^}]*\})?|[()]")
_OPERAND = re.compile(r"[^\s,%#]+(?:#\d{1,9})*")
_PARENTHESIS = re.compile(r"[()]")
# 1 "/app/train.py"
_NAME_ROW = re.compile(r"^(\d{1,10}) " + _STRING, re.M)
# 2 {file_name_id=2 function_name_id=2 line=50 end_line=50 column=15 end_column=83}
_LOCATION_ROW = re.compile(
    r"^(\d{1,10}) \{file_name_id=(\d{1,10}) function_name_id=(\d{1,10}) line=(\d{1,10})"
    r"(?: end_line=\d+)?(?: column=(\d{1,10}))?",
    re.M,
)
# 3 {file_location_id=3 parent_frame_id=3}
_FRAME_ROW = re.compile(r"^(\d{1,10}) \{file_location_id=(\d{1,10}) parent_frame_id=(\d{1,10})", re.M)
_Reading = TypeVar("_Reading")
_HAVE_LITERALS = ("constant", "parameter")
_new_tuple = tuple.__new__
"""Makes a named tuple in half the time that its own constructor takes."""


def parse_module(text: str, origin: str = "HLO text") -> Module:
    """Indexes a module's computations. `origin` names the file in errors, also in those that arise in later parsing."""
    header = HEADER.match(text)
    if header is None:
        raise FormatError(f"{origin}: expected HLO text, which starts with 'HloModule', found {text[:40]!r}")
    spans: dict[str, tuple[int, int]] = {}
    entry_name, tables_end, position = None, 0, header.end()
    while opening := _OPENING.search(text, position):
        closing = _CLOSING.search(text, opening.end() - 1)
        if closing is None:
            raise FormatError(f"{origin}: cut short inside computation {opening[2]}")
        spans[opening[2]] = (opening.end(), closing.start())
        tables_end = tables_end or opening.start()
        entry_name = opening[2] if opening[1] else entry_name
        position = closing.end()
    if entry_name is None:
        raise FormatError(f"{origin}: cut short before the ENTRY computation")
    frames = _frames(text[header.end() : tables_end])
    return Module(header[1], AttributeText(header[2]), _Computations(text, spans, origin), entry_name, frames)


def unescape(text: str) -> str:
    """Undoes C escapes. XLA writes each byte of a non-ASCII character as an octal escape."""
    if "\\" not in text:
        return text
    if "\\" not in (unquoted := text.replace("\\'", "'")):  # params[\'up\'], in every argument's name
        return unquoted
    valid = re.sub(r"\\([0-3][0-7]{2}|x[0-9a-fA-F]{2}|[nrt'\"\\])|\\", lambda m: m[0] if m[1] else "\\\\", text)
    return codecs.escape_decode(valid.encode(errors="replace"))[0].decode(errors="replace")


class _Readings(dict[str, _Reading]):
    """Reads each distinct text once, so that equal texts share one object. It is quicker than `functools.cache`."""

    def __init__(self, read: Callable[[str], _Reading]) -> None:
        self._read = read

    def __missing__(self, text: str) -> _Reading:
        self[text] = reading = self._read(text)
        return reading


class _Computations(LazyComputations):
    def __init__(self, text: str, spans: dict[str, tuple[int, int]], origin: str) -> None:
        self._text, self._spans, self._origin = text, spans, origin
        self._parsed: dict[str, Computation] = {}
        self._roots: dict[str, Instruction | None] = {}
        self._kinds, self._attributes = _Readings(_shape_and_opcode), _Readings(AttributeText)
        self._op_names, self._locations = _Readings(unescape), _Readings(_location)

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)

    def __contains__(self, name: object) -> bool:
        return name in self._spans

    def __getitem__(self, name: str) -> Computation:
        if name not in self._parsed:
            if name not in self._spans:
                raise FormatError(f"{self._origin}: computation {name} is called but missing, so the file is damaged")
            self._parsed[name] = self._parse(name)
        return self._parsed[name]

    def output(self, name: str, position: int) -> Instruction | None:
        """Reads only the two lines that it needs, if they are printed as usual."""
        if name not in self._roots:
            self._roots[name] = None if name in self._parsed else self._line(name, "ROOT ")
        root = self._roots[name]
        if root is None or root.opcode != "tuple" or position >= len(root.operands):
            return self[name].output(position)
        return self._line(name, f"%{root.operands[position]} = ") or self[name].output(position)

    def _line(self, computation: str, beginning: str) -> Instruction | None:
        start, end = self._spans.get(computation, (1, 0))
        at = self._text.rfind(f"\n  {beginning}", start - 1, end) + 1
        try:
            return self._read(at, self._text.find("\n", at), computation)[1] if at else None
        except FormatError:  # parsing the whole computation says where
            return None

    def _parse(self, computation: str) -> Computation:
        """Lines are matched where they lie, since an entry computation is megabytes to copy."""
        first, last_end = self._spans[computation]
        instructions: dict[str, Instruction] = {}
        text, root, end = self._text, None, first - 1
        while end < last_end:
            start, end = end + 1, text.find("\n", end + 1)
            try:
                is_root, instruction = self._read(start, end, computation)
                if instruction is None:
                    continue
                for operand in instruction.operands:
                    if operand not in instructions and not (
                        operand.partition("#")[0] in instructions and _OPERAND.fullmatch(operand)
                    ):
                        raise FormatError(f"{instruction.name} uses {operand[:60]}, which is not defined above it")
            except FormatError as error:
                line_number = text.count("\n", 0, start) + 1
                raise FormatError(f"{self._origin}, line {line_number}: {error}") from None
            instructions[instruction.name] = last = instruction
            if is_root:
                root = instruction
        if not instructions:
            raise FormatError(f"{self._origin}: computation {computation} is empty, so the file is damaged")
        return Computation(computation, instructions, root or last)

    def _read(self, start: int, end: int, computation: str) -> tuple[str, Instruction | None]:
        """Returns whether a line is the root, and its instruction. A blank line or a comment has none."""
        found = _USUAL_LINE.fullmatch(self._text, start, end)
        if found is None:
            return _unusual_line(self._text[start:end], computation)
        is_root, name, kind, inside, attributes, op_name, place, config = found.groups("")
        shape, opcode = self._kinds[kind]
        if shape is None:
            return _unusual_line(self._text[start:end], computation)
        if opcode in _HAVE_LITERALS or not inside:
            operands, literal = [], inside
        else:
            operands, literal = inside.replace("%", "").split(", "), ""
        text = _new_tuple(AttributeText, (attributes, config)) if config else self._attributes[attributes]
        op_name, location = self._op_names[op_name], self._locations[place]
        fields = (name, opcode, shape, operands, literal, text, op_name, location, computation)
        return is_root, _new_tuple(Instruction, fields)


def _shape_and_opcode(text: str) -> tuple[Shape | None, str]:
    found = _SHAPE_AND_OPCODE.fullmatch(text)
    return (parse_shape(found[1]), intern(found[2])) if found else (None, "")


def _unusual_line(line: str, computation: str) -> tuple[str, Instruction | None]:
    if not line.strip() or line.lstrip().startswith("//"):
        return "", None
    found = _INSTRUCTION.match(line)
    if found is None:
        raise FormatError(f"expected an instruction, found {line.strip()[:60]!r}")
    is_root, name, shape, opcode, inside, closing = found.groups("")
    after = found.end()
    if closing != ")":
        after = _past_closing(line, found.start(5))
        inside = line[found.start(5) : after - 1]
    is_literal = opcode in _HAVE_LITERALS
    operands = [] if is_literal else _OPERAND.findall(_OPERAND_NOISE.sub("", inside))
    attributes, _, tail = line[after:].partition(", metadata={")
    literal = inside if is_literal else ""
    op_name, location, config = _metadata(tail)
    fields = (name, opcode, parse_shape(shape), operands, literal, AttributeText(attributes, config))
    return is_root, Instruction(*fields, op_name, location, computation)


def _past_closing(line: str, start: int) -> int:
    depth = 1
    for found in _PARENTHESIS.finditer(line, start):
        depth += 1 if found[0] == "(" else -1
        if depth == 0:
            return found.end()
    raise FormatError("an operand list is not closed")


def _metadata(tail: str) -> tuple[str, int | Source | None, str]:
    found = _METADATA.match(tail)
    if found is None:
        return "", None, tail
    fields = found[0]
    op_name = _OP_NAME.search(fields)
    return unescape(op_name[1]) if op_name else "", _location(fields[:-1]), tail[found.end() :]


def _location(fields: str) -> int | Source | None:
    if frame := _FRAME_ID.search(fields):
        return int(frame[1])
    inline = _FILE_AND_LINE.search(fields)
    return Source(unescape(inline[1]), int(inline[2])) if inline else None


def _frames(tables: str) -> dict[int, Frame]:
    file_rows, _, rest = tables.partition("\nFunctionNames\n")
    files = {number: unescape(name) for number, name in _NAME_ROW.findall(file_rows)}
    functions = {number: unescape(name) for number, name in _NAME_ROW.findall(rest)}
    locations = {
        number: (Source(files[file], int(line)), functions.get(function, ""), int(column or 0))
        for number, file, function, line, column in _LOCATION_ROW.findall(rest)
        if file in files
    }
    rows = [(int(number), location, int(parent)) for number, location, parent in _FRAME_ROW.findall(tables)]
    # The text prints a parent's id plus 1, so that the first frame names itself. A 0 would show true ids.
    shift = 0 if any(parent == 0 for _, _, parent in rows) else 1
    frames = {}
    for number, location, parent in rows:
        if location in locations:
            source, function, column = locations[location]
            frames[number] = Frame(source, function, parent - shift if parent - shift < number else 0, column)
    return frames
