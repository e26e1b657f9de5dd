"""Establishes what the ops between attention's products compute, by running them on a few rows in float64.

Every row is independent of the others, so a few will do. They lie far apart, which shows a cap or a clip, and one has
all its keys masked. The ops must give a softmax of the scaled scores, and in the backward pass its exact gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from hloscope.fixes.jax.attention import layouts
from hloscope.fixes.jax.attention.layouts import NotFusable
from hloscope.fixes.jax.attention.on_rows import ENTRY_BY_ENTRY, REDUCTIONS
from hloscope.fixes.jax.attention.region import Placed, Region, source_of
from hloscope.fixes.jax.ir.program import Value

_KEYS = 8
_CENTRES = (0, 0, 1, -1, 30, -30, 1000, -1000)
"""Each row's logits lie around one of these."""
_TOLERANCE = 1e-7
_MOST_MASKS = 3
_NO_SOFTMAX = "its weights are more than a softmax of scaled and masked scores, as with dropout or a soft cap"


@dataclass(frozen=True)
class Outside:
    """What comes into the region from outside, by its source."""

    scalars: Mapping[Placed, float]
    masks: Sequence[Placed]
    added_masks: Mapping[Placed, float]
    """Each of these is zero for the keys that count, and otherwise a huge negative number, which is given."""
    biases: Sequence[Placed]
    masking_biases: Sequence[Placed]
    """These of the biases are known to be zero or huge in every entry."""


@dataclass(frozen=True)
class Formula:
    scale: float
    keeps: Mapping[Placed, bool]
    """For each mask, this is its value at the keys that count."""
    bias_sign: int
    """This is -1 if the bias is subtracted."""
    empty_row: str | None
    """If every key of a row is masked, its weights are "uniform", "zero" or "nan". None stands for anything else."""


def formula_of(region: Region, outside: Outside) -> Formula:
    if len(outside.masks) <= _MOST_MASKS:
        with numpy.errstate(all="ignore"):
            for bias_sign in (1, -1) if outside.biases else (1,):
                for keeps in itertools.product((True, False), repeat=len(outside.masks)):
                    if found := _tried(region, outside, dict(zip(outside.masks, keeps, strict=True)), bias_sign):
                        return found
    raise NotFusable(_NO_SOFTMAX)


def _tried(region: Region, outside: Outside, keeps: Mapping[Placed, bool], bias_sign: int) -> Formula | None:
    draw, shape = numpy.random.default_rng(0), (len(_CENTRES), _KEYS)
    forward = [product.weights for product in region.products if product.weights not in region.backward]

    def run(scores: Any, counted: Sequence[Any], bias: Any, cotangent: Any) -> dict[Value, Any]:
        masks = [*keeps, *outside.added_masks]
        given: dict[Placed, Any] = {**outside.scalars, **dict.fromkeys(outside.biases, bias_sign * bias)}
        for mask, own in zip(masks, counted, strict=True):
            given[mask] = own == keeps[mask] if mask in keeps else numpy.where(own, 0, outside.added_masks[mask])
        return _on_rows(region, scores, cotangent, given)

    count, ramp = len(keeps) + len(outside.added_masks), numpy.arange(_KEYS) * numpy.full(shape, 0.01)
    weights = run(ramp, [numpy.ones(shape, bool)] * count, numpy.zeros(shape), ramp)[forward[0]]
    scale = float(numpy.log(weights[0, -1] / weights[0, 0]) / ramp[0, -1])
    if not (numpy.isfinite(scale) and scale):
        return None
    logits, bias, cotangent = draw.normal(size=(3, *shape))
    logits, bias = logits + numpy.array(_CENTRES)[:, None], bias if outside.biases else 0 * bias
    counted = [(draw.random(shape) < 0.7) | (numpy.arange(_KEYS) == 0) for _ in range(count)]

    def gives(counted: Sequence[Any], weights: Any, gradient: Any) -> bool:
        found = run(logits / scale, counted, bias, cotangent)
        wanted = ((each.weights, gradient if each.weights in region.backward else weights) for each in region.products)
        return all(
            numpy.allclose(found[value], own, _TOLERANCE, _TOLERANCE * abs(scale) / 100) for value, own in wanted
        )

    masked = numpy.where(numpy.all(counted, axis=0), logits + bias, -numpy.inf)
    weights = numpy.exp(masked - masked.max(1, keepdims=True))
    weights /= weights.sum(1, keepdims=True)
    if not gives(counted, weights, scale * weights * (cotangent - (weights * cotangent).sum(1, keepdims=True))):
        return None
    # A row is emptied by each mask alone, and by all of them between them.
    columns = numpy.arange(_KEYS) + numpy.zeros(shape, int)
    ways = [[numpy.full(shape, at != only) for at in range(count)] for only in range(count)]
    ways.append([columns % max(count, 1) != at for at in range(count)])
    empty_row = next(
        (name for name, weight in (("uniform", 1 / _KEYS), ("zero", 0)) if all(gives(way, weight, 0) for way in ways)),
        None,
    )
    if all(numpy.isnan(run(logits, way, bias, cotangent)[forward[0]]).all() for way in ways):
        empty_row = "nan"
    return Formula(float(f"{scale:.9g}"), keeps, bias_sign, empty_row)


def _on_rows(region: Region, scores: Any, cotangent: Any, given: Mapping[Placed, Any]) -> dict[Value, Any]:
    values = {region.scores.outputs[0]: scores}
    if region.cotangent:
        values[region.cotangent.value] = cotangent
    for op in region.ops:
        operands = [
            values[value]
            if value in values
            else given[source_of(region.block, region.outside[op, at], past_broadcasts=True)]
            for at, value in enumerate(op.inputs)
        ]
        operands, result = [numpy.asarray(each, "float64") for each in operands], op.outputs[0]
        if op.name in ENTRY_BY_ENTRY:
            values[result] = ENTRY_BY_ENTRY[op.name](op, *operands)
        elif op.name in REDUCTIONS and result.size < op.inputs[0].size:
            values[result] = REDUCTIONS[op.name](numpy.broadcast_to(operands[0], scores.shape), 1, keepdims=True)
        else:
            values[result] = operands[0]
        if layouts.indices_in([region.keys]) <= layouts.indices_in(region.layouts[result]):
            values[result] = numpy.broadcast_to(values[result], scores.shape)
    return values
