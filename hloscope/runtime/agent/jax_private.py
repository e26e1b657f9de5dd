"""Every private name of JAX and jaxlib that the agent patches. Each patch lasts as long as the given `ExitStack`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .patching import patched

COMPILER_MODULES = ("jax._src.core", "jax._src.mesh", "jax._src.interpreters", "jax._src.stages")
"""The classes of these modules describe programs, so the search for arrays does not enter them."""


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


def on_each_call(stack: ExitStack, after_fast: Callable[..., None], before_slow: Callable[[str, Any], None]) -> None:
    """Follows every call of a compiled program, and leaves the C++ fast path on.

    That path calls a hook with the function, its arguments, its keywords and its results. A first call, or a program
    with effects, goes through Python instead, and `before_slow` gets the executable's name and the flat arguments.
    """

    def wrap(original: Any) -> Any:
        def call(executable: Any, *args: Any) -> Any:
            before_slow(executable.name, args)
            return original(executable, *args)

        return call

    def chain(state: Any) -> Any:
        chained = _ChainedHook(state, after_fast)
        stack.callback(chained.close)
        return chained

    if hasattr(importlib.import_module("jax._src.api"), "_post_hook_state"):  # without it, steps are not counted
        _patch(stack, "jax._src.api", "_post_hook_state", chain)
        _patch(stack, "jax._src.interpreters.pxla", "ExecuteReplicated.__call__", wrap)


class _ChainedHook:
    """Stands in for the place where JAX keeps its one hook, and puts ours before whatever JAX sets there.

    JAX uses the hook for `jax_debug_nans`, and sets it to None whenever one of its own functions turns that off.
    """

    def __init__(self, state: Any, ours: Callable[..., None]) -> None:
        self._state, self._ours, self._is_open = state, ours, True
        self.place: Any = getattr(state, "place", state)  # a capture may run under `hloscope run`
        self._change(lambda hook: functools.partial(self._call, hook))

    def set_global(self, hook: Any) -> None:
        self._state.set_global(functools.partial(self._call, hook))

    def set_local(self, hook: Any) -> None:
        self._state.set_local(functools.partial(self._call, hook))

    def close(self) -> None:
        """Other threads keep their own hook until JAX sets it again, and it then only passes calls on."""
        self._is_open = False
        self._change(lambda hook: hook.args[0] if getattr(hook, "func", None) == self._call else hook)

    def _change(self, change: Callable[[Any], Any]) -> None:
        self.place.set_global(change(self.place.get_global()))
        if self.place.get_local() is not importlib.import_module("jax._src.config").config_ext.unset:
            self.place.set_local(change(self.place.get_local()))

    def _call(self, theirs: Any, *call: Any) -> None:
        if self._is_open:
            self._ours(*call)
        if theirs:
            theirs(*call)


def has_started() -> bool:
    return bool(importlib.import_module("jax._src.xla_bridge")._backends)


def array_class() -> Any:
    return importlib.import_module("jax._src.array").ArrayImpl


def without_key_type(value: Any) -> Any:
    """Gives the integers that hold an array of random keys, and any other value as it is."""
    return value._base_array if type(value).__name__ == "PRNGKeyArray" else value


def shards_of(array: Any) -> list[Any]:
    """Gives the arrays that stand for this one on each device. JAX lists them among the live arrays too."""
    return list(array._arrays) if len(array.sharding.device_set) > 1 and not array.is_deleted() else [array]
