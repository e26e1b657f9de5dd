"""Takes hold of each program on its way into the compiler.

Every `jax.jit`, `nnx.jit`, Keras step and operation outside `jit` is lowered by one function of JAX, whether it is
called or compiled ahead of time. That function gets a flat jaxpr with its shardings and donation, so nothing here needs
to know a library.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import jax

from hloscope.runtime.agent.patching import patched
from hloscope.runtime.jax.private.missing import needed_for
from hloscope.runtime.threads import is_own_work

WHOLE_SCRIPTS = "Following a whole script", "Upgrade hloscope, or call hloscope.shrink() on the step itself."
_PARTS = (
    "jaxpr",
    "in_shardings",
    "out_shardings",
    "in_layouts",
    "out_layouts",
    "donated_invars",
    "ctx_mesh",
    "name",
    "keep_unused",
    "inline",
    "compiler_options_kvs",
)
_OTHER_PARAMETERS = ("args", "lowering_platforms", "lowering_parameters", "pgle_profiler")
"""The cached function has no signature to check, so that of its only caller is checked, which has these too."""


class Compiled(NamedTuple):
    executable: Any
    constants: Sequence[Any]
    """JAX passes these before the arguments, if it is set to keep large constants out of the program."""

    @property
    def result_shardings(self) -> list[Any]:
        return list(self.executable._out_shardings)


@dataclass(frozen=True)
class Program:
    """A traced function, with everything that JAX needs to compile it."""

    jaxpr: Any
    in_shardings: tuple[Any, ...]
    out_shardings: tuple[Any, ...]
    in_layouts: tuple[Any, ...]
    out_layouts: tuple[Any, ...]
    donated: tuple[bool, ...]
    mesh: Any
    name: str
    keeps_unused: bool
    is_inline: bool
    options: tuple[tuple[str, Any], ...]
    lower_with_jax: Callable[..., Any] = field(compare=False)
    devices: tuple[Any, ...] | None = None
    """The caller of `compile` gives these for a program on an abstract mesh."""

    def lower(self, platform: str | None = None) -> Lowered:
        parts = (self.jaxpr, self.in_shardings, self.out_shardings, self.in_layouts, self.out_layouts, self.donated)
        settings = (self.mesh, self.name, self.keeps_unused, self.is_inline, self.options)
        platforms = (platform,) if platform else None
        return Lowered(self.lower_with_jax(*parts, *settings, lowering_platforms=platforms), self.devices)

    def call(self, *arguments: Any) -> Sequence[Any]:
        results: Sequence[Any] = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *arguments)
        return results

    def computing(self, function: Callable[..., Sequence[Any]]) -> Program:
        """Gives a program that is called in the same way, and whose arguments keep their names in a dump."""
        return replace(self, jaxpr=_traced(function, self.jaxpr.in_avals, self.jaxpr.jaxpr.debug_info))

    def with_options(self, options: Mapping[str, Any]) -> Program:
        return replace(self, options=tuple({**dict(self.options), **options}.items()))

    def with_constants_as_arguments(self, is_chosen: Callable[[Any], bool]) -> Program:
        """The chosen constants come last, and are placed as the compiler likes."""
        from jax._src.sharding_impls import UNSPECIFIED

        constants, count = list(self.jaxpr.consts), len(self.jaxpr.in_avals)
        chosen = [at for at, constant in enumerate(constants) if is_chosen(constant)]
        if not chosen:
            return self

        def call(*arguments: Any) -> Any:
            given = dict(zip(chosen, arguments[count:], strict=True))
            merged = [given.get(at, constant) for at, constant in enumerate(constants)]
            return jax.core.eval_jaxpr(self.jaxpr.jaxpr, merged, *arguments[:count])

        info = self.jaxpr.jaxpr.debug_info
        names = (*info.safe_arg_names(count), *(f"captured_array[{at}]" for at in range(len(chosen))))
        avals = [*self.jaxpr.in_avals, *(jax.typeof(constants[at]) for at in chosen)]
        return replace(
            self,
            jaxpr=_traced(call, avals, info._replace(arg_names=names)),
            in_shardings=self.in_shardings + (UNSPECIFIED,) * len(chosen),
            in_layouts=self.in_layouts + (None,) * len(chosen),
            donated=self.donated + (False,) * len(chosen),
        )


def _traced(function: Callable[..., Sequence[Any]], avals: Sequence[Any], debug_info: Any) -> Any:
    with jax.disable_jit(False):
        closed = jax.make_jaxpr(function)(*avals)
    return closed.replace(jaxpr=closed.jaxpr.replace(debug_info=debug_info))


@dataclass(frozen=True)
class Lowered:
    """A lowered program. It offers what `JaxSubject` and `lowering_of` use of a `jax.stages.Lowered`."""

    _lowering: Any
    _devices: tuple[Any, ...] | None

    def compile(self, compiler_options: Any = None, *, device_assignment: Any = None) -> Compiled:
        devices = self._devices or device_assignment
        return Compiled(self._lowering.compile(compiler_options, device_assignment=devices), self._lowering.const_args)

    def compiler_ir(self) -> Any:
        return self._lowering.stablehlo()

    def cost_analysis(self) -> Any:
        return self._lowering.cost_analysis()

    @property
    def devices(self) -> list[Any]:
        return list(self._devices or self._lowering._device_list or ())

    @property
    def result_avals(self) -> list[Any]:
        """The new contents of refs follow the program's own results."""
        return list(self._lowering.compile_args["global_out_avals"])

    @property
    def mesh(self) -> Any:
        """The mesh of devices that the program names, or None."""
        parts = self._lowering.compile_args
        shardings = (*parts["in_shardings"], *parts["out_shardings"], *parts["intermediate_shardings"])
        meshes = (*(getattr(sharding, "mesh", None) for sharding in shardings), parts["context_mesh"])
        return next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty), None)


