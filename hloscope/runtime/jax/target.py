"""Lowers a JAX function for a target's platform, and has the target's child process compile it."""

from __future__ import annotations

import base64
import contextlib
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax

from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.parse.target import gpu_spec_fields
from hloscope.runtime.agent.patching import patched
from hloscope.runtime.compiling import TRITON_GEMM
from hloscope.runtime.jax.block import dump_options
from hloscope.runtime.jax.private import functions as private
from hloscope.runtime.jax.private.cudnn import UNBUILT, answering_for_gpu, attention_left_unbuilt
from hloscope.runtime.targets.absent_devices import devices_of
from hloscope.runtime.targets.gpu_spec import CUDNN_VERSION
from hloscope.runtime.targets.hlo_text import process_for
from hloscope.runtime.threads import shared

_PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}
_PARTITIONED_IN_PYTHON = b"CustomSPMDPartitioning"
"""To shard such a call, as of cuDNN attention, XLA calls functions that exist only in the process that lowered it."""
_LONGEST_PROBLEM = 300  # XLA's errors go on to print whole instructions
_LOWERING_FOR: ContextVar[Target | None] = ContextVar("hloscope_lowering_for", default=None)
_IS_INTERCEPTING = ContextVar("hloscope_is_intercepting", default=False)
_tracing_for: list[Callable[[], Target | None]] = []


class _Intercepted(Exception):
    """Stops a compilation. Its arguments are the StableHLO module and the compile options."""


@contextlib.contextmanager
def lowering_for(target: Target) -> Iterator[None]:
    """Tracing stays on the local device, since it may compute constants, and nothing can run on the target's."""
    devices_of(target)  # a missing plugin must not read as a fault of the function
    with setting(_LOWERING_FOR, target), _redirecting_lowering():
        yield


@contextlib.contextmanager
def tracing_for(current: Callable[[], Target | None], *, also_op_by_op: bool = False) -> Iterator[None]:
    """JAX refuses to trace cuDNN attention without a GPU. In this block it sees the GPU that `current` gives."""
    was_asked = False

    def asked() -> Target | None:
        nonlocal was_asked
        target = current() if also_op_by_op or private.is_staging() else None
        was_asked = was_asked or target is not None
        return target

    _tracing_for.append(asked)
    try:
        with _answering():
            yield
    finally:
        _tracing_for.remove(asked)
        if was_asked:  # those traces hold for no other device
            jax.clear_caches()


@shared
def _answering() -> AbstractContextManager[None]:
    def capability() -> str | None:
        target = _traced_target()
        if target is None or target.backend != "gpu":
            return None
        return "{major}.{minor}".format_map(gpu_spec_fields(target.spec))

    return answering_for_gpu(capability, 10_000 * CUDNN_VERSION[0] + 100 * CUDNN_VERSION[1])


def _traced_target() -> Target | None:
    return next(filter(None, (asked() for asked in _tracing_for[::-1])), None)


def is_tracing_for_cpu() -> bool:
    return jax.default_backend() == "cpu" and not (_LOWERING_FOR.get() or _traced_target())


def is_lowering_for_target() -> bool:
    return _LOWERING_FOR.get() is not None


def platform_in_force() -> str | None:
    """Gives JAX's name for the platform of the enclosing `lowering_for`, if there is one."""
    target = _LOWERING_FOR.get()
    return _PLATFORMS[target.backend] if target else None


def plan_lowered(lowered: Any, directory: str, target: Target, xla: Mapping[str, object]) -> None:
    """Compiles for the target, as a rule in its child process, and leaves a dump in `directory`."""
    lowering = private.lowering_of(lowered)
    if lowering.platforms != (_PLATFORMS[target.backend],):
        raise HloscopeError(
            f"the function is lowered already, for {', '.join(lowering.platforms)}, so it cannot be compiled for "
            f"{target.name}. Pass the function and its arguments."
        )
    if lowering.device_count > target.count:
        raise HloscopeError(
            f"the function is sharded over {lowering.device_count} devices, and {target.name} has {target.count}. "
            "Name a target with as many, as in h100x8."
        )
    xla = {**xla, **dump_options(os.path.abspath(directory))}
    if TRITON_GEMM in lowering.compiler_options:  # the jit's own choice goes before hloscope's default
        xla[TRITON_GEMM] = lowering.compiler_options[TRITON_GEMM]
    devices, used = devices_of(target), lowering.devices
    positions = list(range(lowering.device_count))
    if used and set(used) <= set(devices):  # otherwise its mesh is abstract, or of local devices
        positions = [devices.index(device) for device in used]
    # JAX makes a lowered function's compile options only on the way into the compiler, so it is stopped there.
    try:
        with setting(_IS_INTERCEPTING, True), _intercepting_compilation():
            lowered.compile(compiler_options=xla, device_assignment=tuple(used or devices[: lowering.device_count]))
    except _Intercepted as call:
        module, options = call.args
    else:
        raise HloscopeError(f"with JAX {jax.__version__}, a function cannot be compiled for a target. Plan its dump.")
    module.operation.write_bytecode(bytecode := io.BytesIO())
    try:
        _compile(bytecode.getvalue(), options.SerializeAsString(), target, positions)
    except HloscopeError as error:
        if UNBUILT in str(error):
            raise HloscopeError("cuDNN builds its attention only on the card, so its workspace is left out.") from None
        raise


def _compile(module: bytes, options: bytes, target: Target, positions: list[int]) -> None:
    if _PARTITIONED_IN_PYTHON not in module:
        parts = [base64.b64encode(part).decode() for part in (module, options)]
        process_for(target).ask({"stablehlo": parts, "devices": positions}, None)
        return
    try:
        with lowering_for(target):
            private.compile_serialised(module, options, [devices_of(target)[position] for position in positions])
    except jax.errors.JaxRuntimeError as error:
        raise HloscopeError(" ".join(str(error).split())[:_LONGEST_PROBLEM]) from None


@shared
@contextlib.contextmanager
def _redirecting_lowering() -> Iterator[None]:
    """NNX and Equinox take no platform to lower for, but every library ends up in `Traced.lower`."""

    def redirecting(original: Any) -> Any:
        def lower(traced: Any, **kwargs: Any) -> Any:
            target = _LOWERING_FOR.get()
            if target is None or kwargs.get("lowering_platforms"):
                return original(traced, **kwargs)
            # An array on one local device stands for its shape alone, so it can go where the jit's shardings put it.
            private.unplace_arguments(traced, lambda place: _is_on_one_device(place) and place.memory_kind == "device")
            with jax.default_device(devices_of(target)[0]):
                return original(traced, **{**kwargs, "lowering_platforms": (_PLATFORMS[target.backend],)})

        return lower

    def client() -> Any:
        return devices_of(target)[0].client if (target := _LOWERING_FOR.get()) else None

    with (
        patched(jax.stages.Traced, "lower", redirecting),
        private.lowering_with_client(client),
        attention_left_unbuilt(is_lowering_for_target),
    ):
        yield


def _is_on_one_device(sharding: Any) -> bool:
    if is_single := getattr(jax.sharding, "is_single_device_sharding", None):  # JAX 0.12 deprecates the class
        return bool(is_single(sharding))
    return isinstance(sharding, jax.sharding.SingleDeviceSharding)


@shared
def _intercepting_compilation() -> AbstractContextManager[None]:
    def intercept(module: Any, options: Any) -> None:
        if _IS_INTERCEPTING.get():
            raise _Intercepted(module, options)

    return private.before_compiling(intercept)


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
