"""An unoptimised module in a form that is easy to cut, and that XLA's own parser accepts after any cut."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from hloscope.eager.inlining import check_inlined_size
from hloscope.frameworks.identify import identify
from hloscope.model.attributes import Attributes
from hloscope.model.hlo import Computation, Instruction, Module, split_operand
from hloscope.model.shapes import Shape
from hloscope.parse.attributes import AttributeText, attributes_of
from hloscope.parse.printing import module_text, shape_text
from hloscope.parse.shapes import parse_shape
from hloscope.sharing.allowed import CALLEE_KEYS

Body = list[Instruction]
"""In a body, operands come before their readers, and the root comes last."""
_DROPPED_KEYS = ("sharding", "control-predecessors", "backend_config")
_MAX_INLINING = 100
"""Deeper calls stay calls, which keeps inlining within Python's recursion limit."""


@dataclass(frozen=True)
class Program:
    name: str
    bodies: Mapping[str, Body]
    """Callees come before their callers."""
    entry: str
    attributes: Attributes = AttributeText()

    @property
    def size(self) -> int:
        return sum(map(len, self.bodies.values()))

    def text(self) -> str:
        computations = {
            name: Computation(name, {i.name: i for i in body}, body[-1]) for name, body in self.bodies.items()
        }
        return module_text(Module(self.name, self.attributes, computations, self.entry, {}))

    def with_bodies(self, changed: Mapping[str, Body], entry: str | None = None) -> Program:
        """Returns the program with these bodies changed, and without whatever no result then needs."""
        program = _without_dead_code(Program(self.name, {**self.bodies, **changed}, entry or self.entry))
        while (narrower := _without_dead_code(_narrowed(program))).size < program.size:
            program = narrower
        return narrower


def make(
    name: str, opcode: str, shape: Shape, operands: Iterable[str] = (), literal: str = "", **attributes: object
) -> Instruction:
    text = attributes_of((key, str(value)) for key, value in attributes.items())
    return Instruction(name, opcode, shape, list(operands), literal, text, op_name="", location=None, computation="")


def tuple_of(name: str, elements: Iterable[Instruction]) -> Instruction:
    parts = list(elements)
    return make(
        name, "tuple", parse_shape(f"({', '.join(shape_text(i.shape) for i in parts)})"), (i.name for i in parts)
    )


def zeros_like(instruction: Instruction) -> Body:
    shape = instruction.shape
    if shape.is_tuple:
        parts = [zeros_like(make(f"{instruction.name}.{at}", "", part)) for at, part in enumerate(shape.elements)]
        return [*itertools.chain(*parts), tuple_of(instruction.name, (part[-1] for part in parts))]
    if shape.element_type == "token":
        return [make(instruction.name, "after-all", shape)]
    literal = {"pred": "false", "c64": "(0, 0)", "c128": "(0, 0)"}.get(shape.element_type, "0")
    zero = make(f"{instruction.name}.zero", "constant", parse_shape(f"{shape.element_type}[]"), literal=literal)
    return [zero, make(instruction.name, "broadcast", shape, [zero.name], dimensions="{}")]


def called_by(instruction: Instruction) -> tuple[str, ...]:
    """Names every computation that an instruction calls, even one that gets no steps, such as a scatter's."""
    return _called_in(instruction.attributes)


@lru_cache(maxsize=4096)  # asked of every instruction after every cut
def _called_in(attributes: Attributes) -> tuple[str, ...]:
    values = (value for key, value in attributes.pairs if key in CALLEE_KEYS)
    return tuple(name for value in values for name in re.findall(r"[^\s,{}]+", value))


def from_module(module: Module) -> Program:
    """Makes a program from an anonymised module.

    Calls are inlined, hidden tuple elements are spelled out, and sharding is dropped.
    """
    check_inlined_size(module)
    numbers = itertools.count()
    bodies = {}
    for name in module.computations:
        body: Body = []
        root = _inline(module, name, None, body, numbers, 0)
        bodies[name] = body if body[-1] is root else [*(i for i in body if i is not root), root]
    header = attributes_of(p for p in module.attributes.pairs if p[0] in ("input_output_alias", "buffer_donor"))
    tidy = _without_dead_code(Program(module.name, bodies, module.entry_name), keep_arguments=True)
    return Program(module.name, tidy.bodies, tidy.entry, header)


