"""`target`, and the target that is in force."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from hloscope.model.targets import Target

_CURRENT: ContextVar[Target | None] = ContextVar("hloscope_target", default=None)


class Devices(Sequence[Any]):
    """A target's JAX devices. They are made on first use, so that a TensorFlow program never imports JAX."""

    def __init__(self, target: Target) -> None:
        self._target = target

    @cached_property
    def _devices(self) -> list[Any]:
        from hloscope.runtime.targets.absent_devices import devices_of

        return list(devices_of(self._target))

    def __len__(self) -> int:
        return self._target.count

    def __getitem__(self, index: Any) -> Any:
        return self._devices[index]

    def __repr__(self) -> str:
        return f"<devices of the target {self._target.name}>"


@contextlib.contextmanager
def target(name: str | os.PathLike[str]) -> Iterator[Devices]:
    """Inside the block, `load`, `analyze`, `trials`, `fit` and `diff` compile for a device that need not be at hand.

    `name` is a device and a count, such as "h100", "a100-40gb", "h100x8" or "tpu-v5e-8", or the path of a GPU dump's
    gpu_target_config.pbtxt. The block's value is the target's devices, for a `jax.sharding.Mesh`. Nothing can run on
    them. Blocks nest, and each holds only in the thread or task that entered it.

    >>> with target("h100x8") as devices:
    ...     len(devices)
    8
    """
    from hloscope.runtime.agent.patching import once_imported
    from hloscope.runtime.targets.names import target_named

    def trace_for_it() -> None:
        from hloscope.runtime.jax.target import tracing_for

        stack.enter_context(tracing_for(current_target))

    chosen = target_named(os.fspath(name))
    token = _CURRENT.set(chosen)
    try:
        with contextlib.ExitStack() as stack, once_imported("jax", trace_for_it):
            yield Devices(chosen)
    finally:
        _CURRENT.reset(token)


def current_target() -> Target | None:
    return _CURRENT.get()
