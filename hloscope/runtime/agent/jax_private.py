"""Every private name of JAX and jaxlib that the agent patches. Each patch lasts as long as the given `ExitStack`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .patching import patched


def _patch(stack: ExitStack, module: str, name: str, wrap: Callable[[Any], Any]) -> None:
    *classes, attribute = name.split(".")
    try:
        stack.enter_context(
            patched(functools.reduce(getattr, classes, importlib.import_module(module)), attribute, wrap)
        )
    except (ImportError, AttributeError):
        raise RuntimeError(f"this version of JAX has no {module}.{name}") from None


def keep_cache_off(stack: ExitStack) -> None:
    """A hit in the compilation cache dumps no plan, and a script can overrule JAX_ENABLE_COMPILATION_CACHE."""
    _patch(stack, "jax._src.compilation_cache", "_is_cache_enabled", lambda _: lambda: False)


def wrap_gpu_options(stack: ExitStack, wrap: Callable[[Any], Any]) -> None:
    """Wraps the function that reads the options of the GPU's pool from the environment."""
    _patch(stack, "jaxlib.xla_client", "generate_pjrt_gpu_plugin_options", wrap)


def before_compiling(stack: ExitStack, notice: Callable[[], None]) -> None:
    def wrap(original: Any) -> Any:
        def compile_or_get_cached(*args: Any, **kwargs: Any) -> Any:
            notice()
            return original(*args, **kwargs)

        return compile_or_get_cached

    _patch(stack, "jax._src.compiler", "compile_or_get_cached", wrap)


def before_each_step(stack: ExitStack, notice: Callable[[str], None]) -> None:
    """Gives `notice` the name of each executable that has a gradient, just before it runs."""

    @functools.lru_cache(maxsize=4096)
    def has_gradient(executable: Any) -> bool:
        return any("transpose(jvp(" in module.to_string() for module in executable.xla_executable.hlo_modules())

    def wrap(original: Any) -> Any:
        def call(executable: Any, *args: Any) -> Any:
            if has_gradient(executable):
                notice(executable.name)
            return original(executable, *args)

        return call

    # Every executable runs through `ExecuteReplicated`, once the two ways around Python are closed.
    _patch(stack, "jax._src.interpreters.pxla", "ExecuteReplicated.__call__", wrap)
    _patch(
        stack, "jax._src.interpreters.pxla", "MeshExecutable.create_cpp_call", lambda _: lambda *args, **kwargs: None
    )
    _patch(stack, "jax._src.pjit", "_get_fastpath_data", lambda _: lambda *args, **kwargs: None)
