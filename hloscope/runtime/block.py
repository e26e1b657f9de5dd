"""Dumps whatever a block of code compiles, in whichever frameworks it uses."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from importlib import import_module

from hloscope.runtime.agent.patching import once_imported
from hloscope.runtime.threads import new_block


@contextlib.contextmanager
def dumping(directory: str) -> Iterator[None]:
    with new_block(directory) as block, contextlib.ExitStack() as stack:

        def watch(module: str) -> None:
            stack.enter_context(import_module(f"hloscope.runtime.{module}").dumping_compilations(block))

        # They end in reverse order. TensorFlow dumps as it ends, and numbers its modules after those that are there.
        for package, module in (("tensorflow", "tensorflow.function"), ("jax", "jax.block")):
            stack.enter_context(once_imported(package, functools.partial(watch, module)))
        yield
