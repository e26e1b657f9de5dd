"""Python's variables hold arrays past their last use. The stack frames in a dump show which arrays those are.

An array lives until the call that it was passed to returns. If it was made on another line than the one that reads it,
it has a name, and lives until its own function returns or the name is bound again:

    def distance(x, y):
        offset = x - y               # named: lives until `distance` returns
        z = softmax(offset * 2)      # the product lives until `softmax` returns
        z = z + 1                    # the first z lives until this statement ends
        return z.sum()

A dump has no names, but it has columns. A statement whose expression begins in the same column as the one that made
the array, or before it as `z += 1` does, is taken to bind the same name again. So is a line that runs a second time.
Without frame tables nothing shows where a function ends, and a named array lives only until its reader's line has run.
"""

from __future__ import annotations

from collections import defaultdict, deque
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from hloscope.eager.ops import Array, Location, Op
from hloscope.model.hlo import Frame, Module, Source

_Place = tuple[tuple[Location, ...], Location]
"""An op's place is the locations of the calls that it was inlined from, and its own."""


class _Holder(NamedTuple):
    """Says which of the running frames holds an array. The outermost frame is at level 0."""

    level: int
    is_call: bool
    """A call lets go when that frame ends. Otherwise a statement holds it, while frames of the same line follow."""


def hold_variables(order: list[Op], module: Module, least_bytes: int) -> None:
    """Moves the last step of each array that a variable or an argument holds, if it has at least `least_bytes`."""
    stacks = _Stacks(module)
    held: dict[_Holder, dict[object, deque[Array]]] = defaultdict(lambda: defaultdict(deque))
    """The arrays of each holder are grouped by the line that made them."""

    def let_go(holders: list[_Holder], step: int) -> None:
        for holder in holders:
            for arrays in held.pop(holder).values():
                for array in arrays:
                    array.last = max(array.last, step)

    place: _Place = ((), None)
    for op in order:
        location = op.site.location
        if op.is_backward:
            if held:
                let_go(list(held), op.step - 1)
            continue
        if not location:
            continue
        if location != place[1] or op.calls is not place[0]:
            previous, place = place, (op.calls, location)
            if held:
                ended = stacks.ended(previous, place)
                let_go([holder for holder in held if holder >= ended], op.step - 1)
        for view in op.inputs:
            array = view.base
            if array.size_bytes < least_bytes or not (maker := array.op) or array.is_stack:
                continue
            if found := stacks.holder((maker.calls, maker.site.location), place, array.last > op.step):
                versions = held[found[0]][found[1]]
                while versions and versions[0] is not array and versions[0].last <= maker.step:
                    versions.popleft().last = maker.step  # the line has run again, and bound the name anew
                if not versions or versions[-1] is not array:
                    versions.append(array)
    let_go(list(held), len(order) - 1)


class _Stacks:
    """Compares the Python stacks of ops. A module has far fewer places than ops, so each answer is kept."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._first_column: dict[Source, int] = {}
        for frame in sorted(module.frames.values(), key=lambda frame: -frame.column):
            self._first_column[frame.source] = frame.column
        self._frames, self.ended, self.holder = cache(self._list), cache(self._ended), cache(self._holder)

    def _list(self, place: _Place) -> list[Frame]:
        frames = []
        for location in (*place[0], place[1]):
            frames += [Frame(location, "", 0)] if isinstance(location, Source) else self._module.stack(location)
        return frames

    def _parting(self, one: _Place, other: _Place) -> tuple[int, Frame | None, Frame | None]:
        """Returns the level at which two stacks part, and the frame that each has there."""
        pairs = zip_longest(self._frames(one), self._frames(other))
        return next(((at, a, b) for at, (a, b) in enumerate(pairs) if a != b), (len(self._frames(one)), None, None))

    def _ended(self, previous: _Place, place: _Place) -> _Holder:
        """Returns the first holder that ends between two ops. All that sort after it lie inside it, and end too."""
        level, left, entered = self._parting(previous, place)
        return _Holder(level, is_call=bool(left and entered and left.source == entered.source))

    def _holder(self, maker: _Place, reader: _Place, is_read_later: bool) -> tuple[_Holder, object] | None:
        """Returns what holds an array that is made in one place and read in another, and the line that made it."""
        if not maker[1]:
            return None
        level, made, read = self._parting(maker, reader)
        if read is None:
            # JAX leaves its own frames out, so its functions are one place. What they read twice must have a name.
            is_named = is_read_later and isinstance(reader[1], int)
            return (_Holder(level - 1, is_call=True), maker) if is_named else None
        if made is None or made.source == read.source:
            return _Holder(level, is_call=True), maker
        if level == 0 or made.function != read.function or self._first_column.get(read.source, 0) <= made.column:
            return _Holder(level, is_call=False), made.source
        return _Holder(level - 1, is_call=True), made.source
