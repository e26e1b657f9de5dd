"""Dumps whatever a block of code compiles, in whichever frameworks it uses."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from importlib import import_module

from hloscope.capture.agent.patching import once_imported


@contextlib.contextmanager
def dumping(directory: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def watch(module: str) -> None:
            stack.enter_context(import_module(f"hloscope.capture.{module}").dumping_compilations(directory))

        for package, module in (("jax", "jax_function"), ("tensorflow", "tf_function")):
            stack.enter_context(once_imported(package, functools.partial(watch, module)))
        yield
