"""Reads and redirects the way of a jitted function into the compiler."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy

from hloscope.model.errors import HloscopeError
from hloscope.runtime.agent.patching import patched
from hloscope.runtime.jax.private.missing import needed_for

_PLANNING = "Compiling a function for a target", "Plan its dump instead."
_PLAIN_OPTIONS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames", "keep_unused")


@contextlib.contextmanager
def adding_compile_options(options: Callable[[], dict[str, object]]) -> Iterator[None]:
    """Every compilation in the block also gets the XLA options that `options` gives at that moment."""
    with needed_for("capture()", "Use analyze() or `hloscope run`."):
        from jax._src import compiler

        original = compiler.get_compile_options

    def get_compile_options(*args: Any, **kwargs: Any) -> Any:
        if added := options():
            kwargs["env_options_overrides"] = {**(kwargs.get("env_options_overrides") or {}), **added}
        return original(*args, **kwargs)

    with patched(compiler, "get_compile_options", lambda _: get_compile_options):
        yield


@contextlib.contextmanager
def before_compiling(notice: Callable[[Any, Any], None]) -> Iterator[None]:
    """Gives `notice` the StableHLO module and the compile options of every compilation in the block."""
    with needed_for(*_PLANNING):
        from jax._src import compiler

        original = compiler.compile_or_get_cached

    def compile_or_get_cached(*args: Any, **kwargs: Any) -> Any:
        notice(args[1], args[3])
        return original(*args, **kwargs)

    with patched(compiler, "compile_or_get_cached", lambda _: compile_or_get_cached):
        yield


@contextlib.contextmanager
def lowering_with_client(client: Callable[[], Any]) -> Iterator[None]:
    """To lower a host callback, JAX looks the platform up among those at hand. If `client` gives one, that is used."""
    with needed_for(*_PLANNING):
        from jax.interpreters.mlir import ModuleContext

        original = ModuleContext.get_backend

    with patched(ModuleContext, "get_backend", lambda _: lambda *args, **kwargs: client() or original(*args, **kwargs)):
        yield


@needed_for(*_PLANNING)
def unplace_arguments(traced: Any, is_movable: Callable[[Any], bool]) -> None:
    """Makes a traced function forget where an argument lies, if `is_movable` says so of the argument's sharding."""
    traced._meta_tys_flat = [
        each.replace(sharding=None, format=None, committed=False) if is_movable(each.sharding) else each
        for each in traced._meta_tys_flat
    ]


class Lowering(NamedTuple):
    """What a function was lowered for."""

    platforms: tuple[str, ...]
    device_count: int
    devices: list[Any]
    compiler_options: dict[str, Any]


@needed_for(*_PLANNING)
def lowering_of(lowered: Any) -> Lowering:
    own = lowered._lowering
    devices, options = list(own._device_list or ()), dict(own._compiler_options_kvs)
    return Lowering(tuple(own._platforms), own.compile_args["num_devices"], devices, options)


def compile_serialised(bytecode: bytes, serialised_options: bytes, devices: Sequence[Any]) -> None:
    """Compiles StableHLO for devices that need not be at hand. XLA's errors pass on."""
    with needed_for(*_PLANNING):
        from jax.interpreters.mlir import ir, make_ir_context
        from jaxlib._jax import CompileOptions, DeviceAssignment, DeviceList

    options = CompileOptions.ParseFromString(serialised_options)
    options.device_assignment = DeviceAssignment.create(numpy.array([[device.id for device in devices]]))
    with make_ir_context():
        devices[0].client.compile(ir.Module.parse(bytecode), DeviceList(tuple(devices)), options)


@needed_for("Donating a function's arguments from outside")
def editable_copy(lowered: Any) -> tuple[Any, Any]:
    """Returns a copy of a lowered function, and the copy's own StableHLO module, which may be changed in place."""
    from jax.extend.mlir import ir

    twin, lowering = copy.copy(lowered), copy.copy(lowered._lowering)
    if lowering.compile_args.get("tuple_args"):
        raise HloscopeError(f"with JAX {jax.__version__}, this function's arguments cannot be donated from outside")
    with lowering._hlo.context:
        module = ir.Module.parse(lowering._hlo.operation.get_asm(enable_debug_info=True))
    lowering._hlo, lowering._executable, twin._lowering = module, None, lowering
    return twin, module


@needed_for("Reading the options of a jitted function")
def jit_options_of(jitted: Any) -> dict[str, Any]:
    """Returns the keywords with which `jax.jit` would jit another function as it did this one."""
    from jax.experimental.layout import Format

    info, stated = jitted._jit_info, (jax.sharding.Sharding, jax.sharding.PartitionSpec)
    options = {name: getattr(info, name) for name in (*_PLAIN_OPTIONS, "device", "backend") if getattr(info, name)}
    for side in ("in", "out"):
        shardings, layouts = getattr(info, f"{side}_shardings_leaves"), getattr(info, f"{side}_layouts_leaves")
        leaves = [
            sharding if layout is None else Format(layout, sharding if isinstance(sharding, stated) else None)
            for sharding, layout in zip(shardings, layouts, strict=False)
        ]
        if any(isinstance(leaf, (Format, *stated)) for leaf in leaves):
            options[f"{side}_shardings"] = getattr(info, f"{side}_shardings_treedef").unflatten(leaves)
    if info.compiler_options_kvs:
        options["compiler_options"] = dict(info.compiler_options_kvs)
    return options


def zeros_of(aval: Any) -> Any:
    """Makes zeros with an abstract value's whole type, including its sharding and the mesh axes that it varies on."""
    with needed_for("Chunking"):
        from jax.interpreters.ad import Zero, instantiate_zeros
    return instantiate_zeros(Zero(aval))


@contextlib.contextmanager
def as_in_shard_map(mesh: Any, avals: Sequence[Any]) -> Iterator[None]:
    """If some of the values vary over a mesh's axes, JAX makes the constants that they meet in the block vary too."""
    with contextlib.ExitStack() as stack:
        if mesh.manual_axes:
            with needed_for("Editing inside shard_map"):
                from jax._src import config, core

                if any(aval.manual_axis_type.varying for aval in avals if isinstance(aval, core.ShapedArray)):
                    stack.enter_context(
                        core.extend_axis_env_nd([(name, mesh.shape[name]) for name in mesh.manual_axes])
                    )
                    stack.enter_context(config._check_vma(True))
        yield


def is_outermost() -> bool:
    """Says whether the caller is under no transformation, such as `jit`, `grad` or `vmap`."""
    from jax.extend import core

    return type(core.find_top_trace(())).__name__ == "EvalTrace"


def is_staging() -> bool:
    """Says whether the caller's ops are recorded, as under `jit`, and not run."""
    from jax.extend import core

    trace = core.find_top_trace(())
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_differentiating() -> bool:
    """Says whether the caller is under `grad` or `jvp`, with at most `vmap` in between."""
    from jax.extend import core

    trace = core.find_top_trace(())
    while type(trace).__name__ == "BatchTrace":
        trace = trace.parent_trace
    return type(trace).__name__ in ("JVPTrace", "LinearizeTrace")
