"""Lets cuDNN attention be traced and planned with neither a GPU nor cuDNN at hand."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from hloscope.runtime.agent.patching import patched
from hloscope.runtime.jax.private.missing import needed_for

UNBUILT = "$unbuilt"


class _Either:
    """Takes a module's place. It has the attributes of `made_up()` if that gives any, and otherwise the module's."""

    def __init__(self, made_up: Callable[[], Any], module: Any) -> None:
        self._made_up, self._module = made_up, module

    def __getattr__(self, name: str) -> Any:
        if hasattr(made_up := self._made_up(), name):
            return getattr(made_up, name)
        if self._module is None:  # JAX would have tested for this, and raised the same
            raise RuntimeError("cuDNN is not detected.")
        return getattr(self._module, name)


@contextlib.contextmanager
def answering_for_gpu(capability: Callable[[], str | None], cudnn_version: int) -> Iterator[None]:
    """While `capability` gives one, such as "9.0", JAX takes such a GPU to be at hand, with this version of cuDNN.

    Keras imports JAX's checks to choose its kind of attention, so it gets the same answers.
    """

    def gpu() -> Any:
        if (found := capability()) is None:
            return None
        return SimpleNamespace(
            cudnn_get_version=lambda: cudnn_version,
            get_backend=lambda: SimpleNamespace(platform_version="cuda"),
            local_devices=lambda backend: [SimpleNamespace(compute_capability=found)],
        )

    with contextlib.ExitStack() as stack:
        with needed_for("Planning for a GPU", "Plan a dump instead."):
            from jax._src.cudnn import fused_attention_stablehlo as attention

            for name in ("cuda_versions", "xla_bridge"):
                stack.enter_context(patched(attention, name, lambda module: _Either(gpu, module)))
        yield


@contextlib.contextmanager
def attention_left_unbuilt(applies: Callable[[], bool]) -> Iterator[None]:
    """Lowers cuDNN attention to a call of the same shapes and layouts, under a name that XLA does not know.

    XLA would ask cuDNN to build the kernel before it plans any memory, which fails without the card.
    """

    def renaming(original: Callable[..., str]) -> Callable[..., str]:
        return lambda *args, **kwargs: original(*args, **kwargs) + (UNBUILT if applies() else "")

    with contextlib.ExitStack() as stack:
        with needed_for("Planning for a GPU", "Plan a dump instead."):
            from jax._src.cudnn import fused_attention_stablehlo as attention

            for name in ("get_custom_call_name", "get_fp8_custom_call_name"):
                stack.enter_context(patched(attention, name, renaming))
        yield
