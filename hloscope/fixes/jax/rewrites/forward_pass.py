"""The forward pass of a block, as the row in which `memory.cutting` looks for the ends of segments."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import cached_property

from hloscope.fixes.jax.ir.program import Block, Op, Value
from hloscope.frameworks.layer_names import is_layer_call
from hloscope.frameworks.locator import is_library
from hloscope.memory.cutting import ForwardRow

_NEGLIGIBLE_SHARE = 1e-4
"""Values with less of the saved bytes cannot move a cut, and leaving them out makes the search quick."""


@dataclass(frozen=True)
class ForwardPass:
    block: Block

    @cached_property
    def late(self) -> set[Op]:
        """These ops are the backward pass, and whatever is made from its results."""
        found: set[Op] = set()
        for op in self.block.ops:
            if op.site.is_backward or any(self.block.makers.get(value) in found for value in op.inputs):
                found.add(op)
        return found

    @cached_property
    def ops(self) -> list[Op]:
        return [op for op in self.block.ops if op not in self.late]

    @cached_property
    def made_at(self) -> dict[Value, int]:
        return {value: at for at, op in enumerate(self.ops) for value in op.outputs}

    @cached_property
    def last_read_at(self) -> dict[Value, int]:
        """Says where the forward pass last reads each value. An output of the block is read at the end."""
        read = {value: at for at, op in enumerate(self.ops) for value in op.inputs}
        read |= dict.fromkeys(self.block.outputs, len(self.ops))
        return {value: read.get(value, at) for value, at in self.made_at.items()}

    @cached_property
    def saved(self) -> list[Value]:
        readers = self.block.readers
        return [value for value in self.made_at if any(op.site.is_backward for op in readers.get(value, ()))]

    @cached_property
    def saved_bytes(self) -> int:
        return sum(value.size_bytes for value in self.saved)

    def best_cuts(self) -> list[int]:
        """Gives positions in `ops`, from 0 to their number. Among equal places, those between the user's layers win."""
        sizes = [0] * len(self.ops)
        for value in self.saved:
            sizes[self.made_at[value]] += value.size_bytes
        carried = [
            (at, self.last_read_at[value], value.size_bytes)
            for value, at in self.made_at.items()
            if value.size_bytes > _NEGLIGIBLE_SHARE * self.saved_bytes
        ]
        return ForwardRow(carried, sizes).best_cuts(functools.cache(self._shared_calls))

    def _shared_calls(self, place: int) -> int:
        """Counts the calls of the user's that go on across a place. Few do between two layers."""
        is_inner = 0 < place < len(self.ops)
        return _shared_length(_calls(self.ops[place - 1]), _calls(self.ops[place])) if is_inner else 0


def _calls(op: Op) -> list[object]:
    """Lists an op's calls, outermost first. The name scopes tell apart the layers that one line of a loop calls."""
    frames = [f for f in reversed(op.site.frames) if not is_library(f.file_name) or is_layer_call(f.function_name)]
    return [*op.site.name_stack.split("/"), *((frame.file_name, frame.line_num) for frame in frames)]


def _shared_length(one: list[object], other: list[object]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((at for at, (left, right) in enumerate(pairs) if left != right), len(pairs))
