"""The way into each framework's side. That side is imported only once the script has imported the framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from hloscope.fixes.scripts.session import Session
from hloscope.fixes.starting import check_jax_version
from hloscope.frameworks.base import JAX
from hloscope.model.targets import Target
from hloscope.runtime.dry.course import Course

FRAMEWORKS = (JAX,)
_FEATURE = "Shrinking or planning a whole script"


@contextlib.contextmanager
def shrinking_in(package: str, session: Session) -> Iterator[None]:
    if package not in FRAMEWORKS:
        yield
        return
    check_jax_version(_FEATURE)
    from hloscope.fixes.scripts import jax_shrinking

    with jax_shrinking.shrinking(session):
        yield


@contextlib.contextmanager
def dry_running(
    package: str, session: Session | None, course: Course, target: Callable[[], Target | None]
) -> Iterator[None]:
    """Without a session nothing is planned, and large computations are only skipped."""
    with course.guard.watching():
        if package not in FRAMEWORKS:
            yield
            return
        check_jax_version(_FEATURE)
        from hloscope.fixes.scripts.jax_dry_run import DryRun

        with DryRun(session, course, target).watching():
            yield
