"""Finds how a program's results will be sharded without compiling it, by running Shardy's propagation alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy
from jax.sharding import NamedSharding, PartitionSpec


def propagated_shardings(module: Any, shapes: Sequence[Any], mesh: Any) -> list[Any]:
    """Takes a StableHLO module, which is left as it is, and the shapes of its results."""
    with module.context:
        module = module.operation.clone()
        passmanager.PassManager.parse("builtin.module(inline,sdy-propagation-pipeline)").run(module.operation)
        attributes = ir.SymbolTable(module.operation)["main"].attributes
        results = list(attributes["res_attrs"]) if "res_attrs" in attributes else [{}] * len(shapes)
        specs = map(_spec, results[len(results) - len(shapes) :], shapes)  # the tokens of effects come first
        return [NamedSharding(mesh, spec) for spec in specs]


def _spec(attributes: Any, shape: Any) -> Any:
    if "sdy.sharding" not in attributes:
        return PartitionSpec()
    dimensions = sdy.TensorShardingAttr(attributes["sdy.sharding"]).dimension_shardings[: shape.ndim]
    axes = (sdy.DimensionShardingAttr(dimension).axes for dimension in dimensions)
    return PartitionSpec(*(tuple(sdy.AxisRefAttr(axis).name for axis in each) or None for each in axes))
