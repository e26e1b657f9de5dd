"""A traced function in a form that is easy to rewrite, and the same in every JAX version.

Values are compared by identity, and each is made by one op of one block. A nested block reads only its own inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import jax

from hloscope.fixes.jax.equations import has_effects
from hloscope.frameworks.locator import is_library, is_own_call
from hloscope.model.hlo import Source


@dataclass(frozen=True, eq=False)
class Value:
    aval: Any
    constant: Any = None
    """A literal, or an array that the function closed over. Such a value needs no op, and any block may read it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * int(getattr(getattr(self.aval, "dtype", None), "itemsize", 0))

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @property
    def is_array(self) -> bool:
        """Not a ref or a token, which must pass through no barrier and no loop state."""
        return isinstance(self.aval, jax.core.ShapedArray)

    def twin(self) -> Value:
        return Value(self.aval)


@dataclass(frozen=True)
class Site:
    """Where an op was traced."""

    info: Any
    """JAX's `SourceInfo`. Its name stack is relative to the op's block."""
    is_backward: bool = False

    @property
    def name_stack(self) -> str:
        return str(self.info.name_stack)

    @property
    def frames(self) -> list[Any]:
        """Innermost first, JAX's own included. Each has `file_name`, `line_num` and `function_name`."""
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

    def with_blocks(self: AnyOp, blocks: Sequence[Block]) -> AnyOp:
        return self

    @cached_property
    def has_effects(self) -> bool:
        """Such an op is never repeated, dropped, or moved past another like it."""
        return any(op.has_effects for block in self.blocks for op in block.ops)

    @property
    def is_only_a_pattern(self) -> bool:
        """XLA fuses such an op into its readers, and a barrier would force it to be stored."""
        return self.name in ("broadcast_in_dim", "iota")

    def reading(self: AnyOp, stand_ins: Mapping[Value, Value]) -> AnyOp:
        return replace(self, inputs=tuple(stand_ins.get(value, value) for value in self.inputs))

    def again(self: AnyOp, stand_ins: dict[Value, Value]) -> AnyOp:
        """A copy that reads the stand-ins and has results of its own, which it adds to them."""
        copy = replace(self.reading(stand_ins), outputs=tuple(value.twin() for value in self.outputs))
        stand_ins.update(zip(self.outputs, copy.outputs, strict=True))
        return copy


@dataclass(frozen=True, eq=False)
class Primitive(Op):
    equation: Any
    body: Block | None = None
    """For a call that has a derivative rule of JAX's own, as `relu` has: what it computes."""

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        params: Mapping[str, Any] = self.equation.params
        return params

    @cached_property
    def has_effects(self) -> bool:
        return has_effects(self.equation)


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
    """For `lax.platform_dependent`, as inside `jnp.diag`: the platforms of each branch, or None for the default."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.branches

    def with_blocks(self, blocks: Sequence[Block]) -> Cond:
        return replace(self, branches=tuple(blocks))


@dataclass(frozen=True, eq=False)
class While(Op):
    """Inputs are the test's constants, the body's constants and the state."""

    test: Block
    body: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.test, self.body)

    def with_blocks(self, blocks: Sequence[Block]) -> While:
        return replace(self, test=blocks[0], body=blocks[1])


@dataclass(frozen=True, eq=False)
class Barrier(Op):
    """Hands on each input, once all of them exist. XLA fuses and merges nothing across it."""


@dataclass(frozen=True, eq=False)
class Joined(Op):
    """Ops without effects that are repeated or chunked only together, so no rewrite applies inside."""

    body: Block


@dataclass(frozen=True, eq=False)
class Function(Op):
    """Any JAX code without effects. It takes the inputs, and returns a sequence of the outputs."""

    function: Callable[..., Sequence[Any]] = field(repr=False)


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

    def with_ops(self, ops: Iterable[Op]) -> Block:
        return Block(self.inputs, tuple(ops), self.outputs)

    def pruned(self) -> Block:
        """Without the ops that no output and no effect needs."""
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if op.has_effects or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return self.with_ops(reversed(kept))

    def everywhere(self) -> Iterator[Block]:
        """This block and all that are nested in it."""
        yield self
        for op in self.ops:
            for block in op.blocks:
                yield from block.everywhere()

    def rewritten(self, rewrite: Callable[[Block], Block]) -> Block:
        """Applies `rewrite` to every block, the innermost first."""
        ops = [op.with_blocks([block.rewritten(rewrite) for block in op.blocks]) for op in self.ops]
        return rewrite(self.with_ops(ops))


def barrier(values: Iterable[Value], site: Site, stand_ins: dict[Value, Value]) -> Barrier:
    """Over the distinct arrays among `values`, read through the stand-ins. Its outputs become their stand-ins."""
    held = tuple(value for value in dict.fromkeys(values) if value.is_array and not value.is_constant)
    return Barrier(held, held, site).again(stand_ins)


def spliced(block: Block, inputs: Sequence[Value], site: Site | None = None) -> tuple[list[Op], list[Value]]:
    """Copies of a block's ops that read `inputs`, and the values that they give for its outputs."""
    stand_ins = dict(zip(block.inputs, inputs, strict=True))
    ops = [op.again(stand_ins) for op in block.ops]
    if site:
        ops = [replace(op, site=_inside(site, op.site)) for op in ops]
    return ops, [stand_ins.get(value, value) for value in block.outputs]


def _inside(outer: Site, inner: Site) -> Site:
    """The ops of JAX's own functions have no frame of the user's, so they take the call's."""
    traceback = inner.info.traceback if inner.sources else outer.info.traceback
    info = inner.info.replace(traceback=traceback, name_stack=outer.info.name_stack + inner.info.name_stack)
    return Site(info, outer.is_backward or inner.is_backward)
