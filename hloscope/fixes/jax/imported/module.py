"""Runs a StableHLO module's ops as JAX primitives, each under its own name and source line."""

from __future__ import annotations

import functools
import re
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.mlir import ir

from hloscope.fixes.jax.imported.rules import RULES
from hloscope.fixes.jax.imported.types import aval_of, origin_of
from hloscope.fixes.jax.imported.verbatim import verbatim
from hloscope.frameworks.locator import is_own_call
from hloscope.frameworks.loop_names import is_added_by_shrink
from hloscope.model.hlo import Source
from hloscope.runtime.jax.private.modules import stablehlo_from

# jit(step)/dense/MatMul/dot_general
_ADDED_BY_JAX = re.compile(r"^jit\(\w*\)/|/[^/]*$")


class ImportedModule:
    """It must be traced with 64-bit types enabled. It raises `NotImportable` for what JAX has no types for."""

    def __init__(self, hlo_proto: bytes) -> None:
        self._module = stablehlo_from(hlo_proto)
        self._functions = ir.SymbolTable(self._module.operation)
        body = self._functions["main"].regions[0].blocks[0]
        self.parameters = list(map(aval_of, body.arguments))
        self.results = list(map(aval_of, list(body.operations)[-1].operands))

    @property
    def aliases(self) -> dict[int, int]:
        """Maps each result that takes a parameter's place to that parameter."""
        attributes = self._module.operation.attributes
        listed = attributes["mhlo.input_output_alias"] if "mhlo.input_output_alias" in attributes else ()  # noqa: SIM401
        return {next(iter(each["output_index"]), 0): each["alias"]["parameter_number"].value for each in listed}

    def __call__(self, *arguments: Any) -> list[Any]:
        return self._opened(self._functions["main"].regions[0], {})(*arguments)

    def _opened(self, region: Any, outer: MutableMapping[Any, Any]) -> Callable[..., list[Any]]:
        """A region may read the values around it."""

        def function(*arguments: Any) -> list[Any]:
            block = region.blocks[0]
            values = ChainMap(dict(zip(block.arguments, arguments, strict=True)), outer)
            *ops, last = block.operations
            for op in ops:
                values.update(zip(op.results, self._results(op.operation, values), strict=True))
            return [values[operand] for operand in last.operands]

        return function

    def _results(self, op: Any, values: MutableMapping[Any, Any]) -> Sequence[Any]:
        operands = [values[operand] for operand in op.operands]
        if op.name == "func.call":
            return self._opened(self._functions[op.attributes["callee"].value].regions[0], {})(*operands)
        wanted, (name, source) = [(aval.shape, aval.dtype) for aval in map(aval_of, op.results)], origin_of(op)
        names = source_info_util.new_name_stack().extend(name) if name else source_info_util.new_name_stack()
        with source_info_util.user_context(_traceback_at(source), name_stack=names):
            try:
                rule = RULES[op.name.rpartition(".")[2]]
                results: list[Any] = jax.tree.leaves(rule(op, functools.partial(self._opened, outer=values), *operands))
                if [(result.shape, result.dtype) for result in results] == wanted:
                    return results
            except (KeyError, NotImplementedError, TypeError, ValueError):
                pass  # there is no rule, or JAX refuses this form, as it does a sum of booleans
            return verbatim(op, operands)


def with_plain_locations(module: Any) -> Any:
    """Gives each op of a lowered module its framework's own name again, and one line in place of a stack.

    TensorFlow drops the table of stack frames of a module that it calls, and the dump would have no lines.
    """

    def simplify(op: Any) -> Any:
        name, source = origin_of(op)
        ending = "/while" if is_added_by_shrink(name) else ""  # by this, a chunk loop is told from the user's loops
        parts = [ir.Location.name(_ADDED_BY_JAX.sub("", name) + ending)]
        if source and not is_own_call(source.file):
            parts.append(ir.Location.file(source.file, source.line, 0))
        op.location = ir.Location.fused(parts)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(simplify)
    return module


@functools.lru_cache(maxsize=4096)
def _traceback_at(source: Source | None) -> Any:
    """JAX takes an op's line from a Python stack. So this takes the stack of code that claims to be on that line."""
    capture = type(source_info_util.current().traceback).get_traceback
    if source is None:
        return capture()
    code = compile("capture()", source.file, "eval").replace(co_firstlineno=max(source.line, 1))
    return eval(code, {"capture": capture})
