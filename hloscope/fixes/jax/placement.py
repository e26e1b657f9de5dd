"""Keeps the results of an edited program on the devices where the original leaves them.

XLA infers a result's sharding from the ops that lead to it, so a loop over a sharded axis would leave the result whole
on every device. Only the compiler knows what it infers for the original. It is asked once for each kind of call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from hloscope.runtime.jax.propagation import propagated_shardings
from hloscope.runtime.jax.target import is_lowering_for_target
from hloscope.runtime.threads import outside_blocks

KnownShardings = dict[Hashable, Any]
"""The shardings of the original's results for each kind of call, or None where it runs on one device."""

WITHOUT_AUTOTUNING = {"xla_gpu_autotune_level": 0}
"""Autotuning allocates memory, which the original may not get, and it has no say in shardings."""


class PlacedJit:
    """Stands in for `jax.jit(edited, **options)`, and shards its results as `jax.jit(original, **options)` would."""

    def __init__(
        self,
        original: Callable[..., Any],
        edited: Callable[..., Any],
        options: Mapping[str, Any],
        known: KnownShardings,
    ) -> None:
        functools.update_wrapper(self, edited, updated=())
        self._original, self._edited, self._options, self._known = original, edited, options, known
        self._jitted: dict[Hashable, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax.device_count() == 1:
            return self._jit_for(None)(*args, **kwargs)
        return self._placed(args, kwargs)(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._placed(args, kwargs).lower(*args, **kwargs)

    def _placed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        kind = _kind_of_call(args, kwargs, self._options)
        if kind not in self._known:
            self._known[kind] = _result_shardings(self._original, args, kwargs, self._options)
        return self._jit_for(None if self._known[kind] is None else kind)

    def _jit_for(self, kind: Hashable) -> Any:
        if kind not in self._jitted:
            function = self._edited if kind is None else _placing(self._edited, jax.tree.leaves(self._known[kind]))
            self._jitted[kind] = jax.jit(function, **self._options)
        return self._jitted[kind]


def _kind_of_call(args: tuple[Any, ...], kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> Hashable:
    """The key holds everything that could make the compiler shard the results in another way."""
    positions = {at % len(args) for at in options.get("static_argnums", ()) if -len(args) <= at < len(args)}
    static = positions | set(options.get("static_argnames", ()))
    given: dict[object, Any] = dict([*enumerate(args), *kwargs.items()])
    leaves, structure = jax.tree.flatten([value for name, value in given.items() if name not in static])
    return (
        tuple((name, value if name in static else None) for name, value in given.items()),
        structure,
        tuple((getattr(leaf, "shape", ()), getattr(leaf, "sharding", None)) for leaf in leaves),
        jax.sharding.get_mesh(),
        is_lowering_for_target(),
    )


def _result_shardings(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], options: Mapping[str, Any]
) -> Any:
    """Gives None if nothing is inferred, because the program has one device or its jit states every sharding."""
    if None not in jax.tree.leaves(options.get("out_shardings"), is_leaf=lambda leaf: leaf is None):
        return None
    if jax.device_count() == 1 and not is_lowering_for_target():
        return None
    lowered = jax.jit(function, **options).lower(*args, **kwargs)
    if lowered.compiler_ir().operation.attributes["mhlo.num_partitions"].value == 1:
        return None
    if not is_lowering_for_target():
        with outside_blocks():
            return lowered.compile(WITHOUT_AUTOTUNING).output_shardings
    given = (getattr(leaf, "sharding", leaf) for leaf in jax.tree.leaves((args, kwargs, dict(options))))
    mesh = next((each.mesh for each in given if isinstance(each, NamedSharding)), jax.sharding.get_mesh())
    if mesh.empty:
        return None
    shapes, structure = jax.tree.flatten(lowered.out_info)  # a target's compiler runs in a child process
    return structure.unflatten(propagated_shardings(lowered.compiler_ir(), shapes, mesh))


def _placing(function: Callable[..., Any], shardings: Sequence[Any]) -> Callable[..., Any]:
    """An inner jit places the results, since `with_sharding_constraint` refuses a mesh that has explicit axes."""

    @functools.wraps(function, updated=())
    def placed(*args: Any, **kwargs: Any) -> Any:
        results, structure = jax.tree.flatten(function(*args, **kwargs))
        return structure.unflatten(jax.jit(lambda *same: same, out_shardings=tuple(shardings))(*results))

    return placed
