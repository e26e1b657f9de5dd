"""Finds large values that need not be computed at all: most of a product, or the repeated rows of a ragged one."""

from __future__ import annotations

from hloscope.attribution.axes.program import Array, Program
from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import ANY, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.transformations import takes_diagonal
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink

_DIAGONAL = Remedy(
    levers.REORDER,
    {
        JAX: "Compute only the diagonal: that of a @ b is jnp.einsum('...ij,...ji->...i', a, b).",
        TENSORFLOW: "Compute only the diagonal: that of a @ b is tf.einsum('...ij,...ji->...i', a, b).",
    },
    is_beyond_shrink=True,
)
_GROUPED = Remedy(
    levers.RESHAPE,
    {
        ANY: "Use a grouped kernel, such as a Pallas one. Or give each group a fixed capacity, gather its rows into "
        "[groups, capacity, width], and use one batched matmul. The saving assumes that nothing is repeated."
    },
    is_beyond_shrink=True,
)
REMEDIES = (_DIAGONAL, _GROUPED)


def suspect(evidence: Evidence, buffer: Buffer) -> Suspect | None:
    program, array = evidence.parts.matcher.program, evidence.parts.matcher.array_of(buffer)
    if array is None:
        return None
    readers, dimensions = [program.name(op) for op in array.readers], buffer.value.shape.dimensions
    # XLA computes a product once even if the program has it twice, so the compiled one must have one reader too.
    is_product = array.maker.instruction.opcode == "dot" and len(evidence.flow.readers(buffer)) == 1
    if is_product and readers and all(map(takes_diagonal, readers)):
        summary = "A whole matrix product is computed ({}), and only its diagonal is used."
        remedy, kept_share = _DIAGONAL, 0.0
    elif (groups := _ragged_groups(program, array)) > 1 and groups in dimensions and len(dimensions) > 2:
        summary = f"ragged_dot is lowered densely here: every row is repeated for each of the {groups} groups ({{}})."
        remedy, kept_share = _GROUPED, 1 / groups
    else:
        return None
    return Suspect(
        [buffer],
        evidence.attribution.producers([buffer]),
        lambda held: summary.format(inventory(held)),
        remedy,
        lambda: shrink(evidence.timeline, [buffer], kept_share),
    )


def _ragged_groups(program: Program, array: Array) -> int:
    """Gives the number of groups if the array belongs to a ragged product, and otherwise 0."""
    maker, line = array.maker.instruction, program.line(array.maker)
    if maker.opcode == "select" and isinstance(maker.location, int):
        # Where JAX expands it, the name is lost. But no other one call masks an array and then sums two of its axes.
        for reader in (op.instruction for op in array.readers if op.instruction.location == maker.location):
            if len(reader.attributes.product_dimensions("lhs", "contracting")) == 2:
                return array.shape.dimensions[0]
    ragged = (op for op in program.ops if op.instruction.opcode == "ragged-dot" and program.line(op) == line)
    return next((op.inputs[-1].elements for op in ragged if op.inputs), 0)
