"""Runs the unoptimised module symbolically, into the ops that eager mode would dispatch.

Calls are inlined, each conditional takes one branch, and a loop's body runs once, standing for every trip.
An opcode that eager mode treats specially has a rule in `Trace._rules`. Any other is dispatched as an op.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from hloscope.eager.branches import Branches
from hloscope.eager.dispatch import Dispatcher
from hloscope.eager.inlining import check_inlined_size
from hloscope.eager.loops import Trip, stack_results, trips_of_selects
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
        self.trips: dict[Op, int] = {}
        """This says how often each select in a loop of the backward pass runs."""
        self.results = arrays(self._run(module.entry_name, Scope({})))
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
            "opt-barrier": lambda _, operands, __: _behind_barrier(operands[0]),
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
        if _is_stack(operands[0]) and instruction.opcode == "reshape" and scope.phase is Phase.BACKWARD:
            return operands[0]  # it drops the axis of trips, which eager mode never had
        return self._dispatch(instruction, operands, scope)

    def _convert(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        source = operands[0]
        is_same_type = isinstance(source, Array) and source.shape.element_type == instruction.shape.element_type
        if is_same_type and self._framework.skips_needless_casts:
            return source
        return self._dispatch(instruction, operands, scope)

    def _custom_call(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        if operands and instruction.attributes.is_annotation:
            return operands[0]
        return self._dispatch(instruction, operands, scope)

    def _dynamic_slice(self, instruction: Instruction, operands: list[Held], scope: Scope) -> Held:
        """Eager mode keeps each trip's value, and has no stack to slice."""
        if _is_stack(operands[0]):
            return operands[0]
        return self._dispatch(instruction, operands, scope)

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
        return self._run_callee(call, 0, operands, scope)

    def _conditional(self, conditional: Instruction, operands: list[Held], scope: Scope) -> Held:
        self.unknowns.add("which branches run")
        branch = self._branches.choose(conditional, operands[0])
        return self._run_callee(conditional, branch, [element(operands, branch + 1)], scope)

    def _loop(self, loop: Instruction, operands: list[Held], scope: Scope) -> Held:
        """Runs one trip, which stands for one in the middle of the loop, and sizes the stacks that all trips leave."""
        condition, body = 0, 1
        start, before = len(self.ops), operands[0]
        after = self._run_callee(loop, body, [before], scope)
        body_end = len(self.ops)
        tests = [self._run_callee(loop, condition, [state], scope) for state in (before, after)]
        del self.ops[body_end:]
        is_counted = all(array.is_static for array in arrays(tests))
        trip = Trip(scope.site(loop), set(self.ops[start:]), arrays(before), arrays(after), is_counted)
        stacks = stack_results(trip, self._module, self._framework, heaviest=self._heaviest)
        for select, count in trips_of_selects(trip).items():
            self.trips[select] = count * self.trips.get(select, 1)
        if stacks and not is_counted:
            self.unknowns.add("how many trips a loop makes")
        return after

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
            phase=phase if phase in (Phase.FORWARD, *BACKWARD_PASS) else None,
        )
        return self._run(callees[position], scope)


def _is_stack(held: Held) -> bool:
    return isinstance(held, Array) and held.is_stack


def _behind_barrier(held: Held) -> Held:
    if isinstance(held, list):
        return [_behind_barrier(item) for item in held]
    view = Array(held.shape, held.size_bytes, held.op, held.is_static)
    view.base, view.is_stack = held.base, held.is_stack
    return view
