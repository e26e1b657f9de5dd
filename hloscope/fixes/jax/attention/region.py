"""Follows the result of one matrix product, which may be attention's scores, up to the products that use it up.

With a gradient there are six products. S = QK and O = PV go forward. dP = dO V, dV = P dO, dQ = dS K and dK = dS Q go
backward. Between them lie only ops that work entry by entry, that move entries, or that reduce over the keys.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp

from hloscope.fixes.jax.attention import layouts
from hloscope.fixes.jax.attention.layouts import Dimension, Layout, NotFusable, whole
from hloscope.fixes.jax.attention.on_rows import ENTRY_BY_ENTRY, REDUCTIONS
from hloscope.fixes.jax.ir.program import Block, Function, Joined, Op, Value, spliced

DEPTH = -1
"""This index is the one that a head's vectors have, and the scores do not."""
_MOST_OPS = 200
_LONGEST_WAY_TO_COTANGENT = 12


class Placed(NamedTuple):
    value: Value
    layout: Layout


class Product(NamedTuple):
    """A product that takes a value of the region."""

    weights: Value
    other: Placed
    result: Placed
    is_over_keys: bool


def opened(block: Block) -> Block:
    """Gives the same block with its `Joined` ops spelled out, to be read and not to be run."""
    ops: list[Op] = []
    for op in block.ops:
        inner, results = spliced(op.body, op.inputs) if isinstance(op, Joined) else ([op], ())
        ops += inner
        ops += (
            Function((new,), (old,), op.site, "copy", jnp.copy) for new, old in zip(results, op.outputs, strict=False)
        )
    return block.with_ops(ops)


def source_of(block: Block, placed: Placed, *, past_broadcasts: bool = False) -> Placed:
    """Goes back past the ops that only move entries, or convert them exactly."""
    value, layout = placed
    while op := block.makers.get(value):
        if layouts.moves_entries(op) and (past_broadcasts or op.inputs[0].size == value.size):
            try:
                layout = layouts.before(op, layout)
            except NotFusable:
                break
        elif op.name == "pvary" and past_broadcasts:  # it only says that a value may differ between devices
            pass
        elif op.name != "convert_element_type" or not _widens(op.inputs[0].aval.dtype, value.aval.dtype):
            break
        value = op.inputs[0]
    return Placed(value, layout)


def _widens(old: Any, new: Any) -> bool:
    return bool(old == new or old == jnp.bool or (jnp.issubdtype(old, jnp.floating) and old.itemsize < new.itemsize))


def operands_of(product: Any, layout: Layout) -> list[Placed]:
    """Gives a product's two operands, from the layout of its result."""
    (contracted, batched), found, at = product.params["dimension_numbers"], [], 0
    for side, operand in enumerate(product.inputs):
        known = dict(zip(batched[side], layout, strict=False))
        known |= {axis: whole(DEPTH, operand.shape[axis]) for axis in contracted[side]}
        for axis in (axis for axis in range(len(operand.shape)) if axis not in known):
            known[axis], at = layout[len(batched[side]) + at], at + 1
        found.append(Placed(operand, tuple(known[axis] for axis in range(len(operand.shape)))))
    return found


def is_plain_product(op: Any) -> bool:
    return op.name == "dot_general" and len(op.params["dimension_numbers"][0][0]) == 1


