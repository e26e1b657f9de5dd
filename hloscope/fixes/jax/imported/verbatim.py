"""Carries an op that has no translation through JAX, as a primitive that lowers to that very op."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.extend.mlir import ir

from hloscope.fixes.jax.imported.types import NotImportable, aval_of
from hloscope.runtime.jax.private.modules import register_lowering

_CONSTANT = "stablehlo.constant"


def verbatim(op: Any, arguments: Sequence[Any]) -> Sequence[Any]:
    """A constant operand goes along with the op, since some ops read a shape from one."""
    is_given = [op.name == _CONSTANT or getattr(each.owner, "name", None) != _CONSTANT for each in op.operands]
    has_effects = op.name == "stablehlo.rng" or "has_side_effect = true" in str(op)
    results: Sequence[Any] = _primitive(op.name.rpartition(".")[2]).bind(
        *(argument for argument, given in zip(arguments, is_given, strict=True) if given),
        text=_as_module(op, is_given),
        avals=tuple(map(aval_of, op.results)),
        has_effects=has_effects,
    )
    return results


def _as_module(op: Any, is_given: Sequence[bool]) -> str:
    """Writes a function that has only this op, and its constants."""
    with op.context, ir.Location.unknown():
        module = ir.Module.create()
        types = [operand.type for operand, given in zip(op.operands, is_given, strict=True) if given]
        signature = ir.TypeAttr.get(ir.FunctionType.get(types, [result.type for result in op.results]))
        attributes = {"function_type": signature, "sym_name": ir.StringAttr.get("main")}
        function = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
        body = function.regions[0].blocks.append(*types)
        parameters = iter(body.arguments)
        with ir.InsertionPoint(body):
            pairs = zip(op.operands, is_given, strict=True)
            operands = [next(parameters) if given else each.owner.clone().results[0] for each, given in pairs]
            ir.Operation.create("func.return", operands=list(_copied(op, operands).results))
        try:
            module.operation.verify()
        except ir.MLIRError:  # it calls another function of its module
            raise NotImportable(f"its op {op.name} cannot stand alone") from None
        return str(module)


def _copied(op: Any, operands: Sequence[Any]) -> Any:
    copy = op.clone()
    for position, operand in enumerate(operands):
        copy.operands[position] = operand
    return copy


@functools.cache
def _primitive(name: str) -> Any:
    """The prefix keeps the rules of JAX's primitive of the same name away from it."""
    primitive = core.Primitive(f"xla_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *arguments, avals, **rest: avals)
    register_lowering(primitive, _lower)
    return primitive


def _placed_here(op: Any) -> Any:
    """A parsed op has a line of the text as its location, in place of the user's line."""
    op.location = ir.Location.current
    return ir.WalkResult.ADVANCE


def _lower(context: Any, *arguments: Any, text: str, **rest: Any) -> Sequence[Any]:
    module = ir.Module.parse(text)
    body = module.body.operations[0].regions[0].blocks[0]
    values = dict(zip(body.arguments, arguments, strict=True))
    *ops, last = body.operations
    for op in ops:
        copy = _copied(op, [values[each] for each in op.operands])
        copy.operation.walk(_placed_here)
        values.update(zip(op.results, copy.results, strict=True))
    return [values[each] for each in last.operands]
