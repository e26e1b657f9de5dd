"""Chooses value by value what a segment of the forward pass keeps, and what it computes again.

It is a minimum cut. Each op lies on the forward side, where it runs once, or on the backward side, where it is repeated
at the cost of its arithmetic. A value that is made on one side and read on the other is kept, at the cost of its bytes.
`price` converts the two: it is the most arithmetic worth spending to free one byte.

Take `gelu(x @ up) @ down`. The backward pass reads the product, the tanh inside the GELU, and its result. At a low
price the cut keeps only the product. At a price above the width of `x`, it keeps only `x`.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import networkx

from hloscope.fixes.jax.ir.program import Op, Scan, Value
from hloscope.fixes.jax.planning.forecast import products_of

_WORK_FOR_AN_ENTRY = 1
"""An op that is no product fuses with its neighbours, so it costs little, but is not repeated for nothing."""
_SOURCE, _SINK = "forward", "backward"


def repeated_ops(ops: Sequence[Op], may_drop: Container[Value], saved: Container[Value], price: int) -> list[Op]:
    """Any value outside `may_drop` is kept anyway, and so is free to read."""
    graph: networkx.DiGraph[object] = networkx.DiGraph()
    graph.add_nodes_from((_SOURCE, _SINK))
    for op in ops:
        if own := [value for value in op.outputs if value in may_drop]:
            graph.add_edge(_SOURCE, op, capacity=1 + _work(op))
            graph.add_edges_from((value, op) for value in op.inputs if value in may_drop)
            graph.add_edges_from((op, value, {"capacity": price * value.size_bytes}) for value in own)
            graph.add_edges_from((value, _SINK) for value in own if value in saved)
    backward = networkx.minimum_cut(graph, _SOURCE, _SINK)[1][1]
    return [op for op in ops if op in backward]


def _work(op: Op) -> int:
    inside = sum(_work(each) for block in op.bodies for each in block.ops) * (op.length if isinstance(op, Scan) else 1)
    return inside + int(2 * products_of(op)) + _WORK_FOR_AN_ENTRY * sum(value.size for value in op.outputs)
