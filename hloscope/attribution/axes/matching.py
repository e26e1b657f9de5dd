"""Matches the compiled program's buffers to the arrays of the unoptimised one, where each op is what the user wrote.

They are matched by what survives optimisation: the number of elements, the source line and the primitive. XLA merges
and transposes dimensions, and a fusion has the name of only one of its ops, so a buffer takes the most exact of these
keys that any array has. The `f32[8192,512]` of a cuBLAS call on line 7 is the `f32[8,1024,512]` of the product there.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection

from hloscope.attribution.axes.program import Array, Program
from hloscope.attribution.axes.trail import NEARBY, Trail
from hloscope.attribution.origins import Attribution
from hloscope.frameworks.names import op_family
from hloscope.memory.flow import Buffer
from hloscope.model.hlo import Source

_Key = tuple[int] | tuple[int, Source | str] | tuple[int, Source | str, str]


class Matcher:
    def __init__(self, attribution: Attribution) -> None:
        """Without the unoptimised module, the optimised one serves, in which fewer axes can be followed."""
        self._attribution, timeline = attribution, attribution.timeline
        compiled = timeline.schedule.module
        assert compiled
        self.program = Program(attribution.locator.unoptimised or compiled, timeline.schedule.framework)
        # The unoptimised shapes of a sharded program are those of all devices together.
        devices = 1 if self.program.module is compiled else compiled.partitions
        shares = [count for count in range(devices, 0, -1) if devices % count == 0]
        sizes = {elements_of(buffer) * count for buffer in timeline.sizeable for count in shares}
        self._keys: dict[Array, tuple[_Key, ...]] = {}
        self._arrays: dict[_Key, list[Array]] = {}
        for array in (array for op in self.program.ops for array in op.outputs if array.elements in sizes):
            self._keys[array] = _keys(array.elements, self.program.line(array.maker), array.maker.instruction.op_name)
            for key in self._keys[array]:
                self._arrays.setdefault(key, []).append(array)
        self._key_of: dict[Buffer, _Key | None] = {}
        for buffer in timeline.sizeable:
            source, name = attribution.source(buffer), attribution.op_name(buffer)
            by_share = [_keys(elements_of(buffer) * count, source, name) for count in shares]
            keys = (key for alike in zip(*by_share, strict=True) for key in alike if key in self._arrays)
            self._key_of[buffer] = None if buffer.is_workspace else next(keys, None)

    def array_of(self, buffer: Buffer) -> Array | None:
        """A buffer that XLA merged or padded has a size of its own, and stands for the largest array of its line."""
        key, shape, line = self._key_of.get(buffer), buffer.value.shape, self._attribution.source(buffer)

        def likeness(array: Array) -> tuple[int, ...]:
            is_computed = array.maker.instruction.opcode not in ("broadcast", "parameter")
            has_dimensions = sorted(array.shape.dimensions) == sorted(shape.dimensions)
            return is_computed, array.elements, array.shape.element_type == shape.element_type, has_dimensions

        if key:
            return max(self._arrays[key], key=likeness)
        on_line = (array for op in self.program.ops if line and self.program.line(op) == line for array in op.outputs)
        return max(on_line, key=likeness, default=None)

    def buffers_in_parts(self, trail: Trail, arrays: Collection[Array]) -> list[Buffer]:
        """Gives the buffers that shrink if the ops around these arrays work in parts.

        A line's other arrays of the same size, as in other layers, are taken to go the same way. They cannot if the
        line also makes something whole for these ops, as one layer does for the next when features are cut.
        """
        ops = {op for array in arrays for op in (array.maker, *array.readers) if op in trail.axes}
        whole = {array for op in ops for array in (*op.inputs, *op.outputs) if array not in trail.positions}
        votes: Counter[_Key] = Counter()
        for array in self._keys.keys() & whole.union(arrays):
            for key in self._keys[array]:
                votes[key] += 1 if trail.is_in_parts(array) else -1
        lines = {self.program.line(array.maker) for array in trail.nearby} - {None}
        least_bytes = trail.seed.shape.logical_bytes / NEARBY

        def is_in_parts(buffer: Buffer, key: _Key | None) -> bool:
            if key is None:  # XLA merged or padded it, or it is a library's workspace
                return buffer.size_bytes > least_bytes and self._attribution.source(buffer) in lines
            return votes[key] > 0 if len(key) > 1 else 2 * votes[key] > len(self._arrays[key])

        return [buffer for buffer, key in self._key_of.items() if is_in_parts(buffer, key)]


def elements_of(buffer: Buffer) -> int:
    return math.prod(buffer.value.shape.dimensions)


def _keys(elements: int, source: Source | None, op_name: str) -> tuple[_Key, ...]:
    """Gives the keys of a value, with the most exact first. Without source lines, the op's name takes their place."""
    return (elements, source or op_name, op_family(op_name)), (elements, source or op_name), (elements,)
