"""The ops that can take one part's share of a sum, because the sum of their results is their result for the sum.

In a scan over layers, a weight's gradient is summed over the batch, then transposed, converted and stacked. Since all
that is linear, the whole scan can run on a part of the batch.
"""

from __future__ import annotations

from hloscope.fixes.jax.ir.program import Op, Value
from hloscope.fixes.jax.parts.axes import Axis

_LINEAR = frozenset(
    """
    add add_any barrier broadcast_in_dim concatenate copy name neg pad psum psum_invariant pvary reduce_sum reshape
    reshard rev sharding_constraint slice squeeze stack sub transpose
    """.split()  # noqa: SIM905
)
_FULL_RANGE = ("bfloat16", "float32", "float64")
"""A sum is kept in float32 until the end. That would hide an overflow of float16, on which loss scaling relies."""


def axis_for_sum(op: Op, summed: Value) -> Axis | None:
    """Says how the op takes a share of `summed`. Another term that is the same for all parts counts in the first."""
    if op.name == "convert_element_type":
        is_linear = all(str(value.aval.dtype) in _FULL_RANGE for value in (*op.inputs, *op.outputs))
        return Axis(("add",), ("add",)) if is_linear else None
    if op.name in _LINEAR and len(op.outputs) == 1:
        return Axis(("add",) * len(op.inputs), ("add",))
    is_scaled = op.name == "mul" or (op.name == "div" and op.inputs[0] is summed)
    if (
        is_scaled
        and op.inputs.count(summed) == 1
        and {str(v.aval.dtype) for v in (*op.inputs, *op.outputs)} == {"float32"}
    ):
        return Axis(tuple("add" if value is summed else None for value in op.inputs), ("add",))
    return None
