"""Says along which axes each HLO op can work on one part at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from hloscope.attribution.axes.program import Op
from hloscope.model.attributes import Attributes
from hloscope.model.shapes import Shape


class Axis(NamedTuple):
    """An axis is one index of an op, as in an einsum, and has a position in each input and output, or None.

    The product `ij,jk->ik` has three. The index i is `Axis((0, None), (0,))`, and j is `Axis((1, 0), (None,))`. An
    output without the axis is a sum or another reduction over it, which the parts can each add to.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


class _Form(NamedTuple):
    opcode: str
    attributes: Attributes
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]


def axes_of(op: Op) -> list[Axis]:
    shapes = tuple([array.shape for array in op.inputs]), tuple([array.shape for array in op.outputs])
    return _axes(_Form(op.instruction.opcode, op.instruction.attributes, *shapes))


@lru_cache(maxsize=1 << 12)  # each layer of a model has the same ops
def _axes(op: _Form) -> list[Axis]:
    """A damaged or unfamiliar op whose attributes do not match its operands has no axes."""
    is_product = op.opcode == "custom-call" and op.attributes.product_dimensions("lhs", "contracting")
    ranks = [len(shape.dimensions) for shape in op.inputs + op.outputs]
    try:
        return [
            axis
            for axis in (_product if is_product else _RULES.get(op.opcode, _aligned))(op)
            if all(at is None or at < rank for at, rank in zip(axis.inputs + axis.outputs, ranks, strict=True))
        ]
    except (IndexError, KeyError, ValueError):
        return []


def _aligned(op: _Form) -> Iterator[Axis]:
    """Most ops keep each dimension in its place. They can be cut where all their arrays but scalars have one length."""
    shapes = [shape.dimensions for shape in op.inputs + op.outputs]
    whole = _needed_whole(op, max(map(len, shapes)))
    for at, sizes in enumerate(zip(*filter(None, shapes), strict=False)):
        if at not in whole and len(set(sizes)) == 1:
            slots = tuple(at if shape else None for shape in shapes)
            yield Axis(slots[: len(op.inputs)], slots[len(op.inputs) :])


def _needed_whole(op: _Form, rank: int) -> Iterable[int]:
    opcode, attributes = op.opcode, op.attributes
    if opcode == "fft":
        return range(rank - len(attributes.numbers("fft_length")), rank)
    if any(word in (attributes.custom_call_target or opcode).lower() for word in ("topk", "pivots")):
        return [rank - 1]
    # What a library's call does is unknown, but those on batches of matrices have the batch first.
    if opcode in ("cholesky", "triangular-solve") or (opcode == "custom-call" and not attributes.is_annotation):
        return [rank - 2, rank - 1]
    if opcode in ("reduce-window", "select-and-scatter"):
        return [at for at, size in enumerate(attributes.window_sizes) if size > 1]
    return attributes.dimensions or ()  # as of a sort, a reversal or a concatenation


def _broadcast(op: _Form) -> Iterator[Axis]:
    given = {at: position for position, at in enumerate(op.attributes.dimensions or ())}
    yield from (Axis((given.get(at),), (at,)) for at in _positions(op.outputs[0]))


def _transpose(op: _Form) -> Iterator[Axis]:
    yield from (Axis((position,), (at,)) for at, position in enumerate(op.attributes.dimensions or ()))


def _reshape(op: _Form) -> Iterator[Axis]:
    """Two axes match if as many elements lie before each. So halves of B are halves of B * T, in [B, T] -> [B * T]."""

    def starts(shape: Shape) -> dict[int, int]:
        order = shape.major_to_minor if op.opcode == "bitcast" else _positions(shape)
        sizes = [shape.dimensions[at] for at in order]
        return {math.prod(sizes[:rank]): at for rank, at in enumerate(order) if sizes[rank] > 1}

    old, new = op.inputs[0], op.outputs[0]
    known = starts(old)
    for before, at in starts(new).items():
        if before in known and math.gcd(old.dimensions[known[before]], new.dimensions[at]) > 1:
            yield Axis((known[before],), (at,))


