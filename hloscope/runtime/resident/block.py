"""Watches the resident arrays of this process for the length of a block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from hloscope.runtime.agent.patching import once_imported
from hloscope.runtime.agent.resident.watcher import Watcher
from hloscope.runtime.threads import is_own_work, shared

_FRAMEWORKS = {"jax": "jax_arrays", "tensorflow": "tf_arrays"}
_watchers: list[Watcher] = []


def _notice(name: str, arguments: Any, results: Any = ()) -> None:
    if not is_own_work():
        for watcher in tuple(_watchers):
            watcher.notice(name, arguments, results)


def _arrays(package: str) -> Any:
    return import_module(f"hloscope.runtime.agent.resident.{_FRAMEWORKS[package]}")


def _noticing(package: str) -> AbstractContextManager[None]:
    manager: AbstractContextManager[None] = _arrays(package).noticing_calls(_notice)
    return manager


_NOTICING = {package: shared(functools.partial(_noticing, package)) for package in _FRAMEWORKS}


@contextlib.contextmanager
def watching(counts: dict[str, Any]) -> Iterator[None]:
    """Fills `counts` as the block ends, whether or not it raises. A failure to count is put under "problem"."""
    watcher, failure = Watcher(), None
    with contextlib.ExitStack() as stack:

        def watch(package: str) -> None:
            try:
                stack.enter_context(_NOTICING[package]())
                watcher.frameworks.append(_arrays(package).Arrays())
            except (ImportError, AttributeError, RuntimeError) as error:
                counts["problem"] = repr(error)

        for package in _FRAMEWORKS:
            stack.enter_context(once_imported(package, functools.partial(watch, package)))
        _watchers.append(watcher)
        try:
            yield
        except BaseException as error:
            failure = error.__traceback__
            raise
        finally:
            _watchers.remove(watcher)
            try:
                counts.update(counts or watcher.finish(failure))
            except Exception as error:  # the block's own result matters more
                counts["problem"] = repr(error)
            del failure  # the traceback holds this frame, and the cycle would keep the block's arrays alive
