"""Compiles the user's program as it is, and hands it to its framework's side of the search."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.shrinkable import OLDEST_JAX, OLDEST_TENSORFLOW_ON_CPU
from hloscope.fixes.search import Candidate, EditingProblem
from hloscope.fixes.task import Task
from hloscope.fixes.two_levels import TwoLevels
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.recognise import is_keras2_model, is_keras_model, subject_for


def started(
    function: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    target: Target | None,
    directory: str,
    budget_bytes: int | None,
) -> tuple[EditingProblem, Candidate]:
    task, subject = Task(function, args, kwargs, target, directory), subject_for(function, args, kwargs)
    if not callable(function):
        raise HloscopeError("a lowered function cannot be rewritten. Pass the function and its arguments.")
    if subject.framework == JAX and not is_keras_model(function) and (drafted := _drafted(task, subject, budget_bytes)):
        return drafted
    if is_tensorflow := subject.framework == TENSORFLOW:
        _check_stores(task)
    compiled = task.explain(subject)  # which also settles the framework of a plain function of NumPy arrays
    if subject.framework == TENSORFLOW:
        if not is_tensorflow:
            _check_stores(task)
        _check_schedule(compiled[1])
    return _problem(task, subject.framework, compiled[1]), Candidate((), (), *compiled)


def _drafted(task: Task, subject: Any, budget_bytes: int | None) -> tuple[EditingProblem, Candidate] | None:
    """Gives None unless the step is a JAX function for the local GPU."""
    check_jax_version()
    from hloscope.fixes.jax import drafts
    from hloscope.fixes.jax.function_problem import FunctionProblem
    from hloscope.runtime.jax.function import JaxSubject

    if not isinstance(subject, JaxSubject) or not drafts.wants_drafts(task):
        return None
    files, before, is_draft = drafts.compile_original(task, subject, budget_bytes)
    problem = FunctionProblem(task, before)
    if is_draft:
        problem.notes.append(drafts.NOTE)
    return problem, Candidate((), (), files, before)


def _problem(task: Task, framework: str, before: Explanation) -> EditingProblem:
    if is_keras2_model(task.function):
        from hloscope.fixes.tensorflow.keras2 import Keras2Problem

        return TwoLevels(Keras2Problem(task), before)
    if is_keras_model(task.function):
        from hloscope.fixes.keras.problem import KerasProblem

        return TwoLevels(KerasProblem(task, before), before)
    if framework == JAX:
        check_jax_version()
        from hloscope.fixes.jax.function_problem import FunctionProblem

        return FunctionProblem(task, before)

    from hloscope.fixes.tensorflow.problem import TensorFlowProblem

    return TwoLevels(TensorFlowProblem(task), before)


def _check_stores(task: Task) -> None:
    from hloscope.fixes.tensorflow.stores import refuse_stores

    if not (is_keras_model(task.function) or is_keras2_model(task.function)):
        refuse_stores(task.function, task.args, task.kwargs)


def _check_schedule(explanation: Explanation) -> None:
    import tensorflow as tf

    if not explanation.has_timeline and explanation.dump.backend == "cpu":
        oldest = ".".join(map(str, OLDEST_TENSORFLOW_ON_CPU))
        raise HloscopeError(
            f"shrink() needs the order of the compiled instructions, and TensorFlow {tf.__version__} has not given it. "
            f"On a CPU, that takes TensorFlow {oldest} or newer. Run: pip install -U tensorflow. "
            "`hloscope run` works with this version, and names the edits to make by hand."
        )


def check_jax_version(feature: str = "shrink()") -> None:
    """This must run before the rewrites are imported, since they use names that older versions lack."""
    import jax

    if jax.__version_info__ < OLDEST_JAX:
        raise HloscopeError(
            f"{feature} needs JAX 0.10 or newer, and this is {jax.__version__}. Run: pip install -U jax. "
            "analyze() works with this version, and names the edits to make by hand."
        )
