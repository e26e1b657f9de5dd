"""JAX's devices for a target. They can be compiled for and put in a mesh, but hold no memory and run nothing."""

from __future__ import annotations

import functools
import importlib
import sys
from importlib import metadata
from typing import Any

from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.targets import tpu

_PLUGINS = {"jax-cuda13-pjrt": "jax_plugins.xla_cuda13", "jax-cuda12-pjrt": "jax_plugins.xla_cuda12"}
_INSTALL = 'Install the extra: pip install ".[gpu]"'


def devices_of(target: Target) -> list[Any]:
    """Returns a target's devices, which are the same objects each time.

    It raises `HloscopeError` with what is missing.
    """
    if target.backend == "tpu":
        return list(tpu.devices_of(target))
    check_gpu_compiler()
    return list(_gpus(target.spec, target.count))


def check_gpu_compiler() -> None:
    """Raises `HloscopeError` if XLA's GPU compiler is not installed. It imports nothing, so it is quick."""
    if sys.platform != "linux":
        raise HloscopeError(
            f"XLA's GPU compiler exists only for Linux, and this is {sys.platform}. "
            "Plan in a Linux container or in WSL; neither needs a GPU."
        )
    jaxlib = _version("jaxlib")
    plugins = {name: version for name in _PLUGINS if (version := _version(name))}
    if jaxlib is None or not plugins:
        raise HloscopeError(f"Planning for a GPU needs JAX and its CUDA plugin, but no GPU or driver. {_INSTALL}")
    for name, version in plugins.items():
        if version != jaxlib:
            raise HloscopeError(f"{name} is {version}, but jaxlib is {jaxlib}. Run: pip install {name}=={jaxlib}")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _gpus(spec: str, count: int) -> tuple[Any, ...]:
    from jax.experimental import topologies

    describe = functools.partial(topologies.get_topology_desc, "", "cuda", target_config=spec, topology=f"1x1x{count}")
    try:
        try:
            return tuple(describe().devices)
        except NotImplementedError:
            _load_plugin_unchecked()
            return tuple(describe().devices)
    except (RuntimeError, ImportError) as error:
        raise HloscopeError(f"JAX's CUDA plugin cannot compile for this GPU ({error}).") from None


def _load_plugin_unchecked() -> None:
    """Unless JAX is held to the CPU, it drops a plugin whose CUDA libraries are missing. Compiling needs none."""
    import jax

    jax.devices()  # settles the back ends first, so that the plugin never becomes one
    installed = next(module for name, module in _PLUGINS.items() if _version(name))
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")
    try:
        importlib.import_module(installed).initialize()
    finally:
        jax.config.update("jax_platforms", platforms)
