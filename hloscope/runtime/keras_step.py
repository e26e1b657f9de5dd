"""A Keras 3 model's training step, on either backend, without touching the model's weights or optimizer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.argument_names import Leaf
from hloscope.runtime.subject import FunctionSubject, Measured, Options, cannot_trace

NOT_COMPILED = (
    "The model's jit_compile is off, so `fit` does not run the program that these figures are of. Pass "
    "jit_compile=True to model.compile."
)


def keras_subject(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> KerasSubject:
    if keras.backend.backend() not in (JAX, TENSORFLOW):
        raise HloscopeError("only Keras models on JAX or TensorFlow can be passed. Use `hloscope run` on the script.")
    check_built(model)
    return KerasSubject(model, batch_of(args, kwargs), keras.backend.backend())


def check_built(model: Any) -> None:
    # A model with a `train_step` and no `call`, such as a GAN, is never built itself.
    is_built = model.built or (model.layers and all(layer.built for layer in model.layers))
    if not is_built or getattr(model, "optimizer", None) is None:
        raise HloscopeError("the model has no training step yet. Build it, and call model.compile(optimizer, loss).")


def batch_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    names = ("x", "y", "sample_weight")
    data = (*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs))
    if not 1 <= len(data) <= 3 or len(data) != len(args) + len(kwargs):
        raise HloscopeError("a Keras model takes one batch, as in analyze(model, x, y), and optionally sample_weight.")
    return data


@dataclass
class KerasSubject:
    model: Any
    args: tuple[Any, ...]
    framework: str
    can_donate: bool = False
    """The step donates its state already, and the batch is not ours to give away."""
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """The step is made and traced inside this block, which may edit the model."""

    def dump(self, directory: str, options: Options) -> None:
        with self.step() as step:
            step.dump(directory, options)

    def plan(self, directory: str, target: Target, options: Options) -> None:
        with self.step() as step:
            step.plan(directory, target, options)

    def measure(self, steps: int) -> Measured:
        with self.step() as step:
            measured: Measured = step.measure(steps)
        return measured

    def graph_mode_bytes(self, steps: int) -> int:
        with self.step() as step:
            return int(step.graph_mode_bytes(steps))

    def leaves(self) -> Mapping[str, Leaf]:
        if self.framework != JAX:
            return {}
        with self.step():
            return {
                f"state[{group}][{at}]": Leaf(variable.path, tuple(variable.shape))
                for group, variables in enumerate(self.state())
                for at, variable in enumerate(variables)
            }

    @property
    def batch(self) -> Any:
        """Returns the batch as `fit` hands it to `train_step`."""
        return self.args if len(self.args) > 1 else self.args[0]

    def state(self) -> tuple[list[Any], ...]:
        """Returns the variables in the groups in which `train_step` takes them on JAX."""
        model = self.model
        return (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )

    def optimizers(self) -> dict[str, Any]:
        """Returns the model's optimizers by attribute. A `train_step` of the user's may have several."""
        return {name: each for name, each in vars(self.model).items() if isinstance(each, keras.Optimizer)}

    @contextlib.contextmanager
    def step(self) -> Iterator[Any]:
        """Yields the framework's subject.

        Tracing builds an optimizer, so one that is not built yet is swapped for a twin.
        """
        model, own = self.model, self.optimizers()
        unbuilt = {id(each): each for each in own.values() if not each.built}
        try:
            twins = {key: type(each).from_config(each.get_config()) for key, each in unbuilt.items()}
            vars(model).update({name: twins.get(id(each), each) for name, each in own.items()})
            if not model.optimizer.built and (self.framework == JAX or len(own) == 1):
                model.optimizer.build(model.trainable_variables)
            with self.around():
                yield self._jax_step() if self.framework == JAX else self._tensorflow_step()
        finally:
            vars(model).update(own)

    def _tensorflow_step(self) -> FunctionSubject:
        from hloscope.runtime.tensorflow.function import TensorFlowSubject

        def train_step(*data: Any) -> Any:
            return self.model.train_step(data if len(data) > 1 else data[0])

        return TensorFlowSubject(train_step, self.args, {})

    def _jax_step(self) -> FunctionSubject:
        import jax

        from hloscope.runtime.jax.function import JaxSubject

        model = self.model
        try:
            model._symbolic_build(data_batch=keras.tree.map_structure(_symbolic, self.args))  # the metrics' variables
        except Exception as error:
            raise cannot_trace(model, error) from error
        state = tuple([variable.value for variable in group] for group in self.state())
        return JaxSubject(jax.jit(untraced(model.train_step), donate_argnums=0), (state, self.batch), {})


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the block. It writes to `__dict__`, since Keras would track a value given to `setattr`."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(earlier)


def untraced(train_step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a step in a new function.

    JAX keeps the trace of a bound method, and would miss any change to the layers.
    """

    @functools.wraps(train_step)
    def fresh(*args: Any, **kwargs: Any) -> Any:
        return train_step(*args, **kwargs)

    return fresh


def _symbolic(leaf: Any) -> Any:
    return None if leaf is None else keras.KerasTensor(leaf.shape, keras.backend.standardize_dtype(leaf.dtype))
