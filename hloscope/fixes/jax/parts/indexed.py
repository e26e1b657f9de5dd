"""A gather or a scatter on one part of the very axis that its indices point into.

Each index belongs to one part. A part's gather gives zeros for the others' indices, so the sum over the parts is the
whole gather, and a part's scatter drops them. That lets a loss pick each label's logit from a part of the vocabulary.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from hloscope.fixes.jax.ir.equations import bind
from hloscope.fixes.jax.ir.program import Primitive, Split
from hloscope.fixes.jax.ir.running import as_type, summing_type


def on_indexed_part(op: Primitive, position: int, split: Split, start: Any, part: Any, indices: Any, *rest: Any) -> Any:
    """`part` holds the entries of the operand's axis at `position` from the unit `start` on."""
    numbers, length = op.params["dimension_numbers"], op.inputs[0].shape[position]
    is_gather = op.name == "gather"
    column = (numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims).index(position)
    indices = jnp.asarray(indices, jnp.promote_types(indices.dtype, "int32"))
    given, first = indices[..., column], start * (length // split.units)
    changes = {"indices_are_sorted": False, "unique_indices": False}

    def applied(own: Any, **more: Any) -> Any:
        equation = op.equation.replace(params={**op.params, **changes, **more})
        return bind(equation, part, indices.at[..., column].set(own.astype(indices.dtype)), *rest)[0]

    if not is_gather:
        return applied(given - first, mode=lax.GatherScatterMode.FILL_OR_DROP)
    if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        given = jnp.clip(given, 0, length - 1)
    own = given - first
    # The first part gives the fill value for an index that lies outside the whole axis.
    is_own = jnp.where((given < 0) | (given >= length), start == 0, (own >= 0) & (own < part.shape[position]))
    found = applied(own)
    batch = [at for at in range(found.ndim) if at not in numbers.offset_dims]
    found = as_type(found, summing_type(found.dtype))
    return jnp.where(lax.broadcast_in_dim(is_own, found.shape, batch), found, jnp.zeros_like(found))