def _inline(
    module: Module,
    name: str,
    call: tuple[Instruction, list[Instruction]] | None,
    body: Body,
    numbers: Iterable[int],
    depth: int,
) -> Instruction:
    def add(instruction: Instruction) -> Instruction:
        body.append(instruction._replace(name=f"{instruction.opcode}.{next(iter(numbers))}"))
        return body[-1]

    def resolve(operand: str) -> Instruction:
        if operand not in known:
            outer, _, index = operand.rpartition("#")
            whole = resolve(outer)
            shape = whole.shape.at(split_operand(f"#{index}")[1]) or whole.shape
            known[operand] = add(make("", "get-tuple-element", shape, [whole.name], index=index))
        return known[operand]

    known: dict[str, Instruction] = {}
    computation, framework = module.computations[name], identify(module)
    for instruction in computation.instructions.values():
        operands = list(map(resolve, instruction.operands))
        op_name = framework.name_in_call(call[0].op_name if call else "", instruction.op_name)
        # What ties it to one device, or to the original's tables, is dropped.
        kept = attributes_of(pair for pair in instruction.attributes.pairs if pair[0] not in _DROPPED_KEYS)
        own = instruction._replace(operands=[o.name for o in operands], op_name=op_name, attributes=kept, location=None)
        if call and instruction.opcode == "parameter":
            known[instruction.name] = call[1][int(instruction.literal)]
        elif instruction.opcode == "call" and depth < _MAX_INLINING:
            known[instruction.name] = _inline(
                module, instruction.callees()[0], (own, operands), body, numbers, depth + 1
            )
        elif operands and instruction.opcode == "custom-call" and instruction.attributes.is_annotation:
            known[instruction.name] = operands[0]
        else:
            known[instruction.name] = add(own)
    return known[computation.root.name]


def bypassed(body: Body, stand_ins: Mapping[str, str]) -> Body:
    """Removes the instructions that have a stand-in, and makes their readers read that instead."""

    def final(name: str) -> str:
        while name in stand_ins:
            name = stand_ins[name]
        return name

    kept = [i._replace(operands=list(map(final, i.operands))) for i in body if i.name not in stand_ins]
    root = next(instruction for instruction in kept if instruction.name == final(body[-1].name))
    return [*(instruction for instruction in kept if instruction is not root), root]


def _without_dead_code(program: Program, *, keep_arguments: bool = False) -> Program:
    bodies: dict[str, Body] = {}
    wanted = {program.entry}
    for name, body in reversed(list(program.bodies.items())):
        if name not in wanted:
            continue
        if name == program.entry and not keep_arguments:
            kept, numbers = _needed(_simplified(body), keep_parameters=False), itertools.count()
            bodies[name] = [i._replace(literal=str(next(numbers))) if i.opcode == "parameter" else i for i in kept]
        else:
            bodies[name] = _needed(_simplified(body), keep_parameters=True)
        for instruction in bodies[name]:
            wanted.update(called_by(instruction))
    return Program(program.name, dict(reversed(bodies.items())), program.entry)


def _needed(body: Body, *, keep_parameters: bool) -> Body:
    needed = {body[-1].name}
    kept: Body = []
    for instruction in reversed(body):
        if instruction.name in needed or not kept or (keep_parameters and instruction.opcode == "parameter"):
            needed.update(instruction.operands)
            kept.append(instruction)
    return kept[::-1]


def _simplified(body: Body) -> Body:
    """Drops the ops that only rename a value, and keeps each constant and tuple element once."""
    by_name = {instruction.name: instruction for instruction in body}
    stand_ins: dict[str, str] = {}
    first: dict[object, str] = {}
    for instruction in body[:-1]:
        operands = [stand_ins.get(name, name) for name in instruction.operands]
        same = instruction.name
        opcode, dimensions = instruction.opcode, instruction.shape.dimensions
        if operands and (original := _renamed_value(instruction, by_name[operands[0]])):
            same = stand_ins.get(original, original)
        elif opcode in ("get-tuple-element", "broadcast") or (opcode == "constant" and not dimensions):
            key = (opcode, instruction.shape.text, instruction.literal, instruction.attributes, *operands)
            same = first.setdefault(key, same)
        if same != instruction.name:
            stand_ins[instruction.name] = same
    return bypassed(body, stand_ins)