@dataclass
class Region:
    block: Block
    scores: Op
    cotangent: Placed | None = None
    """This is dP, if the block has it."""
    ops: list[Op] = field(default_factory=list)
    layouts: dict[Value, Layout] = field(default_factory=dict)
    backward: set[Value] = field(default_factory=set)
    """These values depend on dP."""
    outside: dict[tuple[Op, int], Placed] = field(default_factory=dict)
    """These are the other operands of its ops, by op and position: masks, biases and constants."""
    products: list[Product] = field(default_factory=list)
    keys: Dimension = ()
    objections: list[str] = field(default_factory=list)

    @classmethod
    def around(cls, block: Block, scores: Op, places: dict[Op, int]) -> Region:
        """dP is known only once it has met a value of the region, and then the region is followed again from both."""
        region = cls(block, scores).grown(places)
        cotangent = region.find_cotangent()
        return cls(block, scores, cotangent).grown(places) if cotangent else region

    def grown(self, places: dict[Op, int]) -> Region:
        (first,) = self.scores.outputs
        self.layouts[first] = tuple(whole(at, size) for at, size in enumerate(first.shape))
        if self.cotangent:
            self.layouts[self.cotangent.value] = self.cotangent.layout
            self.backward.add(self.cotangent.value)
        waiting = sorted({places[op] for value in self.layouts for op in self.block.readers.get(value, ())})
        seen = set(waiting)
        while waiting and len(self.ops) < _MOST_OPS:
            op = self.block.ops[heapq.heappop(waiting)]
            try:
                layout = self._take(op)
            except NotFusable as objection:
                self.objections.append(str(objection))
                continue
            if layout is not None:
                self.ops.append(op)
                self.layouts[op.outputs[0]] = layout
                if not self.backward.isdisjoint(op.inputs):
                    self.backward.add(op.outputs[0])
                for place in {places[reader] for reader in self.block.readers.get(op.outputs[0], ())} - seen:
                    seen.add(place)
                    heapq.heappush(waiting, place)
        if waiting or not self.layouts.keys().isdisjoint(self.block.outputs):
            self.objections.append("its weights are read elsewhere")
        return self

    def _take(self, op: Any) -> Layout | None:
        """Gives the layout of the op's result, or None for a product, which ends the region."""
        if op.name == "dot_general":
            self.products.append(self._product(op))
            return None
        if op.name in REDUCTIONS:
            return self._reduced(op)
        if layouts.moves_entries(op):
            moved = zip(layouts.after(op, self.layouts[op.inputs[0]]), op.outputs[0].shape, strict=True)
            layout = tuple(own or (self.keys if size > 1 else ()) for own, size in moved)
        elif op.name in ENTRY_BY_ENTRY and not op.has_effects:
            layout = self._merged(op)
        else:
            where = f" at {op.site.sources[0].short}" if op.site.sources else ""
            raise NotFusable(f"its weights are also read by {op.name}{where}")
        if tuple(map(layouts.size_of, layout)) != op.outputs[0].shape or (self.keys and layout.count(self.keys) > 1):
            raise NotFusable("its weights are repeated along another axis")
        for at, value in enumerate(op.inputs):
            if value not in self.layouts:
                own = tuple(each if size > 1 else () for each, size in zip(layout, value.shape, strict=False))
                self.outside[op, at] = Placed(value, own)
        return layout

    def _merged(self, op: Op) -> Layout:
        known, merged = [self.layouts[value] for value in op.inputs if value in self.layouts], []
        for at, size in enumerate(op.outputs[0].shape):
            found = {layout[at] for layout in known if layout and layout[at]}
            if len(found) > 1:
                raise NotFusable("its scores meet each other along different axes")
            merged.append(found.pop() if found else self.keys if size > 1 else ())
        return tuple(merged)

    def _reduced(self, op: Any) -> Layout:
        layout, axes = self.layouts[op.inputs[0]], op.params["axes"]
        reduced = layouts.joined(layout[at] for at in axes)
        if not self.keys and reduced in self.layouts[self.scores.outputs[0]]:
            self.keys = reduced
        if reduced and reduced != self.keys:
            raise NotFusable("its scores are summed over another axis than the keys, as for the gradient of a bias")
        return tuple(own for at, own in enumerate(layout) if at not in axes)

    def _product(self, op: Any) -> Product:
        side = 0 if op.inputs[0] in self.layouts else 1
        weights, other = op.inputs[side], op.inputs[1 - side]
        layout, (contracted, batched) = self.layouts[weights], op.params["dimension_numbers"]
        shared = (*contracted[side], *batched[side])
        known = {at: layout[own] for at, own in zip((*contracted[1 - side], *batched[1 - side]), shared, strict=True)}
        depths = [whole(DEPTH, size) for at, size in enumerate(other.shape) if at not in known]
        if other in self.layouts or weights.size != self.scores.outputs[0].size or sum(map(bool, depths)) != 1:
            raise NotFusable("its weights are also read by another product")
        left = iter(depths)
        other_layout = tuple(known[at] if at in known else next(left) for at in range(len(other.shape)))
        free = [own for at, own in enumerate(layout) if at not in shared]
        result = (*(layout[at] for at in batched[side]), *(free + depths if side == 0 else depths + free))
        is_over_keys = layouts.joined(layout[at] for at in contracted[side]) == self.keys
        return Product(weights, Placed(other, other_layout), Placed(op.outputs[0], result), is_over_keys)

    def find_cotangent(self) -> Placed | None:
        """It is the product from which a whole array comes into the region, after the softmax's exponential."""
        first_exponential = next((at for at, op in enumerate(self.ops) if op.name in ("exp", "exp2")), len(self.ops))
        late = set(self.ops[first_exponential:])
        ways = [placed for (op, _), placed in self.outside.items() if op in late and op.site.is_backward]
        for _ in range(_LONGEST_WAY_TO_COTANGENT):
            ways = [
                way for way in ways if way.value.size == self.scores.outputs[0].size and way.value in self.block.makers
            ]
            if found := next((way for way in ways if is_plain_product(self.block.makers[way.value])), None):
                return found
            ways = [earlier for way in ways for earlier in self._operands(way)]
        return None

    def _operands(self, placed: Placed) -> list[Placed]:
        op = self.block.makers[placed.value]
        if layouts.moves_entries(op):
            return [Placed(op.inputs[0], layouts.before(op, placed.layout))]
        return [Placed(value, placed.layout) for value in op.inputs] if op.name in ENTRY_BY_ENTRY else []
