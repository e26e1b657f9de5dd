"""Which captures a thread's compilations belong to, and changes to a framework that several threads need at once.

A capture covers the thread that opened it, and the threads that are started from its block.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hloscope.runtime.agent.patching import patched

# Measuring, and compiling for TensorFlow, switch modes of the whole process. So threads take turns at them.
PROCESS_MODES = threading.RLock()


@dataclass(eq=False)
class Block:
    directory: str
    thread: threading.Thread = field(default_factory=threading.current_thread)
    is_open: bool = True
    tensorflow_calls: dict[object, Any] = field(default_factory=dict)
    """These calls are compiled when the block ends. They are keyed by function and argument shapes."""


_blocks: weakref.WeakKeyDictionary[threading.Thread, tuple[Block, ...]] = weakref.WeakKeyDictionary()
_IS_OWN_WORK = ContextVar("hloscope_is_own_work", default=False)


def shared(change: Callable[[], AbstractContextManager[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Makes a change when its first user enters, and undoes it when the last one leaves, in whichever order."""
    lock, stack, users = threading.Lock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    def using() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                stack.enter_context(change())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    stack.close()

    return using


def open_blocks() -> tuple[Block, ...]:
    """Returns the blocks that cover this thread, the innermost last."""
    return tuple(block for block in _blocks.get(threading.current_thread(), ()) if block.is_open)


@contextlib.contextmanager
def new_block(directory: str) -> Iterator[Block]:
    block = Block(directory)
    _blocks[block.thread] = (*open_blocks(), block)
    try:
        with _following_new_threads():
            yield block
    finally:
        block.is_open = False


@contextlib.contextmanager
def outside_blocks() -> Iterator[None]:
    """What hloscope compiles for itself is no part of the user's capture, and is not shrunk with the user's script."""
    thread, blocks = threading.current_thread(), open_blocks()
    _blocks[thread], token = (), _IS_OWN_WORK.set(True)
    try:
        yield
    finally:
        _blocks[thread] = blocks
        _IS_OWN_WORK.reset(token)


def is_own_work() -> bool:
    return _IS_OWN_WORK.get()


@shared
def _following_new_threads() -> AbstractContextManager[None]:
    def inheriting(original: Any) -> Any:
        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            _blocks[thread] = open_blocks()
            original(thread)

        return start

    return patched(threading.Thread, "start", inheriting)
