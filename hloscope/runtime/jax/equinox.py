"""What is particular to Equinox. Nothing here imports it: if the user has not, no argument can be of its kinds."""

from __future__ import annotations

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import numpy

from hloscope.runtime.argument_names import Leaf


def is_module(item: Any) -> bool:
    """Equinox's bound methods and transformed functions are modules too."""
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(item, equinox.Module)


def is_in(tree: Any) -> bool:
    return any(map(is_module, jax.tree_util.tree_leaves(tree, is_leaf=is_module)))


def is_partial(function: Any) -> bool:
    return is_module(function) and isinstance(function, sys.modules["equinox"].Partial)


def is_jitted(function: Any) -> bool:
    return is_module(function) and hasattr(function, "lower") and hasattr(function, "donate_first")


def jit(function: Any) -> Any:
    return sys.modules["equinox"].filter_jit(function)


def with_inner_jit(jitted: Any, make: Callable[[Any], Any]) -> Any:
    """Returns a copy in which `make`, given the pure function, stands in for the `jax.jit` that Equinox keeps."""
    twin = copy.copy(jitted)
    vars(twin).update(_cached=make(jitted._cached.__wrapped__))
    return twin


def leaves(bound: inspect.BoundArguments) -> dict[str, Leaf]:
    """Names the arrays as the user knows them, under the names that JAX gives the parameters.

    `filter_jit` flattens the first argument into one list and the others into another, static leaves included.
    """
    bound.apply_defaults()
    names = []
    for name, value in bound.arguments.items():
        is_many = bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}[{at}]" for at in range(len(value))] if is_many else [name]
    named = list(zip(names[: len(bound.args)], bound.args, strict=True))
    groups = {"first": named[:1], "rest": named[1:] + sorted(bound.kwargs.items())}
    found: dict[str, Leaf] = {}
    for group, arguments in groups.items():
        flat = [(name, *each) for name, tree in arguments for each in jax.tree_util.tree_leaves_with_path(tree)]
        for at, (name, keys, leaf) in enumerate(flat):
            own = Leaf(name + jax.tree_util.keystr(keys), tuple(getattr(leaf, "shape", ())))
            found |= {f"dynamic_{kind}['{group}'][{at}]": own for kind in ("donate", "nodonate")}
    return found


def lower(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Lowers a plain or `filter_jit` function. Shapes count as arrays, whether in the arguments or in the function.

    `filter_jit` takes a `ShapeDtypeStruct` for a static value. So each one passes its filter as an empty array, and is
    put back on the way into the `jax.jit` underneath, which Equinox keeps in a private field.
    """
    jitted = function if is_jitted(function) else jit(function)
    shapes: dict[int, Any] = {}

    def disguise(leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        stand_in = numpy.empty(0)
        shapes[id(stand_in)] = leaf
        return stand_in

    def lower_shapes(donated: Any, kept: Any, static: Any) -> Any:
        arrays = jax.tree_util.tree_map(lambda leaf: shapes.get(id(leaf), leaf), (donated, kept))
        return jitted._cached.lower(*arrays, static)

    inner, args, kwargs = jax.tree_util.tree_map(disguise, (jitted.__wrapped__, args, dict(kwargs)))
    twin = jitted
    if shapes:
        twin = jit(inner)
        vars(twin).update(donate_first=jitted.donate_first, donate_rest=jitted.donate_rest)
        vars(twin).update(_cached=SimpleNamespace(lower=lower_shapes))
    with warnings.catch_warnings():
        if jitted.filter_warning:  # Equinox hides it in a call, but not in lowering
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return twin.lower(*args, **kwargs)
