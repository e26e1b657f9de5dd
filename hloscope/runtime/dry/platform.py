"""Tells the user's own code that it runs on the target's platform, so that it takes the branches of a real run.

JAX and the installed libraries go on seeing the CPU, on which the small computations really run.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from hloscope.model.targets import Target
from hloscope.runtime.agent.patching import is_users, patched

_TAKE_A_BACKEND = {"devices": 0, "device_count": 0, "local_device_count": 0, "local_devices": 1}
"""Each of these functions of JAX takes a platform's name at this position, or as `backend`."""
_NAMES = {"gpu": ("gpu", "cuda"), "tpu": ("tpu",)}


@contextlib.contextmanager
def answering_as(target: Callable[[], Target | None]) -> Iterator[None]:
    def answer(real: str) -> str:
        asker = sys._getframe(2)
        is_jax = asker.f_globals.get("__name__", "").startswith("jax.")  # which need not lie in site-packages
        wanted = target() if is_users(asker.f_code.co_filename) and not is_jax else None
        return wanted.backend if wanted else real

    def on_the_cpu(position: int, original: Any) -> Any:
        @functools.wraps(original)
        def ask(*args: Any, **kwargs: Any) -> Any:
            name = args[position] if len(args) > position else kwargs.get("backend")
            if name and (wanted := target()) and name in _NAMES[wanted.backend]:
                return original(*args[:position], **{**kwargs, "backend": "cpu"})
            return original(*args, **kwargs)

        return ask

    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(jax, "default_backend", lambda real: lambda: answer(real())))
        stack.enter_context(patched(jax.Device, "platform", lambda real: property(lambda at: answer(real.__get__(at)))))
        for name, position in _TAKE_A_BACKEND.items():
            stack.enter_context(patched(jax, name, functools.partial(on_the_cpu, position)))
        yield
