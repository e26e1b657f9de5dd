"""Rebuilds a dump from an allow-list, so that anything never seen before is dropped rather than leaked.

It works on the parsed module, never on the text: only fields that the parser knows can reach the result.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from string import ascii_lowercase

from hloscope.frameworks.locator import is_library, is_own_call
from hloscope.frameworks.names import OP_PARAMETERS
from hloscope.frameworks.op_words import module_name_for, users_part
from hloscope.memory.trips import trip_count
from hloscope.model.assignment import Assignment, LiveRanges
from hloscope.model.attributes import Attributes
from hloscope.model.dump import Dump
from hloscope.model.hlo import Computation, Instruction, Module, Source
from hloscope.model.shapes import Shape
from hloscope.parse.attributes import attributes_of
from hloscope.sharing import allowed

_PART = re.compile(r"[^/();]+")
_WIDE_TYPES = ("f32", "f64", "s32", "s64", "u32", "u64")
_FIRST_STAND_IN = 2
"""Stand-ins for constants start here, since the compiler simplifies arithmetic with 0 and 1."""
_NARROW_STAND_INS = 5
"""Narrow types get stand-ins from 2 to 6, which fit even a signed 4-bit integer."""
_LISTED_NAME = re.compile(r"[^\s,{}%]+")
# mesh['data'=2,'model'=2]
_MESH_AXIS = re.compile(r"'[^']*'")


class Anonymiser:
    def __init__(self) -> None:
        self.names: dict[str, dict[str, str]] = {}
        """This maps each real name to its stand-in, under the kind of thing that it names."""
        self.dropped: set[str] = set()
        self._op_name, self._shape = cache(self._op_name), cache(self._shape)  # type: ignore[method-assign]

    def dump(self, dump: Dump, framework: str | None) -> Dump:
        name = module_name_for("f", framework)
        self.names["modules"] = {dump.name: name}
        before, after = (module and self._module(module, name) for module in (dump.unoptimised, dump.optimised))
        assignment = dump.assignment and self._assignment(dump.assignment)
        ranges = dump.live_ranges and self._ranges(dump.live_ranges)
        return Dump("", name, 0, dump.backend, before, after, assignment, ranges)

    def _alias(self, kind: str, real: str, prefix: str) -> str:
        """Returns a name's stand-in.

        It is spelled in letters, since trailing digits would pass for a framework's own counter.
        """
        known = self.names.setdefault(kind, {})
        if real not in known:
            number, letters = len(known), ""
            while not letters or number:
                number, digit = divmod(number, len(ascii_lowercase))
                letters = ascii_lowercase[digit] + letters
            known[real] = prefix + letters
        return known[real]

    def _instruction_name(self, name: str) -> str:
        known = self.names.setdefault("instructions", {})
        return known.setdefault(name, f"v.{len(known)}")

    def _module(self, module: Module, name: str) -> Module:
        shown = _dimension_sizes(module)  # the shapes show these numbers anyway
        computations = {}
        for computation in module.computations.values():
            alias = self._alias("computations", computation.name, "computation_")
            own = [self._instruction(module, i, alias, i.literal in shown) for i in computation.instructions.values()]
            by_name = {instruction.name: instruction for instruction in own}
            computations[alias] = Computation(alias, by_name, by_name[self._instruction_name(computation.root.name)])
        frames = {
            number: frame._replace(
                source=self._source(frame.source), function=self._alias("functions", frame.function, "function_")
            )
            for number, frame in module.frames.items()
        }
        entry_name = self.names["computations"][module.entry_name]
        return Module(name, attributes_of(self._attributes(module.attributes)), computations, entry_name, frames)

    def _instruction(self, module: Module, instruction: Instruction, computation: str, is_public: bool) -> Instruction:
        location, literal = instruction.location, instruction.literal
        trips = trip_count(module, instruction) if instruction.opcode == "while" else None
        attributes = self._attributes(instruction.attributes)
        if trips is not None:
            attributes.append(("backend_config", f'{{"known_trip_count":{{"n":"{trips}"}}}}'))
        if instruction.opcode == "constant":
            literal = self._literal(instruction, is_public)
        return Instruction(
            self._instruction_name(instruction.name),
            instruction.opcode,
            self._shape(instruction.shape),
            [
                self._instruction_name(n) + mark + path
                for n, mark, path in (o.partition("#") for o in instruction.operands)
            ],
            literal if instruction.opcode == "constant" or literal.isdecimal() else "",
            attributes_of(attributes),
            self._op_name(instruction.op_name),
            self._source(location) if isinstance(location, Source) else location,
            computation,
        )

    def _literal(self, constant: Instruction, is_public: bool) -> str:
        """Equal constants stay equal, and different ones different, so that the compiler treats them as before."""
        shape = constant.shape
        if shape.is_tuple:
            return _blank(shape)
        if shape.dimensions:
            return "{...}"
        if constant.literal in allowed.PLAIN_LITERALS or (is_public and shape.element_type[0] in "su"):
            return constant.literal
        known = self.names.setdefault("constants", {})
        number = int(known.setdefault(constant.literal, str(len(known) + _FIRST_STAND_IN)))
        text = str(number if shape.element_type in _WIDE_TYPES else _FIRST_STAND_IN + number % _NARROW_STAND_INS)
        return f"({text}, 0)" if shape.element_type.startswith("c") else text

    def _shape(self, shape: Shape) -> Shape:
        if shape.is_tuple:
            return replace(shape, elements=tuple(map(self._shape, shape.elements)))
        text = (
            shape.text if allowed.ELEMENT_TYPE.fullmatch(shape.element_type) else "u8[" + shape.text.partition("[")[2]
        )
        return replace(shape, text=text, layout=shape.layout if allowed.LAYOUT.fullmatch(shape.layout) else "")

    def _source(self, source: Source) -> Source:
        folder = "/hloscope/api/" if is_own_call(source.file) else "/site-packages/" if is_library(source.file) else ""
        return Source(self._alias("files", source.file, f"{folder}file_") + ".py", source.line)

    def _op_name(self, op_name: str) -> str:
        bare, had_parameters = OP_PARAMETERS.subn("", op_name)
        renamed = _PART.sub(lambda part: self._op_word(part[0]), bare)
        return f"{renamed}[parameters=]" if had_parameters else renamed

    def _op_word(self, word: str) -> str:
        chosen, added = users_part(word)
        return self._alias("scopes", chosen, "name_") + added if chosen else word

    def _attributes(self, attributes: Attributes) -> list[tuple[str, str]]:
        kept = []
        for key, value in attributes.pairs:
            value = re.sub(r"/\*index=\d+\*/", "", value)  # XLA numbers every fifth element of a long list
            if (safe := self._attribute(key, value)) is None:
                self.dropped.add(key)
            else:
                kept.append((key, safe))
        return kept

    def _attribute(self, key: str, value: str) -> str | None:
        """Returns a value that is safe to share, or None if the attribute must be dropped."""
        if key == "control-predecessors":
            return "{" + ", ".join(map(self._instruction_name, _LISTED_NAME.findall(value))) + "}"
        if key in allowed.CALLEE_KEYS:
            return self._callees(value)
        if key == "custom_call_target":
            is_public = allowed.LIBRARY_TARGET.fullmatch(value.strip('"'))
            return value if is_public else f'"{self._alias("kernels", value, "kernel_")}"'
        if key == "dim_labels":
            return value if allowed.DIMENSION_LABELS.fullmatch(value) else None
        if key == "epsilon":
            return "0.001"
        if key in allowed.PLAIN_KEYS and _is_plain(_MESH_AXIS.sub("", value)):
            return _MESH_AXIS.sub(lambda axis: f"'{self._alias('axes', axis[0], 'axis_')}'", value)
        return None

    def _callees(self, value: str) -> str:
        listed = ", ".join(self._alias("computations", name, "computation_") for name in _LISTED_NAME.findall(value))
        return f"{{{listed}}}" if value.startswith("{") else listed

    def _assignment(self, assignment: Assignment) -> Assignment:
        allocations = tuple(
            a._replace(
                values=tuple(
                    v._replace(instruction=self._instruction_name(v.instruction), shape=self._shape(v.shape))
                    for v in a.values
                )
            )
            for a in assignment.allocations
        )
        return Assignment(
            allocations, assignment.total_bytes, frozenset(map(self._instruction_name, sorted(assignment.thread_local)))
        )

    def _ranges(self, live_ranges: LiveRanges) -> LiveRanges:
        sequence = tuple(map(self._instruction_name, live_ranges.sequence))
        return LiveRanges(
            sequence, {(self._instruction_name(n), index): span for (n, index), span in live_ranges.ranges.items()}
        )


def _dimension_sizes(module: Module) -> set[str]:
    shapes = {i.shape for computation in module.computations.values() for i in computation.instructions.values()}
    return {str(size) for shape in shapes for array in shape.arrays() for size in array.dimensions}


def _is_plain(value: str) -> bool:
    """Tells whether a value holds only numbers, punctuation and XLA's own words."""
    has_plain_characters = re.fullmatch(r"[\w ,.:=<>(){}\[\]-]*", value, re.ASCII) is not None
    return has_plain_characters and allowed.VALUE_WORDS.issuperset(re.findall("[A-Za-z]+", value))


def _blank(shape: Shape) -> str:
    if shape.is_tuple:
        return f"({', '.join(map(_blank, shape.elements))})"
    return "{...}" if shape.dimensions else "false" if shape.element_type == "pred" else "0"