def _reduce(op: _Form) -> Iterator[Axis]:
    reduced, count = op.attributes.dimensions or (), len(op.outputs)
    kept = [at for at in _positions(op.inputs[0]) if at not in reduced]
    for at in _positions(op.inputs[0]):
        yield Axis((at,) * count + (None,) * count, (None if at in reduced else kept.index(at),) * count)


def _product(op: _Form) -> Iterator[Axis]:
    """A library's product may also take a bias, and return its workspace."""
    of = op.attributes.product_dimensions
    batch, summed = (list(zip(of("lhs", kind), of("rhs", kind), strict=True)) for kind in ("batch", "contracting"))
    left, right = (
        [at for at in _positions(op.inputs[side]) if all(pair[side] != at for pair in batch + summed)]
        for side in (0, 1)
    )
    kept = [*batch, *((at, None) for at in left), *((None, at) for at in right)]
    result, workspace = op.outputs[0].dimensions, (None,) * (len(op.outputs) - 1)
    for at, pair in [*enumerate(kept), *((None, pair) for pair in summed)]:
        biases = (at if bias.dimensions == result else None for bias in op.inputs[2:])
        yield Axis((*pair, *biases), (at, *workspace))


def _convolution(op: _Form) -> Iterator[Axis]:
    """In a kernel's gradient the batch takes the place of the input features. Under `vmap` it can become the groups."""
    attributes = op.attributes
    image, kernel, result = attributes.convolution_labels
    has_batch_groups, has_feature_groups = map(attributes.numbers, ("batch_group_count", "feature_group_count"))
    grouped = kernel.index("o")
    if has_batch_groups:
        yield Axis((image.index("b"), grouped), (result.index("f"),))
    else:
        yield Axis((image.index("b"), None), (result.index("b"),))
    if has_feature_groups:
        yield Axis((image.index("f"), grouped), (result.index("f"),))
    else:
        yield Axis((image.index("f"), kernel.index("i")), (None,))
    if not has_batch_groups and not has_feature_groups:
        yield Axis((None, grouped), (result.index("f"),))


class _Indexing(NamedTuple):
    """These are the attributes in which a gather and a scatter say the same things under other names."""

    window: str
    dropped: str
    indexed: str
    table_batch: str
    index_batch: str


_GATHER = _Indexing(
    "offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims", "start_indices_batching_dims"
)
_SCATTER = _Indexing(
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


def _indexed_axes(op: _Form, keys: _Indexing, slices: Shape) -> Iterator[tuple[int | None, int | None, int]]:
    """Gives each axis of the slices that are read or written, as its positions in the table, the indices and them."""
    numbers, table = op.attributes.numbers, op.inputs[0]
    window, dropped, indexed, table_batch, index_batch = map(numbers, keys)
    rows = [at for at in _positions(op.inputs[1]) if (at,) != numbers("index_vector_dim")]
    batching = dict(zip(index_batch, table_batch, strict=True))
    for row, at in zip(rows, (at for at in _positions(slices) if at not in window), strict=True):
        # In `logits[arange(n), labels]` and in a diagonal, each row of the indices picks from its own row of the table.
        own = [each for each in indexed if len(indexed) > 1 and table.dimensions[each] == slices.dimensions[at]]
        yield from ((position, row, at) for position in own if row not in batching)
        yield batching.get(row), row, at
    for position, at in zip((at for at in _positions(table) if at not in dropped + table_batch), window, strict=True):
        if position not in indexed and table.dimensions[position] == slices.dimensions[at]:
            yield position, None, at


def _gather(op: _Form) -> Iterator[Axis]:
    yield from (Axis((table, row), (at,)) for table, row, at in _indexed_axes(op, _GATHER, op.outputs[0]))


def _scatter(op: _Form) -> Iterator[Axis]:
    yield from (Axis(slots, slots[:1]) for slots in _indexed_axes(op, _SCATTER, op.inputs[2]))


def _positions(shape: Shape) -> range:
    return range(len(shape.dimensions))


_RULES: dict[str, Callable[[_Form], Iterator[Axis]]] = {
    "bitcast": _reshape,
    "broadcast": _broadcast,
    "convolution": _convolution,
    "dot": _product,
    "gather": _gather,
    "reduce": _reduce,
    "reshape": _reshape,
    "scatter": _scatter,
    "transpose": _transpose,
}
