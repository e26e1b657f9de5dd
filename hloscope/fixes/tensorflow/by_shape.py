"""Calls a function that is compiled anew for each set of shapes, as the edits of its compiled form need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from hloscope.fixes.tensorflow import internals
from hloscope.runtime.tensorflow.compiled_form import Arguments, when_running


def for_each_shape(options: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the options of a `tf.function`, less those that would trace it for unknown shapes."""
    return {name: value for name, value in options.items() if name not in ("input_signature", "reduce_retracing")}


def by_shape(original: Callable[..., Any], edited: Callable[..., Any]) -> Callable[..., Any]:
    """`original` gives the types of the results where shapes are not yet known, and a gradient from outside."""
    plain = original if isinstance(original, internals.Function) else tf.function(original, jit_compile=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        if internals.could_possibly_record():  # the edited program has no gradient, and would save nothing under one
            return plain(*args, **kwargs)
        if plain.input_signature:  # which makes tensors of lists and numbers, and refuses a wrong type
            bound = internals.canonicalize_function_inputs(args, kwargs, plain._function_type, plain._default_values)
            args, kwargs = bound.args, bound.kwargs
        arguments = Arguments.of(args, kwargs)
        if arguments.has_known_shapes:
            return edited(*args, **kwargs)
        return when_running(edited, arguments, plain.get_concrete_function(*args, **kwargs))

    functools.update_wrapper(call, original, updated=())
    internals.autograph_artifact(call)
    return call
