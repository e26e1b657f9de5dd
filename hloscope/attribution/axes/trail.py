"""Follows an axis from one array to every op that can work along it, and finds which arrays can then exist in parts.

Take `softmax(q @ k.T) @ v`, and start from the scores. Their rows lead back to the rows of `q`, and on through the
softmax to the rows of the result. No op needs all rows at once, so one pass over them is enough, and no array between
`q` and the result is ever whole. The columns lead to the rows of `k` and `v`, but the softmax reduces over them twice
and reads each result again. That makes three passes, each of which computes the scores anew.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterator
from functools import cached_property

from hloscope.attribution.axes.program import Array, Loop, Op, Program
from hloscope.attribution.axes.rules import Axis, axes_of
from hloscope.frameworks.transformations import is_vmaps_own_test

NEARBY = 4
"""The values near the seed end at those that are this many times smaller, which can stay whole at little cost."""
_VIEWS = ("bitcast", "reshape", "while", "conditional")


class Trail:
    def __init__(self, program: Program, seed: Array, position: int) -> None:
        self.program, self.seed = program, seed
        self.positions = {seed: position}
        """This has every array that the axis runs through, and which of its dimensions that is."""
        self.axes: dict[Op, Axis] = {}
        """This has every op that can work on a part at a time."""
        self._in_parts: dict[Array, bool] = {}
        # The largest arrays go first, so that where two ways to an op disagree, the one that saves more decides.
        order = itertools.count()
        pending = [(0, next(order), seed)]
        while pending:
            array = heapq.heappop(pending)[2]
            for op in (array.maker, *array.readers):
                for other in () if op in self.axes else self._enter(op, array):
                    heapq.heappush(pending, (-other.elements, next(order), other))
        for loop in program.loops:
            if self._joins_parts_on_every_trip(loop):
                for carrier in loop.carriers:
                    self.axes.pop(carrier, None)

    def _enter(self, op: Op, array: Array) -> Iterator[Array]:
        """Notes the op's axis, if it has the array's, and gives the arrays that the axis newly leads to."""
        arrays, wanted = (*op.inputs, *op.outputs), (array, self.positions[array])
        for axis in axes_of(op):
            if wanted in zip(arrays, axis.inputs + axis.outputs, strict=True):
                break
        else:
            return
        self.axes[op] = axis
        for other, at in zip(arrays, axis.inputs + axis.outputs, strict=True):
            if at is not None and other not in self.positions:
                self.positions[other] = at
                # Unrelated ops share one array of zeros, and each can make its own part of it.
                if not _is_fill(other):
                    yield other

    def needs_all_parts(self, op: Op, array: Array) -> bool:
        """Tells whether the op must wait for the last part of an array that is made in parts, or summed over them."""
        maker = self.axes.get(array.maker)
        if maker is None or _is_fill(array):
            return False
        made_at, own = maker.outputs[array.maker.outputs.index(array)], self.axes.get(op)
        if made_at is None or own is None:
            return True
        return any(read is array and at != made_at for read, at in zip(op.inputs, own.inputs, strict=True))

    def is_in_parts(self, array: Array) -> bool:
        """Tells whether the array never has to exist whole, nor does any other view of the same memory."""
        if array not in self._in_parts:
            views, answer = {array}, True
            pending = [array]
            while pending and answer:
                view = pending.pop()
                is_made_in_parts = view in self.positions and view.maker in self.axes
                is_read_in_parts = all(op in self.axes and not self.needs_all_parts(op, view) for op in view.readers)
                answer = _is_fill(view) or (is_made_in_parts and is_read_in_parts and view not in self.program.results)
                for op in () if _is_fill(view) else (view.maker, *view.readers):
                    if op.instruction.opcode in _VIEWS:
                        pending += {*op.inputs, *op.outputs} - views
                        views.update(op.inputs, op.outputs)
            self._in_parts[array] = answer
        return self._in_parts[array]

    def consumers(self) -> Iterator[Op]:
        """Gives the ops that reduce over the axis, or that need it whole. What a library needs is unknown."""
        for array in self.positions:
            for op in () if _is_fill(array) else array.readers:
                axis = self.axes.get(op)
                is_consumer = set(axis.outputs) == {None} if axis else op.instruction.opcode != "custom-call"
                if is_consumer and not is_vmaps_own_test(self.program.name(op)):
                    yield op

    @cached_property
    def nearby(self) -> list[Array]:
        """Gives the arrays with the axis that the seed leads to without passing through a small or whole one."""
        found, seen = [self.seed], {self.seed}
        for array in found:
            is_passed = array is self.seed or (not _is_fill(array) and self.is_in_parts(array))
            for op in (array.maker, *array.readers) if is_passed else ():
                for other in (*op.inputs, *op.outputs) if op in self.axes else ():
                    if other not in seen and other in self.positions and NEARBY * other.elements > self.seed.elements:
                        seen.add(other)
                        found.append(other)
        return found

    @property
    def has_large_whole_values(self) -> bool:
        """Tells whether a temporary of about the seed's size has the axis, and yet must exist whole."""
        large = (array for array in self.positions if NEARBY * array.elements > self.seed.elements)
        inner = (a for a in large if a.maker.inputs and a not in self.program.results)
        return not all(map(self.is_in_parts, inner))

    @cached_property
    def nearby_names(self) -> set[str]:
        return {self.program.name(op) for array in self.nearby for op in (array.maker, *array.readers)}

    def passes(self, arrays: Collection[Array]) -> int:
        """Counts how often a loop must run over the axis to make and read these arrays in parts."""
        ops = {op for array in arrays if not _is_fill(array) for op in (array.maker, *array.readers) if op in self.axes}
        numbers = [op.number for op in ops]
        # An op's turn is the number of times that the way to it from these ops has to wait for all parts.
        turns: dict[Op, int] = {}
        for op in self.program.ops[min(numbers, default=0) : max(numbers, default=0) + 1]:
            after = [turns[read.maker] + self.needs_all_parts(op, read) for read in op.inputs if read.maker in turns]
            if after or op in ops:
                turns[op] = max(after, default=0)
        return len({turns[op] for op in ops})

    def _joins_parts_on_every_trip(self, loop: Loop) -> bool:
        """Tells whether a trip, or the loop's end, depends on all parts of the trip before. Then its state stays whole.

        A sum that is only added to, such as a weight's gradient, is no obstacle.
        """
        if self.axes.keys().isdisjoint(loop.carriers):
            return False
        carriers, inside = set(loop.carriers), self.program.ops[loop.numbers.start : loop.numbers.stop]
        made = (array for op in inside if op not in self.axes for array in op.outputs if not _is_fill(array))
        if not self.positions.keys().isdisjoint(made):
            return True  # each trip makes an array that has the axis all at once
        pending = [
            (op, False)
            for op in inside
            for array in op.inputs
            if array.maker.number in loop.numbers and self.needs_all_parts(op, array)
            if not is_vmaps_own_test(self.program.name(array.maker))
        ]
        seen = set(pending)
        for op, is_next_trip in pending:
            is_next_trip = is_next_trip or op in carriers
            if (is_next_trip and op in self.axes) or any(array in loop.test for array in op.outputs):
                return True
            later = {
                (reader, is_next_trip) for a in op.outputs for reader in a.readers if reader.number in loop.numbers
            }
            pending += later - seen
            seen |= later
        return False


def _is_fill(array: Array) -> bool:
    maker = array.maker
    return maker.instruction.opcode == "broadcast" and not any(read.shape.dimensions for read in maker.inputs)
