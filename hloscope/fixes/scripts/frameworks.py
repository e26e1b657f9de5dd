"""The way into each framework's side. That side is imported only once the script has imported the framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from hloscope.fixes.scripts.session import Session
from hloscope.fixes.starting import check_jax_version
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.model.targets import Target
from hloscope.runtime.dry.course import Course

FRAMEWORKS = (JAX, TENSORFLOW)
_FEATURE = "Shrinking or planning a whole script"


def shrinking_in(package: str, session: Session) -> AbstractContextManager[None]:
    if package == TENSORFLOW:
        from hloscope.fixes.scripts import tensorflow_calls

        return tensorflow_calls.shrinking(session)
    check_jax_version(_FEATURE)
    from hloscope.fixes.scripts import jax_shrinking

    return jax_shrinking.shrinking(session)


@contextlib.contextmanager
def dry_running(
    package: str, session: Session | None, course: Course, target: Callable[[], Target | None]
) -> Iterator[None]:
    """Without a session nothing is planned, and JAX's large computations are only skipped."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(course.guard.watching())
        if package == JAX:
            check_jax_version(_FEATURE)
            from hloscope.fixes.scripts.jax_dry_run import DryRun

            stack.enter_context(DryRun(session, course, target).watching())
        elif session:
            from hloscope.fixes.scripts import tensorflow_calls

            stack.enter_context(tensorflow_calls.dry_running(session, course, target))
        yield
