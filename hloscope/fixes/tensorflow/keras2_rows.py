"""Makes a Keras 2 optimizer add up the repeated rows of a sparse gradient in arrays of a fixed size.

Its own way is `tf.unique`, whose size depends on the data, so the planner could not read any step with an `Embedding`.
Here the rows [5, 2, 5] of a table of 8 become [5, 2, 8], with the sum for row 5 in the first place. XLA drops an update
of a row that does not exist, so the result is the same. It must not run outside XLA, where such a row is an error.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hloscope.runtime.keras_step import replaced

_FOR_ALL = "_deduplicate_sparse_grad"
_FOR_ONE = "_resource_apply_sparse_duplicate_indices"
"""The legacy optimizers add up the rows in the method of this name, and the others in the one above."""


def with_fixed_sizes(model: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` trains the model. If it swaps in a twin of the optimizer, it then calls `model.train_step`."""

    def step(*data: Any) -> Any:
        plain = model.train_step

        def train_step(batch: Any) -> Any:
            with _summing_in_place(model):
                return plain(batch)

        with _summing_in_place(model), replaced(model, "train_step", train_step):
            return function(*data)

    step.__name__ = function.__name__
    return step


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
@contextlib.contextmanager
def _summing_in_place(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for value in list(vars(model).values()):
            optimizer = getattr(value, "inner_optimizer", value)
            if hasattr(optimizer, _FOR_ALL):
                stack.enter_context(replaced(optimizer, _FOR_ALL, _all_summed))
            elif getattr(getattr(type(optimizer), _FOR_ONE, None), "__qualname__", "").startswith("OptimizerV2."):
                stack.enter_context(replaced(optimizer, _FOR_ONE, functools.partial(_apply_summed, optimizer)))
        yield


def _all_summed(gradients: Any) -> list[Any]:
    return [
        tf.IndexedSlices(*_summed(each.values, each.indices, each.dense_shape[0]), each.dense_shape)
        if isinstance(each, tf.IndexedSlices)
        else each
        for each in gradients
    ]


def _apply_summed(optimizer: Any, grad: Any, handle: Any, indices: Any, **options: Any) -> Any:
    values, rows = _summed(grad, indices, handle.shape[0])
    return optimizer._resource_apply_sparse(values, handle, rows, **options)


def _summed(values: Any, rows: Any, row_count: Any) -> tuple[Any, Any]:
    count = tf.shape(rows)[0]
    positions = tf.range(count)
    first = tf.gather(tf.math.unsorted_segment_min(positions, rows, row_count), rows)
    summed = tf.math.unsorted_segment_sum(values, first, count)
    return summed, tf.where(tf.equal(first, positions), rows, tf.cast(row_count, rows.dtype))
