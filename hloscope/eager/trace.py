"""Runs the unoptimised module symbolically, into the ops that eager mode would dispatch.

Calls are inlined, each conditional takes one branch, and a loop's body runs once, standing for every trip.
An opcode that eager mode treats specially has a rule in `Trace._rules`. Any other is dispatched as an op.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain

from hloscope.eager.branches import Branches
from hloscope.eager.dispatch import Dispatcher
from hloscope.eager.inlining import check_inlined_size
from hloscope.eager.loops import Trip, leave_loop, stack_of
from hloscope.eager.ops import Array, Held, Op, Scope, arrays, element
from hloscope.frameworks.base import BACKWARD_PASS, Framework, Phase
from hloscope.model.errors import FormatError
from hloscope.model.hlo import Instruction, Module, split_operand

Rule = Callable[[Instruction, list[Held], Scope], Held]
"""A rule gives an instruction's result from its operands."""

_NEED_NO_OPERANDS = frozenset({"parameter", "constant", "tuple", "call", "iota", "custom-call", "rng"})
"""Any other instruction without operands, such as `partition-id`, is a given, like an argument."""


class Trace:
    """One run of a module. Wherever the dump leaves a choice open, it takes the heaviest or else the cheapest."""

    def __init__(self, module: Module, framework: Framework, *, heaviest: bool) -> None:
        check_inlined_size(module)
        self._module, self._framework, self._heaviest = module, framework, heaviest
        self._branches = Branches(module, heaviest=heaviest)
        self._dispatcher = Dispatcher(framework, heaviest=heaviest)
        self._dispatch = self._dispatcher.dispatch
        self._rule_of = self._rules()
        self.ops = self._dispatcher.ops
        self.dynamic = self._dispatcher.dynamic
        self.dynamic_origins: list[Instruction] = []
        self.unknowns: set[str] = set()
        self.constants: dict[str, int] = {}
        self._has_views, self._hides_backward = False, framework.hides_transformations(module)
        self.stacks: list[Array] = []
        self.results = arrays(self._run(module.entry_name, Scope({})))
        if self._has_views:
            for array in chain(self.results, *(op.inputs for op in self.ops)):
                array.base = array.owner
        self.largest_bytes = self._dispatcher.largest_bytes
        if self.dynamic:
            self.unknowns.add("how much of a dynamic bound is used")

    @property
    def resident_bytes(self) -> int:
        """The arguments and constants are alive throughout."""
        return sum(i.shape.logical_bytes for i in self._module.parameters.values()) + sum(self.constants.values())

    @property
    def unmade_result_bytes(self) -> int:
        """A result that is one constant repeated takes memory, although no op of the trace makes it."""
        shapes = zip(self._module.entry.root.shape.arrays(), self.results, strict=False)
        return sum(shape.logical_bytes for shape, array in shapes if array.is_static and not array.op)

    def _rules(self) -> dict[str, Rule]:
        return {
            **dict.fromkeys(("bitcast", "copy", "add-dependency", "domain"), lambda _, operands, __: operands[0]),
            "tuple": lambda _, operands, __: operands,
            "get-tuple-element": lambda instruction, operands, _: element(operands[0], instruction.tuple_index),
            "opt-barrier": self._barrier,
            "parameter": self._parameter,
            "constant": self._constant,
            "broadcast": self._broadcast_or_reshape,
            "reshape": self._broadcast_or_reshape,
            "convert": self._convert,
            "custom-call": self._custom_call,
            "dynamic-slice": self._dynamic_slice,
            "dynamic-update-slice": self._write,
            "set-dimension-size": self._set_dimension_size,
            "call": self._call,
            "conditional": self._conditional,
            "while": self._loop,
        }

    def _run(self, name: str, scope: Scope) -> Held:
        computation = self._module.computations[name]
        results: dict[str, Held] = {}
        rules, dispatcher = self._rule_of, self._dispatcher
        for instruction in computation.instructions.values():
            opcode, operands = instruction.opcode, []
            for operand in instruction.operands:  # quicker than a comprehension, for so few
                if (held := results.get(operand)) is None:  # `a#1` is element 1 of the tuple `a`
                    whole, path = split_operand(operand)
                    held = reduce(element, path, results[whole])
                operands.append(held)
            if not operands and opcode not in _NEED_NO_OPERANDS:
                result = dispatcher.fresh(instruction.shape)
            elif opcode in rules:
                result = rules[opcode](instruction, operands, scope)
            else:
                result = dispatcher.dispatch(instruction, operands, scope)
            results[instruction.name] = result
        return results[computation.root.name]

    def _parameter(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        return scope.arguments.get(instruction.literal) or self._dispatcher.fresh(instruction.shape)

    def _constant(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        shape = instruction.shape
        self.constants[instruction.name] = shape.logical_bytes
        result = self._dispatcher.fresh(shape, is_static=True)
        if not shape.dimensions and not shape.is_tuple:
            result.literal = instruction.literal
        return result

    def _broadcast_or_reshape(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        if self._framework.is_free_in_eager_mode(instruction):
            return operands[0]
        if instruction.opcode == "reshape" and _is_a_trips_row(operands[0]):
            return operands[0]  # it drops the axis of trips, which eager mode never had
        return self._dispatch(instruction, operands, scope)

    def _convert(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        source = operands[0]
        is_same_type = isinstance(source, Array) and source.shape.element_type == instruction.shape.element_type
        if is_same_type and self._framework.skips_needless_casts:
            return source
        return self._dispatch(instruction, operands, scope)

    def _barrier(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        """Past an optimization barrier, an array is in the same memory, but no longer counts as the same value."""
        self._has_views = True
        return _nested_like(operands[0], (a.view(a.op, is_static=a.is_static) for a in arrays(operands[0])))

    def _custom_call(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        if operands and instruction.attributes.is_annotation:
            return operands[0]
        return self._dispatch(instruction, operands, scope)

    def _dynamic_slice(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        """The backward pass of an eager loop slices nothing. It reads the rows that the forward trips made or read."""
        whole = operands[0]
        if not isinstance(whole, Array):
            return self._dispatch(instruction, operands, scope)
        if whole.is_stack:
            return whole
        phase = scope.phase or self._framework.phase(instruction.op_name)
        if whole.rows and (phase is Phase.BACKWARD or self._hides_backward):
            return whole.rows
        row = self._dispatch(instruction, operands, scope)
        is_scanned = self._framework.scans_by_slicing and whole.op and whole.op.instruction.opcode == "while"
        if is_scanned and phase is Phase.FORWARD and row.shape.dimensions == (1, *whole.shape.dimensions[1:]):
            whole.rows = stack_of(row, whole, whole.size_bytes - row.size_bytes, row.op)
            self.stacks.append(whole.rows)
        return row

    def _write(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        """A function is lowered once for all its callers, so only the call tells where this write was asked for."""
        result = self._dispatch(instruction, operands, scope)
        if scope.call and scope.call.opcode == "call" and isinstance(result, Array) and result.op:
            result.op.site = scope.call
        return result

    def _set_dimension_size(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        if instruction.shape.dynamic:
            self.dynamic_origins.append(instruction)
        return operands[0]

    def _call(self, call: Instruction, operands: list[Held], scope: Scope) -> Held:
        if any(map(self._framework.lowers_one_op, call.callees())):
            return self._dispatch(call, operands, scope)
        return self._run_callee(call, 0, operands, scope)

    def _conditional(self, conditional: Instruction, operands: list[Held], scope: Scope) -> Held:
        self.unknowns.add("which branches run")
        branch = self._branches.choose(conditional, operands[0])
        return self._run_callee(conditional, branch, [element(operands, branch + 1)], scope)

    def _loop(self, loop: Instruction, operands: list[Held], scope: Scope) -> Held:
        """Runs one trip, which stands for one in the middle of the loop. loops.py adds what the others leave."""
        self._has_views = True
        condition, body = 0, 1
        first, shapes = arrays(operands[0]), list(loop.shape.arrays())
        if len(first) != len(shapes):
            raise FormatError(f"the state of {loop.name} does not have the loop's shape")
        name = self._framework.name_in_call(scope.prefix, loop.op_name)
        depth = max((array.op.depth + 1 for array in first if array.op), default=0)
        entry = Op(loop, scope.site(loop), name, scope.phase or self._framework.phase(name), [], depth, scope.calls)
        self.ops.append(entry)
        before = []
        for array, shape in zip(first, shapes, strict=True):
            if shape.dimensions:  # a scalar stays as it is, so that a counter is known to follow from constants
                size_bytes = array.size_bytes if array.shape.dimensions else shape.logical_bytes
                given, array = array, Array(shape, size_bytes, entry, is_static=False)
                array.is_stack, array.rows = given.is_stack, given.rows
            before.append(array)
        start, state = len(self.ops), _nested_like(operands[0], iter(before))
        after = self._run_callee(loop, body, [state], scope)
        if len(arrays(after)) != len(shapes):
            raise FormatError(f"the body of {loop.name} does not return the loop's shape")
        ops = self.ops[start:]
        phases = {op.phase for op in ops if op.name}
        if entry.phase is Phase.UNMARKED and phases and Phase.UNMARKED not in phases:  # older JAX marks only the body
            entry.is_backward = not phases.isdisjoint(BACKWARD_PASS)
            entry.phase = Phase.BACKWARD if entry.is_backward else Phase.FORWARD
        tests = arrays([self._run_callee(loop, condition, [held], scope) for held in (state, after)])
        del self.ops[start + len(ops) :]
        is_counted = all(array.is_static for array in tests)
        if is_counted and tests and (test := tests[0].op) and test.instruction.opcode == "compare":
            bound = test.inputs[-1].literal or ""  # a scan counts from zero up to this
            for op in ops if bound.isdecimal() and len(bound) < 20 else ():
                op.trips = min(op.trips * (int(bound) or 1), sys.maxsize)
        trip = Trip(entry, ops, first, before, arrays(after), is_counted)
        results, added = leave_loop(trip, self._module, self._framework, heaviest=self._heaviest)
        self.ops += added
        self.stacks += (stacks := [array for array in entry.outputs if array.newest])
        if stacks and not is_counted:
            self.unknowns.add("how many trips a loop makes")
        return _nested_like(after, iter(results))

    def _run_callee(self, caller: Instruction, position: int, arguments: list[Held], outer: Scope) -> Held:
        callees = caller.callees()
        if position >= len(callees):
            raise FormatError(f"{caller.name} does not name the computations that it calls")
        name = self._framework.name_in_call(outer.prefix, caller.op_name)
        phase = outer.phase or self._framework.phase(name)
        scope = Scope(
            {str(number): argument for number, argument in enumerate(arguments)},
            call=outer.site(caller),
            prefix=name if caller.opcode == "call" else outer.prefix,
            calls=(*outer.calls, caller.location),
            phase=phase if phase in (Phase.FORWARD, *BACKWARD_PASS) else None,
        )
        return self._run(callees[position], scope)


def _is_a_trips_row(held: Held) -> bool:
    if not isinstance(held, Array):
        return False
    return held.is_stack or bool(held.kept_in and held.op and held.op.instruction.opcode == "dynamic-slice")


def _nested_like(held: Held, flat: Iterator[Array]) -> Held:
    return [_nested_like(item, flat) for item in held] if isinstance(held, list) else next(flat)
