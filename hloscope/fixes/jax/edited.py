"""The rewritten JAX function, as the user calls and verifies it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy

from hloscope.fixes.edited import Edited
from hloscope.fixes.jax.ir.equations import effects_in
from hloscope.fixes.jax.ir.program import Block, Primitive
from hloscope.fixes.jax.jitted import Change, Step, step_of
from hloscope.fixes.jax.replay import first_line, rewriting
from hloscope.fixes.verification import (
    NUDGE,
    Verification,
    largest_difference,
    seconds_a_call,
    update_of,
    updated_arguments,
)
from hloscope.model.errors import HloscopeError
from hloscope.runtime.agent.recording import is_out_of_memory
from hloscope.runtime.jax import nnx
from hloscope.runtime.jax.function import JaxSubject, is_on_absent_devices
from hloscope.runtime.jax.lowering import Call
from hloscope.runtime.jax.private.functions import is_differentiating, is_outermost

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class EditedFunction(Edited):
    def __init__(self, step: Step, change: Change, xla: Mapping[str, object]) -> None:
        self._step, self._jitted = step, step.placed_with(change, xla)
        self._change, self._nested = change, step.jitted_with(change, {})
        self.function, self.jit_options = step.function_with(change), step.jit_options_with(xla)

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Under `grad` or another `jit`, JAX refuses compiler options."""
        args, kwargs = self._step.completed(args, kwargs)
        if is_differentiating():  # the edits save nothing there
            return self._step.jitted(*args, **kwargs)
        return (self._jitted if is_outermost() else self._nested)(*args, **kwargs)

    def verify(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Verification:
        arguments = self._step.completed(args, kwargs)
        _check_can_run((self._step.jitted, arguments), self._step.own_options)
        # A plain function is traced anew, so that it reads its objects as they are now.
        original = step_of(Call(self._step.given, args, kwargs)).jitted
        refs, effects = self._refs_and_effects(lambda pure: pure, arguments)
        wanted, before_seconds = _measured("original", original, arguments, refs)
        found, after_seconds = _measured("shrunk", self._jitted, arguments, refs)
        updated = updated_arguments(wanted.before, wanted.after)

        def nudged() -> dict[str, Any]:
            return _run_once(original, jax.tree.map(_nudged, arguments), refs).with_changes(updated)

        difference, where = largest_difference(wanted.with_changes(updated), found.with_changes(updated), nudged)
        for name, (sharding, rank) in wanted.shardings.items():
            if name in found.shardings and not sharding.is_equivalent_to(found.shardings[name][0], rank):
                difference, where = math.inf, f"the sharding of {name}"
        if self._refs_and_effects(self._change, arguments)[1] != effects:
            difference, where = math.inf, "the number of callbacks and other effects"
        return Verification(difference, where, before_seconds, after_seconds)

    def _refs_and_effects(self, change: Change, arguments: _Arguments) -> tuple[list[Any], Counter[str]]:
        """Traces the changed function, to find the refs that it closes over and to count its effects by primitive."""
        refs: dict[int, Any] = {}
        effects: Counter[str] = Counter()

        def note(block: Block) -> Block:
            for op in (op for each in block.everywhere() for op in each.ops):
                refs.update((id(v.constant), v.constant) for v in op.inputs if isinstance(v.constant, jax.Ref))
                effects.update(effects_in(op.equation) if isinstance(op, Primitive) else ())
            return block

        JaxSubject(self._step.jitted_with(lambda pure: rewriting(change(pure), note), {}), *arguments).lower()
        return list(refs.values()), effects


@dataclass(frozen=True)
class _Run:
    """One call's arguments, and its results with the state that it left. The arrays are on the host, by name."""

    before: dict[str, Any]
    after: dict[str, Any]
    shardings: dict[str, tuple[Any, int]]
    """Each result's sharding comes with its rank."""

    def with_changes(self, updated: Mapping[str, str]) -> dict[str, Any]:
        pairs = ((name, self.before[argument], self.after.get(name)) for name, argument in updated.items())
        return self.after | {
            f"the update of {name}": update_of(old, new)
            for name, old, new in pairs
            if new is not None and new.shape == old.shape
        }


def _check_can_run(given: Any, options: Mapping[str, Any]) -> None:
    leaves = jax.tree.leaves(given)
    if is_on_absent_devices([leaves, dict(options)]):
        raise HloscopeError(
            "verify() runs the function, and it is sharded over a target's devices, on which nothing can run. "
            "Shrink and verify it on devices that are at hand."
        )
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise HloscopeError("verify() runs the function, so it needs arrays, and found shapes. Small arrays will do.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise HloscopeError("verify() runs the function, so it cannot be called under jit, grad or vmap.")
    if any(isinstance(leaf, jax.Array) and not _is_ref(leaf) and leaf.is_deleted() for leaf in leaves):
        raise HloscopeError("an argument of verify() was donated to an earlier call. Pass what that call returned.")


def _run_once(function: Any, arguments: _Arguments, refs: list[Any]) -> _Run:
    given = {"bound": nnx.held_arguments(function), "args": arguments[0], "kwargs": arguments[1], "captured_refs": refs}
    before = _on_host({name: leaf for root, tree in given.items() for name, leaf in _named(root, tree).items()})
    with _restoring(refs):
        named = _prepared(function, arguments)() | _named("captured_refs", [ref[...] for ref in refs])
    arrays = {name: leaf for name, leaf in named.items() if isinstance(leaf, jax.Array) and not _is_ref(leaf)}
    return _Run(before, _on_host(named), {name: (array.sharding, array.ndim) for name, array in arrays.items()})


def _measured(name: str, function: Any, arguments: _Arguments, refs: list[Any]) -> tuple[_Run, float]:
    """Makes one call, and then measures the seconds that a call takes."""
    try:
        run = _run_once(function, arguments, refs)
        with _restoring(refs):
            return run, seconds_a_call(functools.partial(_prepared, function, arguments))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise HloscopeError(
            f"the {name} function ran out of memory in verify(), which also holds a copy of the arguments "
            f"({first_line(error)[:120]}). Verify with a smaller batch."
        ) from error


def _prepared(function: Any, arguments: _Arguments) -> Callable[[], dict[str, Any]]:
    """Prepares a call on copies, which names its results and state. A library's function may hold arrays too."""
    given = jax.tree.map(_copied, (function, nnx.held_arguments(function), *arguments), is_leaf=nnx.is_state)
    own, held, args, kwargs = nnx.with_own_state(given, _copied)
    own, stateful = nnx.with_held_arguments(own, held), _stateful({"bound": held, "args": args, "kwargs": kwargs})
    jax.block_until_ready((held, args, kwargs))

    def call() -> dict[str, Any]:
        named = _named("result", own(*args, **kwargs))
        for name, item in stateful.items():
            named |= nnx.arrays(name, item) if nnx.is_state(item) else {name: item[...]}
        jax.block_until_ready(named)
        return named

    return call


def _stateful(trees: Mapping[str, Any]) -> dict[str, Any]:
    """Finds what a call may update in place."""
    named = (pair for root, tree in trees.items() for pair in _named(root, tree, is_leaf=nnx.is_state).items())
    return {name: item for name, item in named if nnx.is_state(item) or isinstance(item, jax.Ref)}


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, jax.Ref):
        return jax.new_ref(leaf[...])
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


@contextlib.contextmanager
def _restoring(refs: list[Any]) -> Iterator[None]:
    contents = [ref[...] for ref in refs]
    try:
        yield
    finally:
        for ref, content in zip(refs, contents, strict=True):
            ref[...] = content


def _nudged(leaf: Any) -> Any:
    is_array = isinstance(leaf, (jax.Array, numpy.ndarray)) and not _is_ref(leaf)
    return (leaf * NUDGE).astype(leaf.dtype) if is_array and jax.dtypes.issubdtype(leaf.dtype, numpy.inexact) else leaf


def _is_ref(leaf: Any) -> bool:
    return isinstance(leaf, jax.Ref)


def _named(root: str, tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    return {root + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def _on_host(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _host_array(leaf) for name, leaf in named.items() if hasattr(leaf, "dtype") or numpy.isscalar(leaf)}


def _host_array(leaf: Any) -> Any:
    leaf = leaf[...] if isinstance(leaf, jax.Ref) else leaf
    is_key = hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return numpy.array(jax.random.key_data(leaf) if is_key else leaf)
