"""Compiles and measures JAX functions in this process."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy

from hloscope.frameworks.base import JAX
from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.agent.jax_eager import JaxRecorder, argument_shapes
from hloscope.runtime.agent.recording import is_out_of_memory
from hloscope.runtime.argument_names import Leaf
from hloscope.runtime.jax import equinox, nnx
from hloscope.runtime.jax.block import dump_options, without_cache
from hloscope.runtime.jax.lowering import Call, lower, opened, unwrapped
from hloscope.runtime.subject import MADE_UP_ARGUMENTS, Measured, Options, cannot_trace

_ABSENT_RUNTIME = "compile_only_runtime"


@dataclass
class JaxSubject:
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    framework: str = JAX
    can_donate: bool = True

    def lower(self) -> Any:
        stage = unwrapped(self.function)
        if isinstance(stage, jax.stages.Compiled):
            raise HloscopeError("a compiled function cannot be dumped any more. Pass the jitted or the lowered one.")
        if isinstance(stage, jax.stages.Lowered):
            if self.args or self.kwargs:
                raise HloscopeError("a lowered function has its arguments already. Pass it alone.")
            return stage
        try:
            with jax.disable_jit(False):
                return lower(Call(self.function, self.args, self.kwargs))
        except Exception as error:
            raise cannot_trace(self.function, error) from error

    def dump(self, directory: str, options: Options) -> None:
        self.compiled_into(directory, options)

    def compiled_into(self, directory: str, options: Options) -> Any:
        lowered = self._lowered_with(options)
        try:
            with without_cache():
                return lowered.compile(compiler_options={**options.xla, **dump_options(directory)})
        except Exception as error:
            if options.xla and ("No such compile option" in str(error) or "While setting option" in str(error)):
                raise HloscopeError(f"JAX {jax.__version__} does not take this option ({str(error)[:80]})") from error
            if is_out_of_memory(error):
                raise
            raise cannot_trace(self.function, error) from error

    def plan(self, directory: str, target: Target, options: Options) -> None:
        from hloscope.runtime.jax.target import lowering_for, plan_lowered

        with lowering_for(target):
            lowered = self._lowered_with(options)
        plan_lowered(lowered, directory, target, options.xla)

    def leaves(self) -> Mapping[str, Leaf]:
        if not callable(self.function):
            return {}
        call = opened(Call(self.function, self.args, self.kwargs))
        try:
            bound = inspect.signature(inspect.unwrap(call.function)).bind(*call.args, **call.kwargs)
        except (TypeError, ValueError):  # a built-in function has no signature
            return {}
        if nnx.is_in((call.args, call.kwargs)):
            return nnx.leaves(bound.arguments)
        return equinox.leaves(bound) if equinox.is_in((call.function, call.args, call.kwargs)) else {}

    def graph_mode_bytes(self, steps: int) -> int:
        raise HloscopeError("JAX has no graph mode without XLA")

    def lower_for(self, target: Target | None) -> Any:
        if target is None:
            return self.lower()
        from hloscope.runtime.jax.target import lowering_for

        with lowering_for(target):
            return self.lower()

    def _lowered_with(self, options: Options) -> Any:
        if not options.donated:
            return self.lower()
        from hloscope.runtime.jax.donation import donating  # needs MLIR bindings, which nothing else here does

        return donating(self.lower(), options.donated)

    def measure(self, steps: int) -> Measured:
        if not callable(self.function):
            raise HloscopeError("a lowered function cannot run op by op. Pass the function and its arguments.")
        call = opened(Call(self.function, self.args, self.kwargs))
        given = (call.function, call.args, dict(call.kwargs))
        if is_on_absent_devices(given):
            raise HloscopeError(
                "the arguments are sharded over a target's devices, on which nothing can run op by op. "
                "Use analyze(), which estimates eager mode."
            )
        is_made_up = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree_util.tree_leaves(given))
        notes = [MADE_UP_ARGUMENTS] if is_made_up else []
        recorder = JaxRecorder(whole_process=False)
        shapes = argument_shapes((call.args, call.kwargs))
        try:
            on_device = jax.tree_util.tree_map(_on_device, given, is_leaf=nnx.is_state)
            function, args, kwargs = nnx.with_own_state(on_device, _own_copy)
            with jax.disable_jit(), recorder.watching():
                for _ in range(steps):
                    gc.collect()
                    with recorder.step([args, kwargs], shapes):
                        function(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise HloscopeError(
                    f"the function failed when run op by op ({type(error).__name__}: {error})"
                ) from error
            if not recorder.series:
                recorder.end(shapes, out_of_memory=True)
        return Measured(list(recorder.series.values()), [], notes)


def is_on_absent_devices(tree: Any) -> bool:
    """Tells whether an array, a shape or a sharding in it lies on a target's devices."""
    shardings = (getattr(leaf, "sharding", leaf) for leaf in jax.tree_util.tree_leaves(tree))
    meshes = (each.mesh for each in shardings if isinstance(each, jax.sharding.NamedSharding))
    clients = {mesh.devices.flat[0].client for mesh in meshes if isinstance(mesh, jax.sharding.Mesh) and mesh.size}
    return any(client.runtime_type == _ABSENT_RUNTIME for client in clients)


def _own_copy(leaf: Any) -> Any:
    """An update must free the array that it replaces, as it would in the user's loop."""
    return leaf.copy() if isinstance(leaf, jax.Array) and not _is_reference(leaf) else _on_device(leaf)


def _is_reference(leaf: Any) -> bool:
    return isinstance(leaf, getattr(jax, "Ref", ()))


def _on_device(leaf: Any) -> Any:
    if _is_reference(leaf):  # the function may write to it
        return jax.new_ref(leaf[...])
    if isinstance(leaf, jax.ShapeDtypeStruct):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.numpy.broadcast_to(jax.random.key(0), leaf.shape)
        fill = 0.01 if jax.numpy.issubdtype(leaf.dtype, numpy.inexact) else 0
        return jax.device_put(numpy.full(leaf.shape, fill, leaf.dtype), leaf.sharding)
    return jax.device_put(leaf) if isinstance(leaf, numpy.ndarray) else leaf
