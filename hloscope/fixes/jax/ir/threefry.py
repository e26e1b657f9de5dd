"""JAX's random hash, written out round by round for a CPU.

There JAX lowers it to a loop. That loop fuses with nothing, holds five arrays of the result's size, and depends only on
the key, so XLA may start those of all layers at once. Written out, it takes no memory, as on every other device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p

LEAST_ENTRIES = 1 << 12
"""For fewer entries, the loop's memory is not worth the longer compilation."""
# Threefry-2x32 with 20 rounds: Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_GROUPS = 5


def threefry(*operands: Any) -> Sequence[Any]:
    """Takes the two words of the key and the two of the counter, as JAX's primitive does."""
    results: Sequence[Any] = lax.platform_dependent(
        *operands, cpu=_written_out, default=lambda *same: tuple(threefry2x32_p.bind(*same))
    )
    return results


def _written_out(first_key: Any, second_key: Any, left: Any, right: Any) -> tuple[Any, Any]:
    keys = (first_key, second_key, first_key ^ second_key ^ jnp.uint32(_PARITY))
    left, right = left + keys[0], right + keys[1]
    for group in range(1, _GROUPS + 1):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = ((right << bits) | (right >> (32 - bits))) ^ left
        left, right = left + keys[group % 3], right + keys[(group + 1) % 3] + jnp.uint32(group)
    return left, right
