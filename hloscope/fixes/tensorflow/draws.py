"""Gives a function's stateful random ops fixed seeds, so that two runs can be compared. XLA ignores their own seeds."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow.internals import gen_random_ops
from hloscope.runtime.agent.patching import patched
from hloscope.runtime.threads import PROCESS_MODES

# Each stateful op's function maps to its stateless twin, and to the names of the arguments that come by position.
_TWINS = {
    "random_uniform": (tf.raw_ops.StatelessRandomUniform, ("shape", "dtype")),
    "random_uniform_int": (tf.raw_ops.StatelessRandomUniformInt, ("shape", "minval", "maxval")),
    "random_standard_normal": (tf.raw_ops.StatelessRandomNormal, ("shape", "dtype")),
    "truncated_normal": (tf.raw_ops.StatelessTruncatedNormal, ("shape", "dtype")),
    "multinomial": (tf.raw_ops.StatelessMultinomial, ("logits", "num_samples")),
    "random_shuffle": (tf.raw_ops.StatelessShuffle, ("value",)),
}


@functools.cache
def _zeros() -> Any:
    """Seeds start from a variable. From a constant, TensorFlow would fold away ops that a plan's edits may name."""
    return tf.Variable([0, 0], dtype=tf.int64, trainable=False, name="hloscope_seed")


@contextlib.contextmanager
def fixed_draws() -> Iterator[None]:
    """The nth random op that this thread traces in the block draws from the seed n."""
    thread, numbers = threading.current_thread(), itertools.count()
    zeros = _zeros()

    def replacing(twin: Any, names: tuple[str, ...]) -> Callable[[Any], Any]:
        def wrap(original: Any) -> Any:
            def draw(*args: Any, **kwargs: Any) -> Any:
                if threading.current_thread() is not thread:
                    return original(*args, **kwargs)
                given = {name: value for name, value in kwargs.items() if name not in ("seed", "seed2")}
                return twin(
                    **dict(zip(names, args, strict=False)),
                    **given,
                    seed=tf.cast(zeros, tf.int32) + tf.constant([0, next(numbers)]),
                )

            return draw

        return wrap

    with PROCESS_MODES, contextlib.ExitStack() as stack:
        for name, (twin, names) in _TWINS.items():
            stack.enter_context(patched(gen_random_ops, name, replacing(twin, names)))
        yield
