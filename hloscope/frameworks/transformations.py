"""Reads from an op's name which of JAX's transformations lie around it, and what code it belongs to."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hloscope.frameworks.names import primitive, without_function

VMAP, JACFWD, JACREV, HESSIAN = "jax.vmap", "jax.jacfwd", "jax.jacrev", "jax.hessian"
# jit(step)/jit(diagonal)/gather, or in TensorFlow, diag_part and Trace/diag_part
_DIAGONAL = re.compile(r"jit\(_?(?:diag|diagonal|trace)\)|diag_part|DiagPart")
_TRANSFORMED_SCOPE = re.compile(r"(?:(?:vmap|jvp|transpose)\()+")
_CHECKPOINT_SCOPE = re.compile(r"/(?:checkpoint|remat2?)/")
_ATTENTION = re.compile(r"attention|attend|attn", re.IGNORECASE)


def vmaps_around(op_name: str) -> int:
    return op_name.partition(";")[0].count("vmap(")


def scopes_before_vmap(op_name: str, level: int) -> str:
    """Gives the start of the name, up to the vmap of that level. The outermost has level 1."""
    return "vmap(".join(op_name.split("vmap(")[:level])


def is_differentiated_around(op_name: str, level: int) -> bool:
    """Tells the gradient of a batched model from per-example gradients, whose vmap lies around the gradient."""
    return "transpose(" in scopes_before_vmap(op_name.partition(";")[0], level)


def jacobian_at(level: int, op_names: Iterable[str]) -> str:
    """Names the Jacobian that the vmap of that level belongs to, by the transformations just inside it."""
    inside = {"vmap(".join(name.split("vmap(")[level:]) for name in op_names}
    if any(rest.startswith("transpose(") for rest in inside):
        return JACREV
    return HESSIAN if any(rest.startswith("jvp(vmap(transpose(") for rest in inside) else JACFWD


def is_second_order(op_name: str) -> bool:
    """The gradient of a checkpoint is named transpose(jvp(jvp(...))), and is of the first order."""
    scopes = (scope.replace("vmap(", "") for scope in _TRANSFORMED_SCOPE.findall(op_name))
    return any(scope.startswith("jvp(jvp(") or "jvp(transpose(" in scope for scope in scopes)


def is_vmaps_own_test(op_name: str) -> bool:
    """A loop under vmap runs while any example's condition holds. That joins the examples, but changes no result."""
    return "vmap(" in op_name and op_name.endswith(("/while/cond/reduce_or", "/while"))


def takes_diagonal(op_name: str) -> bool:
    return bool(_DIAGONAL.search(op_name))


def is_in_checkpoint(op_name: str) -> bool:
    return bool(_CHECKPOINT_SCOPE.search(op_name))


def is_recomputed_product(op_name: str) -> bool:
    """Tells whether a checkpoint repeats this matmul or convolution. Unlike a cheap op, fusion never copies one."""
    return "rematted_computation" in op_name and primitive(op_name) in ("dot_general", "conv_general_dilated")


def names_attention(name: str) -> bool:
    """Tells whether the name of an op or of a function speaks of attention."""
    return bool(_ATTENTION.search(without_function(name)))
