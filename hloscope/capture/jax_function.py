"""Compiles and measures JAX functions in this process."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy

from hloscope.capture.agent.jax_eager import JaxRecorder, argument_shapes
from hloscope.capture.agent.patching import patched
from hloscope.capture.agent.recording import is_out_of_memory
from hloscope.capture.subject import MADE_UP_ARGUMENTS, Measured, cannot_trace
from hloscope.model.errors import HloscopeError
from hloscope.model.names import JAX


@dataclass
class JaxSubject:
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    framework: str = JAX

    def lower(self) -> Any:
        if isinstance(self.function, jax.stages.Compiled):
            raise HloscopeError("a compiled function cannot be dumped any more. Pass the jitted or the lowered one.")
        if isinstance(self.function, jax.stages.Lowered):
            if self.args or self.kwargs:
                raise HloscopeError("a lowered function has its arguments already. Pass it alone.")
            return self.function
        jitted = self.function if hasattr(self.function, "lower") else jax.jit(self.function)
        try:
            with jax.disable_jit(False):
                return jitted.lower(*self.args, **self.kwargs)
        except Exception as error:
            raise cannot_trace(self.function, error) from error

    def dump(self, directory: str, options: Mapping[str, object] | None = None) -> None:
        lowered = self.lower()
        try:
            with _without_cache():
                lowered.compile(compiler_options={**(options or {}), **_dump_options(directory)})
        except Exception as error:
            if options and ("No such compile option" in str(error) or "While setting option" in str(error)):
                raise HloscopeError(f"JAX {jax.__version__} does not take this option ({str(error)[:80]})") from error
            if is_out_of_memory(error):
                raise
            raise cannot_trace(self.function, error) from error

    def measure(self, steps: int) -> Measured:
        if not callable(self.function):
            raise HloscopeError("a lowered function cannot run op by op. Pass the function and its arguments.")
        leaves = jax.tree_util.tree_leaves((self.args, self.kwargs))
        notes = [MADE_UP_ARGUMENTS] * any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
        recorder = JaxRecorder(whole_process=False)
        shapes = argument_shapes((self.args, self.kwargs))
        try:
            args, kwargs = jax.tree_util.tree_map(_on_device, (self.args, dict(self.kwargs)))
            with jax.disable_jit(), recorder.watching():
                for _ in range(steps):
                    gc.collect()
                    with recorder.step([args, kwargs], shapes):
                        self.function(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise HloscopeError(
                    f"the function failed when run op by op ({type(error).__name__}: {error})"
                ) from error
            if not recorder.series:
                recorder.end(shapes, out_of_memory=True)
        return Measured(list(recorder.series.values()), [], notes)


@contextlib.contextmanager
def dumping_compilations(directory: str) -> Iterator[None]:
    """XLA_FLAGS is read only once, so this goes through the private function that makes every compile's options."""
    try:
        from jax._src import compiler

        _ = compiler.get_compile_options
    except (ImportError, AttributeError):
        raise HloscopeError(
            f"capture() does not work with JAX {jax.__version__}. Use analyze() or `hloscope run`."
        ) from None

    def dumping(original: Any) -> Any:
        def get_compile_options(*args: Any, **kwargs: Any) -> Any:
            overrides = {**(kwargs.pop("env_options_overrides", None) or {}), **_dump_options(directory)}
            return original(*args, env_options_overrides=overrides, **kwargs)

        return get_compile_options

    jax.clear_caches()  # what was compiled before would otherwise be left out in silence
    with _without_cache(), patched(compiler, "get_compile_options", dumping):
        yield


def _dump_options(directory: str) -> dict[str, object]:
    return {"xla_dump_to": directory, "xla_dump_hlo_as_text": True, "xla_dump_hlo_module_re": ".*"}


@contextlib.contextmanager
def _without_cache() -> Iterator[None]:
    """A hit in the persistent cache writes no buffer assignment. Newer JAX remembers that the cache is on."""
    from jax.experimental.compilation_cache import compilation_cache

    if not (jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir):
        yield
        return
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()


def _on_device(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.numpy.broadcast_to(jax.random.key(0), leaf.shape)
        fill = 0.01 if jax.numpy.issubdtype(leaf.dtype, numpy.inexact) else 0
        return jax.device_put(numpy.full(leaf.shape, fill, leaf.dtype), leaf.sharding)
    return jax.device_put(leaf) if isinstance(leaf, numpy.ndarray) else leaf
