"""Donates arguments of a function that is lowered already.

Wrapping the function in another `jax.jit` would lose its own options and its library's handling of state. So this
marks the arguments in a copy of the StableHLO, as JAX does.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from jax.extend.mlir import ir

from hloscope.runtime.jax.private import functions as private

# An argument with one of these marks is donated already, or is a constant that JAX passes as an argument.
_NOT_TO_DONATE = ("tf.aliasing_output", "jax.buffer_donor", "jax.const")


def donating(lowered: Any, parameters: Collection[int]) -> Any:
    """Returns a copy that also donates the compiled module's parameters with these numbers."""
    twin, module = private.editable_copy(lowered)
    with module.context:
        main = ir.SymbolTable(module.operation)["main"]
        marks: list[dict[str, Any]] = [{} for _ in main.arguments]
        if "arg_attrs" in main.attributes:
            marks = [{each.name: each.attr for each in ir.DictAttr(given)} for given in main.attributes["arg_attrs"]]
        for number in parameters:
            if not any(name in marks[number] for name in _NOT_TO_DONATE):
                marks[number]["jax.buffer_donor"] = ir.BoolAttr.get(True)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in marks])
    return twin