def _renamed_value(instruction: Instruction, operand: Instruction) -> str | None:
    """Returns the value that the instruction merely hands on, if it does."""
    if instruction.opcode == "get-tuple-element" and operand.opcode == "tuple":
        return operand.operands[instruction.tuple_index]
    if operand.shape.text != instruction.shape.text:
        return None
    in_order = tuple(range(len(instruction.shape.dimensions)))
    is_identity = instruction.opcode in ("transpose", "broadcast") and instruction.attributes.dimensions == in_order
    return operand.name if is_identity or instruction.opcode in ("reshape", "convert", "copy") else None


def _narrowed(program: Program) -> Program:
    """The entry's conditionals lose the results that nothing reads, and the operands that a branch does not read."""
    bodies = dict(program.bodies)
    callers = Counter(name for body in bodies.values() for instruction in body for name in called_by(instruction))
    for conditional in program.bodies[program.entry]:
        if conditional.opcode == "conditional" and all(callers[branch] == 1 for branch in conditional.callees()):
            bodies |= _without_unread_results(bodies, program.entry, conditional.name)
            bodies |= _without_unread_operands(bodies, program.entry, conditional.name)
    return Program(program.name, bodies, program.entry)


def _without_unread_results(bodies: Mapping[str, Body], entry: str, name: str) -> dict[str, Body]:
    conditional = next(instruction for instruction in bodies[entry] if instruction.name == name)
    branches, read = conditional.callees(), _read_elements(bodies[entry], conditional)
    if not read or any(bodies[branch][-1].opcode != "tuple" for branch in branches):
        return {}
    changed = {}
    for branch in branches:
        *body, root = bodies[branch]
        changed[branch] = [*body, _part_of_tuple(root.name, body, root, read)]
    changed[entry] = _renumbered(bodies[entry], conditional._replace(shape=changed[branches[0]][-1].shape), read)
    return changed


def _without_unread_operands(bodies: Mapping[str, Body], entry: str, name: str) -> dict[str, Body]:
    body = bodies[entry]
    names = [instruction.name for instruction in body]
    position = names.index(name)
    conditional = body[position]
    changed, tuples, operands = {}, [], list(conditional.operands)
    for at, branch in enumerate(conditional.callees(), 1):  # operand 0 chooses the branch
        parameter = next(instruction for instruction in bodies[branch] if instruction.opcode == "parameter")
        given, read = body[names.index(operands[at])], _read_elements(bodies[branch], parameter)
        if read is not None and given.opcode == "tuple" and len(read) < len(given.operands):
            smaller = _part_of_tuple(f"{name}.operands.{at}.{len(read)}", body, given, read)
            tuples.append(smaller)
            operands[at] = smaller.name
            changed[branch] = _renumbered(bodies[branch], parameter._replace(shape=smaller.shape), read)
    changed[entry] = [*body[:position], *tuples, conditional._replace(operands=operands), *body[position + 1 :]]
    return changed


def _part_of_tuple(name: str, body: Body, whole: Instruction, kept: Iterable[int]) -> Instruction:
    by_name = {instruction.name: instruction for instruction in body}
    return tuple_of(name, (by_name[whole.operands[at]] for at in kept))


def _read_elements(body: Body, whole: Instruction) -> list[int] | None:
    """Returns the positions of a tuple's elements that the body reads, or None if the tuple is also used whole."""
    readers = [instruction for instruction in body if whole.name in instruction.operands]
    if not whole.shape.is_tuple or body[-1].name == whole.name or any(r.opcode != "get-tuple-element" for r in readers):
        return None
    return sorted({reader.tuple_index for reader in readers})


def _renumbered(body: Body, whole: Instruction, kept: Collection[int]) -> Body:
    position = {old: new for new, old in enumerate(kept)}
    changed = []
    for instruction in body:
        if instruction.name == whole.name:
            changed.append(whole)
        elif whole.name in instruction.operands:
            index = str(position[instruction.tuple_index])
            changed.append(instruction._replace(attributes=attributes_of([("index", index)])))
        else:
            changed.append(instruction)
    return changed
