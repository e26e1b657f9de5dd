"""A traced function in a form that is easy to rewrite, and the same in every JAX version.

Values are compared by identity. In a block, each is an input, a constant, or the result of one op. A nested block
reads only its own inputs and constants. Nothing is changed in place, so an edited program shares most of its ops with
the original.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import jax

from hloscope.frameworks.locator import is_library, is_own_call
from hloscope.model.hlo import Source


@dataclass(frozen=True, eq=False)
class Value:
    aval: Any
    constant: Any = None
    """A literal, or an array that the function closed over. Such a value needs no op, and any block may read it."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def size_bytes(self) -> int:
        return self.size * int(getattr(getattr(self.aval, "dtype", None), "itemsize", 0))

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @property
    def is_array(self) -> bool:
        """A ref or a token is no array, and must pass through no barrier and no loop state."""
        return isinstance(self.aval, jax.core.ShapedArray)

    def twin(self) -> Value:
        return Value(self.aval)

    def resized(self, position: int, length: int) -> Value:
        return Value(_resized(self.aval, position, length))


@lru_cache(maxsize=4096)
def _resized(aval: Any, position: int, length: int) -> Any:
    return aval.update(shape=(*aval.shape[:position], length, *aval.shape[position + 1 :]))


class Label(NamedTuple):
    """Names an op by what survives a new trace, other shapes, and lines that have moved. Its copies keep the label."""

    function: str
    """The user's innermost function."""
    line_digest: str
    """A digest of the text of that function's line, which stands in for the line's number."""
    scope: str
    primitive: str
    ordinal: int
    """Counts the earlier ops of the program that agree in all of the above."""


@dataclass(frozen=True)
class Site:
    """Where an op was traced."""

    info: Any
    """JAX's `SourceInfo`. Its name stack is relative to the op's block."""
    mesh: Any
    """The abstract mesh under which the op must be traced again."""
    is_backward: bool = False
    label: Label | None = None
    """An op has no label until `labels.labelled` has seen the whole program."""

    def for_helper(self, primitive: str) -> Site:
        """Gives the site of an op that a rewrite adds on behalf of this one."""
        return replace(self, label=self.label and self.label._replace(primitive=f"{self.label.primitive}/{primitive}"))

    @property
    def name_stack(self) -> str:
        return str(self.info.name_stack)

    @cached_property
    def frames(self) -> list[Any]:
        """Gives the call stack, innermost first. A frame has `file_name`, `line_num` and `function_name`."""
        frames = []
        for frame in self.info.traceback.frames if self.info.traceback else ():
            if is_own_call(frame.file_name):
                break
            frames.append(frame)
        return frames

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """The user's lines, innermost first."""
        return tuple(Source(f.file_name, f.line_num) for f in self.frames if not is_library(f.file_name))


AnyOp = TypeVar("AnyOp", bound="Op")


@dataclass(frozen=True, eq=False)
class Op:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    site: Site

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The bodies or branches in which rewrites may apply."""
        return ()

    @property
    def bodies(self) -> tuple[Block, ...]:
        """All nested blocks, also those in which no rewrite may apply."""
        return self.blocks

    def with_blocks(self: AnyOp, blocks: Sequence[Block]) -> AnyOp:
        return self

    def rewritten(self: AnyOp, rewrite: Callable[[Block], Block]) -> AnyOp:
        """Applies `rewrite` to each of `blocks`, and gives the op itself if that changes nothing."""
        blocks = tuple(map(rewrite, self.blocks))
        return self if blocks == self.blocks else self.with_blocks(blocks)

    @cached_property
    def has_effects(self) -> bool:
        """An op with effects is never repeated, dropped, or moved past another like it."""
        return any(op.has_effects for block in self.blocks for op in block.ops)

    @property
    def is_only_a_pattern(self) -> bool:
        """XLA fuses a broadcast or an iota into its readers, and a barrier would force it to be stored."""
        return self.name in ("broadcast_in_dim", "iota")

    def reading(self: AnyOp, stand_ins: Mapping[Value, Value]) -> AnyOp:
        inputs = tuple(stand_ins.get(value, value) for value in self.inputs)
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def again(self: AnyOp, stand_ins: dict[Value, Value]) -> AnyOp:
        """Gives a copy that reads the stand-ins and has results of its own, which it adds to them."""
        inputs = tuple(stand_ins.get(value, value) for value in self.inputs)
        copy = replace(self, inputs=inputs, outputs=tuple(value.twin() for value in self.outputs))
        stand_ins.update(zip(self.outputs, copy.outputs, strict=True))
        return copy


@dataclass(frozen=True, eq=False)
class Primitive(Op):
    equation: Any
    has_effects: bool = False

    @cached_property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        params: Mapping[str, Any] = self.equation.params
        return params


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Inputs are the constants, the carry and the stacked `xs`. Outputs are the carry and the stacked `ys`."""

    body: Block
    constant_count: int
    carry_count: int
    length: int
    is_reversed: bool = False
    unroll: int = 1

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    def with_blocks(self, blocks: Sequence[Block]) -> Scan:
        return replace(self, body=blocks[0])


