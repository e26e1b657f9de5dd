"""Runs a loop of N trips as a loop over groups of about the square root of N trips.

With both bodies recomputed, the backward pass keeps the state once for each group, and once for each trip of one group.
A loop bounded by 100 trips becomes 10 groups of 10, and keeps 20 states in place of 100. If its condition ends it after
37 trips, the fourth group stops after 7, and the outer loop stops because that group was not full.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def in_groups(
    loop: Callable[..., Any],
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    *,
    maximum_iterations: Any,
    shape_invariants: Any = None,
    return_same_structure: bool = True,
    **options: Any,
) -> Any:
    """Builds the two loops with `loop`. `cond` and `body` are traced once, and `cond` runs again between groups."""
    bound, group_size, group_count = _sizes(maximum_iterations)

    def counted(trips: Any, values: Any) -> Any:
        results = body(*values)
        return trips + 1, results if tf.nest.is_nested(results) else [results]

    def group(groups: Any, state: Any) -> Any:
        return groups + 1, loop(
            lambda trips, values: tf.logical_and(trips < bound, tf.reshape(cond(*values), [])),
            counted,
            state,
            shape_invariants=invariants,
            maximum_iterations=group_size,
            **options,
        )

    invariants = None if shape_invariants is None else (tf.TensorShape([]), shape_invariants)
    _, (_, results) = loop(
        lambda groups, state: tf.equal(state[0], groups * group_size),  # a group that ended early was the last
        group,
        (0, (0, loop_vars)),
        shape_invariants=None if invariants is None else (tf.TensorShape([]), invariants),
        maximum_iterations=group_count,
        **options,
    )
    flat = tf.nest.flatten(results, expand_composites=True)
    return flat[0] if len(flat) == 1 and not return_same_structure else results


def _sizes(maximum_iterations: Any) -> tuple[Any, Any, Any]:
    """Gives the bound, the trips of a group and the number of groups. AutoGraph's bound is a tensor until XLA runs."""
    known = tf.get_static_value(maximum_iterations)
    if known is not None:
        size = math.isqrt(max(int(known), 1) - 1) + 1
        return int(known), size, max(math.ceil(int(known) / size), 1)
    bound = tf.cast(maximum_iterations, tf.int32)
    size = tf.cast(tf.math.ceil(tf.sqrt(tf.cast(tf.maximum(bound, 1), tf.float32))), tf.int32)
    return bound, size, tf.maximum((bound + size - 1) // size, 1)