class Handler(Protocol):
    def lower(self, program: Program) -> Lowered:
        """Gives what the script sees if it looks at the lowered program."""

    def compile(self, program: Program, lowered: Lowered) -> Compiled:
        """Gives what runs in the program's place. It is asked once for each lowering and its options."""


@dataclass
class _Pending:
    """Takes the place of JAX's own lowering, and differs only in `compile`."""

    _program: Program
    _lowered: Lowered
    _handler: Handler
    const_args: Sequence[Any] = field(default=())

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_lowered")._lowering, name)

    def compile(self, compiler_options: Any = None, *, device_assignment: Any = None) -> Any:
        lowering = self._lowered._lowering
        if is_own_work():
            return lowering.compile(compiler_options, device_assignment=device_assignment)
        # JAX keeps a lowering for as long as its function lives, and asks again on each call that has effects.
        known = vars(lowering).setdefault("hloscope_compiled", {})
        devices = device_assignment and tuple(device_assignment)
        key = (self._handler, repr(compiler_options), devices)
        if key not in known:
            program = replace(self._program.with_options(compiler_options or {}), devices=devices)
            known[key] = self._handler.compile(program, self._handler.lower(program))
        executable, self.const_args = known[key]
        return executable


@contextlib.contextmanager
def handling_programs(current: Callable[[], Handler]) -> Iterator[None]:
    """Hands each program of each thread to a handler, except for hloscope's own and those for another platform."""
    with needed_for(*WHOLE_SCRIPTS):
        from jax._src import pjit

        original = pjit._pjit_lower
        if set(inspect.signature(pjit._resolve_and_lower).parameters) != {*_PARTS, *_OTHER_PARAMETERS}:
            raise KeyError(f"_pjit_lower({', '.join(_PARTS)})")

    def lower(*parts: Any, lowering_platforms: Any, **rest: Any) -> Any:
        if lowering_platforms or is_own_work():
            return original(*parts, lowering_platforms=lowering_platforms, **rest)
        named = dict(zip(Program.__annotations__, parts, strict=False))
        program, handler = Program(**named, lower_with_jax=functools.partial(original, **rest)), current()
        lowered = handler.lower(program)
        return _Pending(program, lowered, handler, lowered._lowering.const_args)

    with patched(pjit, "_pjit_lower", lambda _: lower), _naming_pmaps():
        yield


@contextlib.contextmanager
def _naming_pmaps() -> Iterator[None]:
    """JAX calls the program of every `pmap` "_fun", but lists and plans tell steps apart by their names."""

    def naming(original: Callable[..., Any]) -> Callable[..., Any]:
        def shard_map(function: Any, **kwargs: Any) -> Any:
            with needed_for(*WHOLE_SCRIPTS):
                function.__name__ = util.fun_name(inspect.getclosurevars(function).nonlocals["fun"].f)
            return original(function, **kwargs)

        return shard_map

    with contextlib.ExitStack() as stack:
        with needed_for(*WHOLE_SCRIPTS):
            from jax._src import pmap, util

            stack.enter_context(patched(pmap, "shard_map", naming))
        yield


class Diverted:
    """An executable whose calls go to a function of flat arguments, also those that JAX would make from C++."""

    def __init__(self, executable: Any, call: Callable[..., Sequence[Any]], answers: Mapping[str, Any]) -> None:
        """`answers` replaces some of its other methods, by name."""
        self._executable, executable._unsafe_call = executable, call
        vars(self).update(answers)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_executable"), name)


def is_committed(lowered: Lowered) -> bool:
    """Says whether the program's results stay on their devices when they meet other arrays."""
    return bool(lowered._lowering.compile_args["committed"])
