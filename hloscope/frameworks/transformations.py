"""Reads from an op's name which of JAX's transformations lie around it, and what code it belongs to."""

from __future__ import annotations

import re

from hloscope.frameworks.names import primitive, without_function

_TRANSFORMED_SCOPE = re.compile(r"(?:(?:vmap|jvp|transpose)\()+")
_CHECKPOINT_SCOPE = re.compile(r"/(?:checkpoint|remat2?)/")
_ATTENTION = re.compile(r"attention|attend|attn", re.IGNORECASE)


def vmaps_around(op_name: str) -> int:
    """Counts the vmaps in the outermost scope that has any. Those further in are mostly a library's own."""
    return next((count for scope in _TRANSFORMED_SCOPE.findall(op_name) if (count := scope.count("vmap("))), 0)


def has_vmap_outermost(op_name: str) -> bool:
    """A vmap is outermost for per-example gradients, and is not for the gradient of a batched model."""
    scope = _TRANSFORMED_SCOPE.search(op_name)
    return scope is not None and scope.group().startswith("vmap(")


def is_in_checkpoint(op_name: str) -> bool:
    return bool(_CHECKPOINT_SCOPE.search(op_name))


def is_recomputed_product(op_name: str) -> bool:
    """Tells whether a checkpoint repeats this matmul or convolution. Unlike a cheap op, fusion never copies one."""
    return "rematted_computation" in op_name and primitive(op_name) in ("dot_general", "conv_general_dilated")


def names_attention(name: str) -> bool:
    """Tells whether the name of an op or of a function speaks of attention."""
    return bool(_ATTENTION.search(without_function(name)))
