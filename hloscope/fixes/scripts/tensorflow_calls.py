"""Follows the `tf.function`s of a script: it shrinks the compiled ones, or in a dry run plans them and runs none."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from hloscope.fixes.scripts.session import Session
from hloscope.fixes.scripts.tensorflow_step import TensorFlowStep, has_gradient
from hloscope.fixes.tensorflow import internals, retracing
from hloscope.frameworks.base import TENSORFLOW
from hloscope.model.targets import Target
from hloscope.model.units import MIB
from hloscope.runtime.agent import tf_eager
from hloscope.runtime.agent.patching import patched
from hloscope.runtime.dry.course import Course
from hloscope.runtime.tensorflow.compiled_form import Arguments, outside_graphs, packed_like, tensors_in, when_running
from hloscope.runtime.threads import is_own_work, shared

Runner = Callable[..., Any]

_MOST_ZERO_BYTES = 512 * MIB
"""TensorFlow has no tensor that takes no memory, so a dry run ends where a skipped step's results would take more."""
_followers: list[_Follower] = []
_this_thread = threading.local()


class _Follower(ABC):
    sees_every_call = False
    """If true, a call from a graph goes through Python each time, even if its shapes are known when it is traced."""

    def __init__(self) -> None:
        self._runners: weakref.WeakKeyDictionary[Any, dict[Any, Runner]] = weakref.WeakKeyDictionary()

    @abstractmethod
    def concerns(self, function: Any, trace: Callable[[], Any]) -> bool: ...

    @abstractmethod
    def runner_for(self, function: Any, concrete: Any, arguments: Arguments) -> Runner:
        """Gives what is called in the function's place. It is asked once for each trace and set of shapes."""

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(args, kwargs)
        concrete = _traced(function, arguments)
        known, shapes = self._runners.setdefault(concrete, {}), tuple(arguments.specs)
        with _inside(True):
            if shapes not in known:
                with outside_graphs():
                    known[shapes] = self.runner_for(function, concrete, arguments)
            return known[shapes](*args, **kwargs)


class _Shrinking(_Follower):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def concerns(self, function: Any, trace: Callable[[], Any]) -> bool:
        """Inside another graph only a training step is followed, since that graph may be exported."""
        if self._session.plans is not None and not self._session.has_plan_for(
            TENSORFLOW, tf_eager.function_name(function)
        ):
            return False
        return tf_eager.is_compiled(function) and (tf.executing_eagerly() or has_gradient(trace()))

    def runner_for(self, function: Any, concrete: Any, arguments: Arguments) -> Runner:
        step = TensorFlowStep(function, concrete, arguments)
        with _without_new_dumps(self._session.dump_folder()):
            edits = self._session.edits_for(step)
        return (lambda *args, **kwargs: step.edited(edits).call(args, kwargs)) if edits else function


class _DryRun(_Follower):
    sees_every_call = True

    def __init__(self, session: Session, course: Course, target: Callable[[], Target | None]) -> None:
        super().__init__()
        self._session, self._course, self._target = session, course, target

    def concerns(self, function: Any, trace: Callable[[], Any]) -> bool:
        """Keras turns `jit_compile` on only where it finds a GPU, so any function with a gradient is a step here.

        One that only calls a step has no gradient left, since that call was replaced while it was traced.
        """
        return tf_eager.is_compiled(function) or has_gradient(trace())

    def runner_for(self, function: Any, concrete: Any, arguments: Arguments) -> Runner:
        step, course = TensorFlowStep(function, concrete, arguments, self._target()), self._course
        if not tf_eager.is_compiled(function):
            self._session.listener.say(f"{step.name} has no jit_compile=True here, and is planned as if it had.")
        self._session.edits_for(step)
        course.note_new_program()
        results = step.results()

        def skip(*args: Any, **kwargs: Any) -> Any:
            if step.has_gradient:
                course.before_step(step.name)
            else:
                course.before_repeat()
            course.note_made_up()
            if sum(map(tf_eager.size_of, tensors_in(results))) > _MOST_ZERO_BYTES:
                course.before_read(", ".join(tf_eager.argument_shapes(results)))
            return packed_like(results, [tf.zeros(each.shape, each.dtype) for each in tensors_in(results)])

        return skip


@contextlib.contextmanager
def shrinking(session: Session) -> Iterator[None]:
    """A graph from before the block has the plain step inside it, and is therefore traced again."""
    with (
        _followed_by(_Shrinking(session)),
        retracing.retraced(lambda function: not tf_eager.is_compiled(function) and not retracing.is_untraced(function)),
    ):
        yield


def dry_running(session: Session, course: Course, target: Callable[[], Target | None]) -> AbstractContextManager[None]:
    return _followed_by(_DryRun(session, course, target))


@contextlib.contextmanager
def _followed_by(follower: _Follower) -> Iterator[None]:
    """Holds for every thread. Of several blocks, the one that was entered last applies."""
    _followers.append(follower)
    try:
        with _intercepting():
            yield
    finally:
        _followers.remove(follower)


@shared
def _intercepting() -> AbstractContextManager[None]:
    def wrap(original: Runner) -> Runner:
        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _followers or not isinstance(function, internals.Function) or _is_left_alone():
                return original(function, *args, **kwargs)
            return _followed_call(_followers[-1], original, function, args, kwargs)

        internals.autograph_artifact(call)
        return call

    return patched(internals.Function, "__call__", wrap)


def _followed_call(
    follower: _Follower, original: Runner, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    arguments = Arguments.of(args, kwargs)
    if not follower.concerns(function, functools.partial(_traced, function, arguments)):
        with _inside(tf_eager.is_compiled(function)):
            return original(function, *args, **kwargs)
    if tf.executing_eagerly() or (arguments.has_known_shapes and not follower.sees_every_call):
        return follower.call(function, *args, **kwargs)
    return when_running(functools.partial(follower.call, function), arguments, _traced(function, arguments))


def _is_left_alone() -> bool:
    """That holds for hloscope's own calls, and for those in a compiled function, in a replica or under a tape."""
    is_inside = getattr(_this_thread, "is_inside", False) or internals.could_possibly_record()
    is_in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    return is_inside or is_in_replica or is_own_work() or tf.config.functions_run_eagerly()


def _traced(function: Any, arguments: Arguments) -> Any:
    """Gives the function's own trace for these arguments, which its call would use."""
    args, kwargs = arguments.with_tensors(arguments.specs)
    with _inside(tf_eager.is_compiled(function)), outside_graphs():
        return function.get_concrete_function(*args, **kwargs)


@contextlib.contextmanager
def _inside(is_inside: bool) -> Iterator[None]:
    earlier, _this_thread.is_inside = getattr(_this_thread, "is_inside", False), is_inside
    try:
        yield
    finally:
        _this_thread.is_inside = earlier


@contextlib.contextmanager
def _without_new_dumps(folder: str | None) -> Iterator[None]:
    """XLA_FLAGS makes TensorFlow dump each candidate too, and the original would then pass for the step that ran."""

    def paths() -> set[str]:
        return {entry.path for entry in os.scandir(folder)} if folder and os.path.isdir(folder) else set()

    earlier = paths()
    try:
        yield
    finally:
        for path in paths() - earlier:
            os.unlink(path)
