"""The rewritten TensorFlow function, as the user calls and verifies it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import tensorflow as tf

from hloscope.fixes.edited import Edited
from hloscope.fixes.plan import Edits
from hloscope.fixes.tensorflow.by_shape import by_shape, for_each_shape
from hloscope.fixes.tensorflow.draws import fixed_draws
from hloscope.fixes.tensorflow.effects import is_random, side_effects
from hloscope.fixes.tensorflow.objects import Refreshing
from hloscope.fixes.tensorflow.sites import Levels
from hloscope.fixes.tensorflow.tracing import rewritten
from hloscope.fixes.verification import Verification, largest_difference, seconds_a_call
from hloscope.model.errors import HloscopeError
from hloscope.runtime.subject import cannot_trace
from hloscope.runtime.tensorflow.function import keeping

# Each argument of tf.function maps to the attribute in which the result keeps it.
_OPTIONS = {
    "input_signature": "input_signature",
    "autograph": "_autograph",
    "jit_compile": "_jit_compile",
    "reduce_retracing": "_reduce_retracing",
    "experimental_autograph_options": "_experimental_autograph_options",
    "experimental_attributes": "_attributes",
}
_NUDGE = 1e-6
"""Changing the weights by this share shows how much rounding alone can change an update."""
_MARGIN = 10
"""Two updates count as different if they are this many times further apart than the nudge moves them."""


def options_of(function: Any) -> dict[str, Any]:
    """Gives the arguments of the user's `tf.function`. A plain function gets `jit_compile`, as it did when analysed."""
    if not hasattr(function, "python_function"):
        return {"jit_compile": True}
    return {option: getattr(function, attribute) for option, attribute in _OPTIONS.items()}


class EditedFunction(Edited):
    def __init__(self, original: Any, levels: Levels, planned: Edits = (), stand_in: Any = None) -> None:
        """`planned` are the edits of the compiled form. `stand_in` is edited in place of an original that it equals."""
        self._original = original
        self.function, self.jit_options = rewritten(stand_in or original, levels), options_of(original)
        if planned:
            from hloscope.fixes.tensorflow.compiled import through_compiled_form

            self.function = through_compiled_form(self.function, planned)
            self.jit_options = for_each_shape(self.jit_options)
        self._compiled: Callable[..., Any] = (
            tf.function(self.function, **self.jit_options)
            if hasattr(original, "python_function")
            else Refreshing(original, self.function, self.jit_options)
        )
        if planned:
            self._compiled = by_shape(original, self._compiled)

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return self._compiled(*args, **kwargs)

    def verify(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Verification:
        if any(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten((args, dict(kwargs)))):
            raise HloscopeError("verify() runs the function, so it needs real tensors in place of each TensorSpec.")
        (before, traced), (after, _) = (
            self._traced(function, args, kwargs) for function in (rewritten(self._original, {}), self.function)
        )
        given = [leaf for leaf in tf.nest.flatten((args, dict(kwargs))) if isinstance(leaf, tf.Variable)]
        variables = list({id(variable.handle): variable for variable in (*traced.variables, *given)}.values())
        named = {f"variable {at} ({variable.name})": variable for at, variable in enumerate(variables)}

        def results(run: Callable[[], Any], nudge: float = 0) -> tuple[dict[str, Any], dict[str, Any]]:
            """Runs once, and gives the results with the final variables, and the change of each weight."""
            with keeping(variables):
                weights = {name: each for name, each in named.items() if each.trainable and each.dtype.is_floating}
                for each in weights.values():
                    noise = numpy.random.default_rng(0).uniform(-1, 1, each.numpy().shape)
                    each.assign(tf.cast(_wide(each) * (1 + nudge * noise), each.dtype))
                starts = {name: _wide(each) for name, each in weights.items()}
                found = {name: tf.convert_to_tensor(each).numpy() for name, each in (_named(run()) | named).items()}
                return found, {name: _wide(each) - starts[name] for name, each in weights.items()}

        def seconds(run: Callable[[], Any]) -> float:
            with keeping(variables):
                return seconds_a_call(lambda: lambda: (run(), tf.test.experimental.sync_devices()))

        (wanted, updates), (found, new_updates), (_, nudged) = results(before), results(after), results(before, _NUDGE)
        differences = [largest_difference(wanted, found)]
        # Adam scales even a gradient that is all rounding up to a whole step, so such an update says nothing.
        for name, update in updates.items():
            is_apart = numpy.nextafter(wanted[name], found[name]) != found[name]
            if _norm((update - new_updates[name]) * is_apart) > _MARGIN * _norm(update - nudged[name]):
                key = f"update of {name}"
                differences.append(largest_difference({key: update}, {key: new_updates[name]}))
        return Verification(*max(differences, key=lambda each: each[0]), seconds(before), seconds(after))

    def _traced(self, python_function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Traces with fixed random draws, and gives a call that runs on these arguments, and the concrete function."""
        function = tf.function(python_function, **self.jit_options)
        try:
            with fixed_draws():
                concrete = function.get_concrete_function(*args, **kwargs)
        except Exception as error:
            raise cannot_trace(self._original, error) from error
        if draws := list(filter(is_random, side_effects(concrete.graph))):
            raise HloscopeError(
                f"two runs cannot be compared: {', '.join(draws)} draws other numbers each time. Use a stateless op."
            )
        return functools.partial(function, *args, **kwargs), concrete


def _wide(variable: Any) -> Any:
    return numpy.asarray(variable.numpy(), "float64")


def _norm(array: Any) -> float:
    return float(numpy.linalg.norm(numpy.nan_to_num(array, posinf=0, neginf=0)))


def _named(results: Any) -> dict[str, Any]:
    """A sparse gradient counts by what an optimizer takes of it: the sum of its slices, and that of their squares."""

    def summed(x: Any) -> Any:
        if not isinstance(x, tf.IndexedSlices):
            return x
        squares = tf.IndexedSlices(x.values**2, x.indices, x.dense_shape)
        return {"sum of slices": tf.convert_to_tensor(x), "sum of squared slices": tf.convert_to_tensor(squares)}

    dense = tf.nest.map_structure(summed, results)
    paths = tf.__internal__.nest.yield_flat_paths(dense, expand_composites=True)
    leaves = zip(paths, tf.nest.flatten(dense, expand_composites=True), strict=True)
    return {f"result{''.join(f'[{key!r}]' for key in path)}": leaf for path, leaf in leaves if leaf is not None}
