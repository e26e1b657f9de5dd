"""Makes TensorFlow write the user's line into the dump.

XLA's metadata shows the innermost frame of each op's stack, which in recent versions is always TensorFlow's `ops.py`.
Skipping frames until the innermost is the user's changes nothing else. The level must be counted on the stack that
TensorFlow returns, because AutoGraph maps and filters frames; filtering out library files instead crashes.
"""

from __future__ import annotations

import contextlib
import inspect
import os
from typing import Any

from .patching import is_ours, is_users, patched

_SHRINK = os.path.join("hloscope", "fixes", "")  # its wrappers stand between the user's line and the op


def users_lines() -> contextlib.AbstractContextManager[None]:
    """Patches TensorFlow for the length of a block.

    On a version that lacks the hook it does nothing, and op names remain.
    """
    try:
        from tensorflow.python.util import tf_stack

        if "stacklevel" in inspect.signature(tf_stack.extract_stack).parameters:
            return patched(tf_stack, "extract_stack", _skipping_libraries)
    except (ImportError, AttributeError, ValueError):
        pass
    return contextlib.nullcontext()


def _skipping_libraries(original: Any) -> Any:
    def extract_stack(stacklevel: int = 1) -> Any:
        stack = original(stacklevel + 1)
        try:
            for skipped, frame in enumerate(reversed(list(stack))):
                if is_ours(frame.filename) and frame.filename != __file__ and _SHRINK not in frame.filename:
                    break  # whatever called `analyze` made none of the ops
                if is_users(frame.filename):
                    return original(stacklevel + 1 + skipped) if skipped else stack
        except Exception:  # a line number is never worth the user's program
            pass
        return stack

    return extract_stack
