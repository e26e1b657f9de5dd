"""What is particular to Flax NNX. Nothing here imports it: if the user has not, no argument can be of its kinds.

An NNX step updates its arguments in place. `jax.jit` takes them too, but drops the update, and with it the backward
pass, so such a step must go through `nnx.jit`.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy

from hloscope.runtime.argument_names import Leaf


def is_state(item: Any) -> bool:
    """Tells whether the item is an NNX module, an optimizer, an `Rngs` or a variable."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(item, (getattr(nnx, "Pytree", None) or nnx.Object, nnx.Variable))


def is_in(tree: Any) -> bool:
    return any(map(is_state, jax.tree_util.tree_leaves(tree, is_leaf=is_state)))


def jit(function: Any) -> Any:
    return sys.modules["flax.nnx"].jit(function)


def is_jitted(function: Any) -> bool:
    """Tells an `nnx.jit` by its class, since a decorator copies the fields of what it wraps."""
    return type(function).__module__.startswith("flax.nnx") and hasattr(function, "jitted_fn")


def with_inner_jit(jitted: Any, make: Callable[[Any], Any]) -> Any:
    """Returns a copy in which `make`, given the pure function, stands in for the `jax.jit` underneath."""
    twin, pure = copy.copy(jitted), copy.copy(jitted.jitted_fn.__wrapped__)
    if hasattr(pure, "ctxtag"):  # by which the two find the objects of the call in progress
        pure.ctxtag = twin
    twin.jitted_fn = make(pure)
    return twin


def held_arguments(function: Any) -> Any:
    """Returns what `nnx.jit_partial` has bound, as a list of variables and arrays."""
    return getattr(function, "partial_args", ()) if is_jitted(function) else ()


def with_held_arguments(function: Any, held: Any) -> Any:
    if not held:
        return function
    twin = copy.copy(function)
    twin.partial_args = held
    return twin


def arrays(root: str, item: Any) -> dict[str, Any]:
    """Returns an object's arrays, each under its path from `root`."""
    return {
        name + jax.tree_util.keystr(keys[1:]): array
        for name, node in _nodes(root, item)
        for keys, array in jax.tree_util.tree_leaves_with_path(node)
    }


def leaves(arguments: Mapping[str, Any]) -> dict[str, Leaf]:
    """`nnx.jit` flattens each object into a list. An array that two objects share goes with the first."""
    found: dict[str, Leaf] = {}
    seen: set[int] = set()
    for name, argument in arguments.items():
        for keys, item in jax.tree_util.tree_leaves_with_path(argument, is_leaf=is_state):
            root = name + jax.tree_util.keystr(keys)
            unseen: list[Leaf] = []
            for path, node in _nodes(root, item) if is_state(item) else ():
                if id(node) not in seen:
                    seen.add(id(node))
                    unseen += [Leaf(path, numpy.shape(array)) for array in jax.tree_util.tree_leaves(node)]
            found |= {f"{root}.states[0][{at}]": leaf for at, leaf in enumerate(unseen)}
    return found


def _nodes(root: str, item: Any) -> Iterator[tuple[str, Any]]:
    nnx = sys.modules["flax.nnx"]
    for path, node in nnx.iter_graph(item):
        if isinstance(node, (nnx.Variable, jax.Array, numpy.ndarray)):
            yield root + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path), node


def cached_partial_parts(function: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Returns the function and the arguments that `nnx.cached_partial` has bound. It keeps them only in a closure."""
    if not inspect.isfunction(function) or not function.__globals__.get("__name__", "").startswith("flax.nnx"):
        return None
    bound = inspect.getclosurevars(function).nonlocals
    return (bound["f"], tuple(bound["cached_args"])) if {"f", "cached_args"} <= bound.keys() else None


def with_own_state(tree: Any, copy_array: Callable[[Any], Any]) -> Any:
    """Returns the tree with a copy of each NNX object. They are copied together, so that shared weights stay shared."""
    leaves, structure = jax.tree_util.tree_flatten(tree, is_leaf=is_state)
    objects = list(filter(is_state, leaves))
    if not objects:
        return tree
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(objects)
    copies = iter(nnx.merge(graph, jax.tree_util.tree_map(copy_array, state)))
    return structure.unflatten([next(copies) if is_state(leaf) else leaf for leaf in leaves])
