"""Lowers a JAX function for a target's platform, and has the target's child process compile it."""

from __future__ import annotations

import base64
import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax

from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.agent.patching import patched
from hloscope.runtime.compiling import TRITON_GEMM
from hloscope.runtime.jax.block import dump_options
from hloscope.runtime.targets.absent_devices import devices_of
from hloscope.runtime.targets.hlo_text import process_for
from hloscope.runtime.threads import shared

_PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}
_LOWERING_FOR: ContextVar[Target | None] = ContextVar("hloscope_lowering_for", default=None)
_IS_INTERCEPTING = ContextVar("hloscope_is_intercepting", default=False)


class _Intercepted(Exception):
    """Stops a compilation. Its arguments are those of the call."""


@contextlib.contextmanager
def lowering_for(target: Target) -> Iterator[None]:
    """Tracing stays on the local device, since it may compute constants, and nothing can run on the target's."""
    devices_of(target)  # a missing plugin must not read as a fault of the function
    with _setting(_LOWERING_FOR, target), _redirecting_lowering(), _trusting_the_backend():
        yield


def is_lowering_for_target() -> bool:
    return _LOWERING_FOR.get() is not None


def plan_lowered(lowered: Any, directory: str, target: Target, xla: Mapping[str, object]) -> None:
    """Compiles in the target's child process, which leaves a dump in `directory`."""
    lowering = lowered._lowering
    _check_made_for(lowering, target)
    own = dict(lowering._compiler_options_kvs)
    xla = {**xla, **dump_options(os.path.abspath(directory))}
    if TRITON_GEMM in own:  # the jit's own choice goes before hloscope's default
        xla = {**xla, TRITON_GEMM: own[TRITON_GEMM]}
    devices, used = devices_of(target), list(lowering._device_list or ())
    positions = list(range(lowering.compile_args["num_devices"]))
    if used and set(used) <= set(devices):  # otherwise its mesh is abstract, or of local devices
        positions = [devices.index(device) for device in used]
    module, options = _compiler_input(lowered, xla, used or [devices[position] for position in positions])
    request = {"kind": "stablehlo", "module": _text(module), "options": _text(options), "devices": positions}
    process_for(target).ask(request, None)


def _compiler_input(lowered: Any, xla: Mapping[str, object], devices: list[Any]) -> tuple[bytes, bytes]:
    """The StableHLO as bytecode, and the serialised compile options, which hold the jit's own and `xla`."""
    try:
        with _setting(_IS_INTERCEPTING, True), _intercepting_compilation():
            lowered.compile(compiler_options=dict(xla), device_assignment=tuple(devices))
    except _Intercepted as call:
        _, module, _, options, *_ = call.args
        bytecode = io.BytesIO()
        module.operation.write_bytecode(bytecode)
        return bytecode.getvalue(), options.SerializeAsString()
    raise _unsupported()


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _check_made_for(lowering: Any, target: Target) -> None:
    if tuple(lowering._platforms) != (_PLATFORMS[target.backend],):
        raise HloscopeError(
            f"the function is lowered already, for {', '.join(lowering._platforms)}, so it cannot be compiled for "
            f"{target.name}. Pass the function and its arguments."
        )
    count = lowering.compile_args["num_devices"]
    if count > target.count:
        raise HloscopeError(
            f"the function is sharded over {count} devices, and {target.name} has {target.count}. "
            "Name a target with as many, as in h100x8."
        )


@shared
def _redirecting_lowering() -> AbstractContextManager[None]:
    """NNX and Equinox take no platform to lower for, but every library ends up in this method."""

    def redirecting(original: Any) -> Any:
        def lower(traced: Any, **kwargs: Any) -> Any:
            target = _LOWERING_FOR.get()
            if target is None or kwargs.get("lowering_platforms"):
                return original(traced, **kwargs)
            traced._meta_tys_flat = [_unplaced(argument) for argument in traced._meta_tys_flat]
            with jax.default_device(devices_of(target)[0]):
                return original(traced, **{**kwargs, "lowering_platforms": (_PLATFORMS[target.backend],)})

        return lower

    return patched(jax.stages.Traced, "lower", redirecting)


def _unplaced(argument: Any) -> Any:
    """An array on one local device stands for its shape alone, so that it can go where the jit's shardings put it."""
    sharding = argument.sharding
    if not _is_on_one_device(sharding) or sharding.memory_kind != "device":
        return argument
    return argument.replace(sharding=None, format=None, committed=False)


def _is_on_one_device(sharding: Any) -> bool:
    if is_single := getattr(jax.sharding, "is_single_device_sharding", None):  # JAX 0.12 deprecates the class
        return bool(is_single(sharding))
    return isinstance(sharding, jax.sharding.SingleDeviceSharding)


@shared
def _trusting_the_backend() -> AbstractContextManager[None]:
    """To lower a host callback, JAX looks the platform up among those at hand, and fails."""
    from jax.interpreters import mlir

    def trusting(original: Any) -> Any:
        def get_backend(context: Any, *args: Any, **kwargs: Any) -> Any:
            target = _LOWERING_FOR.get()
            return devices_of(target)[0].client if target else original(context, *args, **kwargs)

        return get_backend

    return patched(mlir.ModuleContext, "get_backend", trusting)


@shared
def _intercepting_compilation() -> AbstractContextManager[None]:
    """JAX has no public way to make a lowered function's compile options without compiling it."""
    from jax._src import compiler

    if not hasattr(compiler, "compile_or_get_cached"):
        raise _unsupported()

    def intercepting(original: Any) -> Any:
        def compile_or_get_cached(*args: Any, **kwargs: Any) -> Any:
            if _IS_INTERCEPTING.get():
                raise _Intercepted(*args)
            return original(*args, **kwargs)

        return compile_or_get_cached

    return patched(compiler, "compile_or_get_cached", intercepting)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _unsupported() -> HloscopeError:
    return HloscopeError(f"with JAX {jax.__version__}, a function cannot be compiled for a target. Plan its dump.")
