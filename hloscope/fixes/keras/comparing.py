"""Runs one training step with and without the hooks, from the same state, and leaves the model as it was.

A trained weight counts through its gradient and through the optimizer's update of it. Adam scales even a gradient that
is all rounding up to a whole step, so updates are compared where the two gradients agree: there they must agree too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import keras
import numpy

from hloscope.fixes.keras.hooks import replaced
from hloscope.fixes.keras.regions import whole_step
from hloscope.fixes.plan import Edits
from hloscope.fixes.verification import Verification, largest_difference, seconds_a_call
from hloscope.model.errors import HloscopeError
from hloscope.runtime.keras_step import KerasSubject

Named = dict[str, Any]

_AGREEING = 1e-3
"""Two elements of a gradient count as the same up to this relative difference."""
_ALL_ROUNDING = 0.1
"""If two whole gradients differ by more than this share, their elements agree only by chance."""


@dataclass(frozen=True)
class _Trained:
    gradient: Any
    start: Any
    end: Any


@dataclass(frozen=True)
class _Outcome:
    kinds: dict[str, Named]
    """Values are grouped by kind, since each kind has its own scale below which a difference is rounding."""
    trained: dict[str, _Trained]
    seconds: float


def compare(
    subject: KerasSubject, before: AbstractContextManager[Any], after: AbstractContextManager[Any], planned: Edits = ()
) -> Verification:
    """Runs the step inside `before`, where the model is plain, and again inside `after`, where it is edited.

    The planner's edits are made on top of that.
    """
    leaves = [leaf for leaf in keras.tree.flatten(subject.args) if leaf is not None]
    if not all(hasattr(leaf, "__array__") for leaf in leaves):
        raise HloscopeError("verify() runs the step, so it takes a batch of real arrays, as in verify(x, y).")
    with subject.step() as step:
        with before:
            wanted = _run(subject, step, ())
        with after:
            found = _run(subject, step, planned)
    kinds = {**wanted.kinds, **found.kinds}
    differences = [largest_difference(wanted.kinds.get(kind, {}), found.kinds.get(kind, {})) for kind in kinds]
    for name in (name for name in wanted.trained if name in found.trained):
        old, new = _updates(wanted.trained[name], found.trained[name])
        differences.append(largest_difference({f"update of {name}": old}, {f"update of {name}": new}))
    return Verification(*max(differences, key=lambda each: each[0]), wanted.seconds, found.seconds)


def _updates(wanted: _Trained, found: _Trained) -> tuple[Any, Any]:
    """Gives both updates, made equal wherever rounding of the gradient or the weight explains their difference."""
    with numpy.errstate(all="ignore"):
        gradient, start = wanted.gradient.astype("float64"), wanted.start.astype("float64")
        error = numpy.abs(gradient - found.gradient.astype("float64"))
        counts = error <= _AGREEING * numpy.abs(gradient)
        counts &= numpy.linalg.norm(error) <= _ALL_ROUNDING * numpy.linalg.norm(gradient)
        counts &= numpy.nextafter(wanted.end, found.end) != found.end
        before, after = wanted.end.astype("float64") - start, found.end.astype("float64") - start
    return before, numpy.where(counts, after, before)


def _run(subject: KerasSubject, step: Any, planned: Edits) -> _Outcome:
    names: dict[int, str] = {}

    def with_gradients(*args: Any) -> tuple[Any, Named]:
        with _noting_gradients(subject, names) as gradients:
            return subject.model.train_step(*args), gradients

    array, function = keras.ops.convert_to_numpy, with_gradients
    if planned:
        from hloscope.fixes.keras.planned import edited_step

        function = edited_step(with_gradients, planned)
    with whole_step().runnable(subject, step, function) as (prepare, callbacks):
        starts = {id(variable): array(variable) for variable in subject.model.variables if id(variable) in names}
        logs, gradients, values = prepare()()
        kinds: dict[str, Named] = {
            "callbacks": {"the number of callbacks": callbacks},
            "logs": {".".join(map(str, path)): array(leaf) for path, leaf in keras.tree.flatten_with_path(logs)},
            "gradients": {f"gradient of {name}": array(gradient) for name, gradient in gradients.items()},
        }
        in_optimizer = {id(variable) for each in subject.optimizers().values() for variable in each.variables}
        trained = {}
        for variable, value in values:
            if name := names.get(id(variable)):
                trained[name] = _Trained(kinds["gradients"][f"gradient of {name}"], starts[id(variable)], array(value))
            else:
                # An optimizer names its variables as in "dense_kernel_velocity".
                kind = f"optimizer {variable.name.rpartition('_')[2]}" if id(variable) in in_optimizer else "state"
                _add(kinds.setdefault(kind, {}), variable.path, array(value))
        return _Outcome(kinds, trained, seconds_a_call(prepare))


def _add(named: Named, name: str, value: Any) -> str:
    """Stores the value under a new key, and returns that. Paths repeat where layers were built on their own."""
    key = f"{name} ({len(named)})" if name in named else name
    named[key] = value
    return key


@contextlib.contextmanager
def _noting_gradients(subject: KerasSubject, names: dict[int, str]) -> Iterator[Named]:
    """Collects the gradients that `train_step` hands to optimizers. `names` maps each variable's `id` to its key."""
    gradients: Named = {}

    def noting(optimizer: Any) -> Callable[..., Any]:
        method = getattr(optimizer, whole_step().APPLY)

        def apply(*args: Any, **kwargs: Any) -> Any:
            for variable, gradient in whole_step().gradients_in(optimizer, *args, **kwargs):
                if gradient is not None:
                    names[id(variable)] = _add(gradients, getattr(variable, "path", variable.name), gradient)
            return method(*args, **kwargs)

        return apply

    with contextlib.ExitStack() as stack:
        for optimizer in {id(each): each for each in subject.optimizers().values()}.values():
            stack.enter_context(replaced(optimizer, whole_step().APPLY, noting(optimizer)))
        yield gradients
