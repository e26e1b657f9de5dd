"""Turns instructions that compute into ops. Lowering spreads one op over several instructions: those are joined."""

from __future__ import annotations

from functools import cache
from math import prod

from hloscope.eager.ops import Array, Held, Op, Scope, arrays
from hloscope.frameworks.base import Framework, Kind
from hloscope.model.hlo import Instruction
from hloscope.model.shapes import Shape

_NEVER_STATIC = ("custom-call", "rng")


class Dispatcher:
    def __init__(self, framework: Framework, *, heaviest: bool) -> None:
        self.ops: list[Op] = []
        self.dynamic: dict[str, int] = {}
        """This maps the name of each op whose result's size depends on data to the bound on that size."""
        self.largest_bytes = 0
        self._framework, self._heaviest = framework, heaviest
        self._name_in_call = cache(framework.name_in_call)

    def dispatch(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        """Adds the instruction to the trace, as a new op or as part of an earlier one, and returns its result.

        Nearly every instruction comes through here, so the operands are read in one pass.
        """
        name = self._name_in_call(scope.prefix, instruction.op_name) if scope.prefix else instruction.op_name
        depth, is_static, may_join = 0, True, False
        for array in operands:
            if type(array) is list:
                return self.dispatch(instruction, arrays(operands), scope)
            if not array.is_static:
                is_static = False
            if producer := array.op:
                if producer.name == name:
                    may_join = True
                if producer.depth >= depth:
                    depth = producer.depth + 1
        op = None
        if self._framework.has_unique_op_names:  # then all instructions of one name are one op
            op = scope.ops_by_name.get(name)
        elif may_join:
            op = _continued_op(instruction, name, operands)
        if op:
            op.instruction = instruction
            op.inputs = [array for array in op.inputs + operands if array.op is not op]
            op.depth = max([op.depth] + [array.op.depth + 1 for array in op.inputs if array.op])
        else:
            site = instruction if instruction.location else scope.site(instruction)
            op = Op(instruction, site, name, scope.phase or self._framework.phase(name), operands, depth, scope.calls)
            self.ops.append(op)
            if self._framework.has_unique_op_names and name and self._framework.kind(name) is not Kind.BOUNDARY:
                scope.ops_by_name[name] = op
        return self.fresh(instruction.shape, op, is_static and instruction.opcode not in _NEVER_STATIC)

    def fresh(self, shape: Shape, op: Op | None = None, is_static: bool = False) -> Held:
        """Makes arrays of this shape, as outputs of `op`."""
        if shape.element_type == "tuple":
            return [self.fresh(part, op, is_static) for part in shape.elements]
        array = Array(shape, shape.logical_bytes, op, is_static)
        if op:
            op.outputs.append(array)
            if array.size_bytes > self.largest_bytes:
                self.largest_bytes = array.size_bytes
            if shape.dynamic:
                bounds = [shape.dimensions[position] for position in shape.dynamic]
                self.dynamic[op.name] = bounds[0]
                if not self._heaviest:  # the heaviest run fills each bound, and the cheapest uses one row
                    array.size_bytes //= prod(bounds) or 1
        return array


def _continued_op(instruction: Instruction, name: str, inputs: list[Array]) -> Op | None:
    """Returns the op that this instruction is a further part of, if any. Several such ops are merged into one.

    JAX lowers `logistic` to a chain and `select_n` to a tree, whose instructions share a name and a line.
    """
    joined = None
    for array in inputs:
        op = array.op
        if op is None or op.name != name or op is joined or not _continues(op, instruction):
            continue
        if joined is None:
            joined = op
        else:
            joined.inputs = joined.inputs + op.inputs
            joined.depth = max(joined.depth, op.depth)
            for output in op.outputs:
                output.op = joined
            joined.outputs += op.outputs
            op.outputs = []
    return joined


def _continues(op: Op, instruction: Instruction) -> bool:
    last = op.instruction
    if not op.name or last.location != instruction.location or last.computation != instruction.computation:
        return False
    # Two uses of `add` in a row share a name and a line too, but also their opcode.
    return last.opcode != instruction.opcode or not (len(op.outputs) == 1 or last.shape.is_tuple)
