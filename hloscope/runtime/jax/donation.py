"""Donates arguments of a function that is lowered already.

Wrapping the function in another `jax.jit` would lose its own options and its library's handling of state. So this
marks the arguments in a copy of the StableHLO, as JAX does. Putting the copy in place takes private fields.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import jax
from jax.extend.mlir import ir

from hloscope.model.errors import HloscopeError

# Donated already, or a constant that JAX passes as an argument.
_NOT_TO_DONATE = ("tf.aliasing_output", "jax.buffer_donor", "jax.const")


def donating(lowered: Any, parameters: Collection[int]) -> Any:
    """`parameters` are numbers of the compiled module's parameters."""
    lowering: Any = copy.copy(getattr(lowered, "_lowering", None))
    if not hasattr(lowering, "_hlo") or lowering.compile_args.get("tuple_args"):
        raise HloscopeError(f"with JAX {jax.__version__}, this function's arguments cannot be donated from outside")
    with lowering._hlo.context:
        module = ir.Module.parse(lowering._hlo.operation.get_asm(enable_debug_info=True))
        main = ir.SymbolTable(module.operation)["main"]
        marks = _argument_attributes(main)
        for number in parameters:
            if not any(name in marks[number] for name in _NOT_TO_DONATE):
                marks[number]["jax.buffer_donor"] = ir.BoolAttr.get(True)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in marks])
    lowering._hlo, lowering._executable = module, None
    twin = copy.copy(lowered)
    twin._lowering = lowering
    return twin


def _argument_attributes(function: Any) -> list[dict[str, Any]]:
    if "arg_attrs" not in function.attributes:
        return [{} for _ in function.arguments]
    return [{each.name: each.attr for each in ir.DictAttr(given)} for given in function.attributes["arg_attrs"]]
