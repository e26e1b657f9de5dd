"""Finds the batch among a function's arguments, and changes its size without allocating anything."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from hloscope.frameworks.base import JAX
from hloscope.model.errors import HloscopeError

# A key or a few flags often come last. An array that is this much smaller than the largest is not taken for the batch.
_MOST_TIMES_SMALLER = 1000


def batched_arguments(args: Sequence[Any], positions: Sequence[int] | None) -> tuple[int | None, list[int]]:
    """Returns the batch size, and the positions of the arguments whose arrays all start with it."""
    if positions is not None:
        chosen = {_leading_size(args[at]) if -len(args) <= at < len(args) else None for at in positions}
        if len(chosen) != 1 or None in chosen:
            raise HloscopeError("batch_args must give positions of arguments whose arrays share their first dimension.")
        return chosen.pop(), [at % len(args) for at in positions]
    sizes = [None if _is_model(arg) else _leading_size(arg) for arg in args]
    arrays = [
        (size, math.prod(arg.shape)) for size, arg in zip(sizes, args, strict=True) if size and hasattr(arg, "shape")
    ]
    bare = [size for size, count in arrays if _MOST_TIMES_SMALLER * count >= max(count for _, count in arrays)]
    batch = next(filter(None, reversed(bare or sizes)), None)
    return batch, [at for at, size in enumerate(sizes) if size == batch]


def _leading_size(arg: Any) -> int | None:
    """Returns the first dimension, if all of the argument's arrays share it."""
    found = {int(leaf.shape[0]) if len(leaf.shape) else None for leaf in _arrays(arg)}
    return found.pop() if len(found) == 1 else None


def batch_shards(args: Sequence[Any], positions: Sequence[int]) -> int:
    """Returns the number of parts into which the batch is split among devices. Only multiples of it can be compiled."""
    sharded = (leaf for at in positions for leaf in _arrays(args[at]) if getattr(leaf, "sharding", None) and leaf.shape)
    return math.lcm(*(leaf.shape[0] // leaf.sharding.shard_shape(leaf.shape)[0] for leaf in sharded if leaf.shape[0]))


def with_batch(args: Sequence[Any], positions: Sequence[int], batch: int, framework: str | None) -> list[Any]:
    def resized(leaf: Any) -> Any:
        if not hasattr(leaf, "shape"):
            return leaf
        shape = (batch, *leaf.shape[1:])
        if framework != JAX:
            return sys.modules["tensorflow"].TensorSpec(shape, leaf.dtype)
        sharding = getattr(leaf, "sharding", None)
        is_sharded = sharding is not None and len(sharding.device_set) > 1
        return sys.modules["jax"].ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding if is_sharded else None)

    each = sys.modules["jax"].tree_util.tree_map if framework == JAX else sys.modules["tensorflow"].nest.map_structure
    return [each(resized, arg) if at in positions else arg for at, arg in enumerate(args)]


def _is_model(arg: Any) -> bool:
    """All of a model's weights may happen to start with the batch's size. An Equinox module may also be plain data."""
    if "jax" not in sys.modules:
        return False
    from hloscope.runtime.jax import equinox, nnx

    return nnx.is_in(arg) or (equinox.is_module(arg) and callable(arg))


def _arrays(arg: Any) -> list[Any]:
    flatten = (
        sys.modules["jax"].tree_util.tree_leaves if "jax" in sys.modules else sys.modules["tensorflow"].nest.flatten
    )
    return [leaf for leaf in flatten(arg) if hasattr(leaf, "shape")]