@dataclass(frozen=True, eq=False)
class Cond(Op):
    """The first input picks the branch, which gets all the others."""

    branches: tuple[Block, ...]
    platforms: tuple[tuple[str, ...] | None, ...] | None = None
    """Under `lax.platform_dependent`, each branch has its platforms, or None if it is the default."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.branches

    def with_blocks(self, blocks: Sequence[Block]) -> Cond:
        return replace(self, branches=tuple(blocks))


@dataclass(frozen=True, eq=False)
class While(Op):
    """Inputs are the test's constants, the body's constants and the state.

    Under `vmap` the test gives an array. The loop goes on while any entry holds, and the body leaves the others as is.
    """

    test: Block
    body: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.test, self.body)

    def with_blocks(self, blocks: Sequence[Block]) -> While:
        return replace(self, test=blocks[0], body=blocks[1])


@dataclass(frozen=True, eq=False)
class Mapped(Op):
    """A `shard_map`. Its body has the shapes of one device."""

    body: Block
    options: Mapping[str, Any]
    """The keywords of `jax.shard_map`."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    def with_blocks(self, blocks: Sequence[Block]) -> Mapped:
        return replace(self, body=blocks[0])


@dataclass(frozen=True, eq=False)
class Barrier(Op):
    """Hands on one value. Neighbours of one group form a single `optimization_barrier`, which XLA moves nothing across.

    With an op for each value, a loop over parts can take in some of a barrier's values and leave the others outside.
    """

    group: object


@dataclass(frozen=True, eq=False)
class Joined(Op):
    """Ops without effects that are repeated or chunked only together, so no rewrite applies inside."""

    body: Block

    @property
    def bodies(self) -> tuple[Block, ...]:
        return (self.body,)

    def with_blocks(self, blocks: Sequence[Block]) -> Joined:
        return replace(self, body=blocks[0])


@dataclass(frozen=True, eq=False)
class Function(Op):
    """A little JAX code without effects. It takes the inputs, and returns the one output."""

    kind: str
    function: Callable[..., Any] = field(repr=False)

    @property
    def name(self) -> str:
        return self.kind


Slot = int | str | None
"""How a value relates to an axis that runs in parts. A number is the axis's position in the value, and None means that
the value is the same for every part. "add", "max" and "min" say how the parts' values are joined into the whole one.
"carry" is the state that a scan hands from one part of its trips to the next."""


class Split(NamedTuple):
    """Views an axis as `groups` by `units` by whatever remains, and takes `size` of the units from every group.

    There is a group for each device. So if the axis is sharded, each part takes some rows from every device, and no
    data moves. An axis of 12 rows, in 2 groups of 3 units, has the parts (0 1 6 7), (2 3 8 9) and (4 5 10 11).
    """

    groups: int
    units: int
    size: int

    def part_of(self, length: int) -> int:
        return length // self.units * self.size


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """Runs a body once for each part of an axis, and joins the results as `joins` says.

    A body takes the first unit of its part, and then the op's inputs. Carried state comes first in inputs and outputs.
    If the last part is smaller, it has a second body.
    """

    parts: tuple[Block, ...]
    joins: tuple[Slot, ...]
    split: Split

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.parts

    def with_blocks(self, blocks: Sequence[Block]) -> Loop:
        return replace(self, parts=tuple(blocks))


@dataclass(frozen=True, eq=False)
class Block:
    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def makers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    @cached_property
    def readers(self) -> dict[Value, list[Op]]:
        found: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                found.setdefault(value, []).append(op)
        return found

    def touching(self, value: Value) -> list[Op]:
        return [*filter(None, [self.makers.get(value)]), *self.readers.get(value, ())]

    @cached_property
    def labels(self) -> frozenset[Label | None]:
        """The labels of the ops in this block and in all that are nested in it."""
        return frozenset(op.site.label for op in self.ops).union(*(b.labels for op in self.ops for b in op.blocks))

    def with_ops(self, ops: Iterable[Op]) -> Block:
        """Gives the block itself if nothing changes, so that what is known of it stays known."""
        ops = tuple(ops)
        return self if ops == self.ops else Block(self.inputs, ops, self.outputs)

    def pruned(self) -> Block:
        """Drops the ops that no output and no effect needs."""
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if op.has_effects or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return self.with_ops(reversed(kept))

    def everywhere(self) -> Iterator[Block]:
        """Yields this block and all that are nested in it."""
        yield self
        for op in self.ops:
            for block in op.blocks:
                yield from block.everywhere()

    def rewritten(self, rewrite: Callable[[Block], Block]) -> Block:
        """Applies `rewrite` to every block, the innermost first."""
        return rewrite(self.with_ops(op.rewritten(lambda block: block.rewritten(rewrite)) for op in self.ops))


def barrier(values: Iterable[Value], site: Site, stand_ins: dict[Value, Value]) -> list[Op]:
    """Holds the distinct arrays among `values`, read through the stand-ins. Its outputs become their stand-ins."""
    held, group = (value for value in dict.fromkeys(values) if value.is_array and not value.is_constant), object()
    return [Barrier((value,), (value,), site.for_helper("barrier"), group).again(stand_ins) for value in held]


def spliced(block: Block, inputs: Sequence[Value], site: Site | None = None) -> tuple[list[Op], list[Value]]:
    """Copies a block's ops so that they read `inputs`. Gives the copies, and their values for the block's outputs."""
    stand_ins = dict(zip(block.inputs, inputs, strict=True))
    ops = [op.again(stand_ins) for op in block.ops]
    if site:
        ops = [replace(op, site=_inside(site, op.site)) for op in ops]
    return ops, [stand_ins.get(value, value) for value in block.outputs]


def _inside(outer: Site, inner: Site) -> Site:
    """The ops of JAX's own functions have no frame of the user's, so they take the call's."""
    traceback = inner.info.traceback if inner.sources else outer.info.traceback
    info = inner.info.replace(traceback=traceback, name_stack=outer.info.name_stack + inner.info.name_stack)
    return Site(info, inner.mesh, outer.is_backward or inner.is_backward)
