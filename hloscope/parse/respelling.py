"""Small changes to HLO text on its way to and from another XLA. Everything else stays as it was printed."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hloscope.model.hlo import Instruction, Module, split_operand
from hloscope.parse.printing import shape_text

# %body.3 (p: f32[]) -> f32[] {
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([^\s(]+) .*\{$")
#   ROOT %add.4 = s32[] add(%arg_tuple.2#2, %add.3)
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(\S+) = ")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_ELEMENT = re.compile(rf"{_QUOTED}|(?<=[(\s/])%?([^\s,%#()/]+(?:#\d+)+)")
# metadata={op_type="AddV2" op_name="dense/add"
_TYPED_OP = re.compile(rf"metadata=\{{op_type=({_QUOTED}) op_name=({_QUOTED})")
_UNTYPED_OP = re.compile(rf"metadata=\{{op_name=({_QUOTED})")
# compare(%a, %b), direction=LT, order=TOTAL
_TOTAL_ORDER = re.compile(r"(, direction=[A-Z]{2}), order=TOTAL\b")
_MODULE_NAME = re.compile(r"^HloModule [^\s,]+", re.MULTILINE)


def in_older_spelling(text: str, module: Module) -> str:
    """Respells HLO so that JAX 0.10's parser takes it, as later ones do too. `module` is `text`, parsed."""
    text = _TOTAL_ORDER.sub(r"\1, type=TOTALORDER", text)
    if "#" not in text:
        return text
    lines: list[str] = []
    instructions: Mapping[str, Instruction] = {}
    spelled: set[str] = set()

    def spell(operand: str) -> str:
        name = operand.replace("#", ".element.")
        if "#" in operand and operand not in spelled:
            spelled.add(operand)
            outer, _, index = operand.rpartition("#")
            whole, path = split_operand(operand)
            shape = instructions[whole].shape.at(path) or instructions[whole].shape
            lines.append(f"  %{name} = {shape_text(shape)} get-tuple-element(%{spell(outer)}), index={index}")
        return name

    for line in text.split("\n"):
        if (found := _COMPUTATION.match(line)) and found[1] in module.computations:
            instructions = module.computations[found[1]].instructions
            spelled.clear()
        elif "#" in line and (found := _INSTRUCTION.match(line)) and found[1] in instructions:
            names = {o: f"%{spell(o)}" for o in instructions[found[1]].operands if split_operand(o)[0] in instructions}
            line = _with_operands(line, names)
        lines.append(line)
    return "\n".join(lines)


def _with_operands(line: str, names: Mapping[str, str]) -> str:
    return _ELEMENT.sub(lambda found: names.get(found[1], found[0]), line)


def with_op_types(text: str, original: str) -> str:
    """TensorFlow's op types are lost in StableHLO. Op names are not, so they tell which type goes where."""
    types = {name: op_type for op_type, name in _TYPED_OP.findall(original)}

    def typed(found: re.Match[str]) -> str:
        return f"metadata={{op_type={types[found[1]]} op_name={found[1]}" if found[1] in types else found[0]

    return _UNTYPED_OP.sub(typed, text) if types else text


def with_name(text: str, name: str) -> str:
    return _MODULE_NAME.sub(lambda _: f"HloModule {name}", text, count=1)
