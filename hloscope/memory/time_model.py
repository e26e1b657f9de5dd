"""A roofline estimate of time.

A kernel takes as long as its matrix products, its other arithmetic or its memory traffic, whichever is most. To that
comes a delay that does not shrink with its arrays, which is what a loop over small parts pays for on every trip.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hloscope.memory.schedule import Region
from hloscope.memory.timeline import Timeline
from hloscope.model.devices import Device
from hloscope.model.hlo import CONTROL_FLOW, Instruction, split_operand
from hloscope.model.shapes import Shape

# What real kernels reach of the makers' figures.
_MATH_EFFICIENCY, _MEMORY_EFFICIENCY, _LINK_EFFICIENCY = 0.65, 0.85, 0.8
_PRODUCTS_IN_A_COMPLEX_ONE = 4
_LAUNCH_SECONDS = 2e-6
"""Every kernel takes this long to start and to drain, beside its work."""
# These two were fitted to the times of benchmarks/production.py on an H100. Only a GPU's chip has figures for them.
_CYCLES_FOR_AN_OP = 250
"""A thread runs the ops of a fusion one after another, so a long fusion is slow however few entries it has."""
_ENTRIES_IN_A_CYCLE = 12
"""A core computes this many entries of one op. It has more lanes, but indexing and bounds checks take most of them."""
_WITHOUT_ARITHMETIC = frozenset(
    ("bitcast", "broadcast", "constant", "custom-call", "dot", "get-tuple-element", "parameter", "reshape", "tuple")
)
_SLICES = ("slice", "dynamic-slice", "gather")
_WALKED_OPERAND = {"reduce": 0, "dynamic-update-slice": 1, "scatter": -1}
"""These ops work through the entries of that operand, and not through those of their result."""


class Arithmetic(NamedTuple):
    """The ops of a kernel apart from matrix products, and the entries that they compute together."""

    ops: int = 0
    entries: float = 0


def kernel_seconds(
    device: Device, math_seconds: float, touched_bytes: float, arithmetic: Arithmetic | None = None
) -> float:
    work_seconds = max(math_seconds, traffic_seconds(device, touched_bytes))
    if not touched_bytes:
        return work_seconds
    if arithmetic and device.chip:
        hertz = device.chip.clock_ghz * 1e9
        work_seconds = max(work_seconds, arithmetic.entries / (_ENTRIES_IN_A_CYCLE * device.chip.cores * hertz))
        work_seconds += arithmetic.ops * _CYCLES_FOR_AN_OP / hertz
    return work_seconds + _LAUNCH_SECONDS


def traffic_seconds(device: Device, size_bytes: float) -> float:
    return size_bytes / (device.memory_gb_per_second * 1e9 * _MEMORY_EFFICIENCY)


def product_seconds(device: Device, products: float, element_type: str | None) -> float:
    """Gives the time for that many multiplications and additions on a matrix unit. The type is spelled as in XLA."""
    double = device.double_teraflops or device.single_teraflops
    wide = {
        "f32": device.single_teraflops,
        "c64": device.single_teraflops / _PRODUCTS_IN_A_COMPLEX_ONE,
        "f64": double,
        "c128": double / _PRODUCTS_IN_A_COMPLEX_ONE,
    }
    return 2 * products / (wide.get(element_type or "", device.half_teraflops) * 1e12 * _MATH_EFFICIENCY)


def attention_products(query: Sequence[int], key: Sequence[int], *, is_backward: bool) -> float:
    """Takes the shapes of a fused kernel's operands. Its gradient makes the scores again, and four more products."""
    return math.prod(query) * key[1] * (5 if is_backward else 2)


class TimeModel:
    def __init__(self, timeline: Timeline, device: Device) -> None:
        self._timeline, self._device = timeline, device
        schedule = timeline.schedule
        self._seconds = [0.0] * len(timeline.live_bytes)
        for step in timeline.flow.inputs:
            if (instruction := schedule.steps[step]) and _is_kernel(instruction):
                self._seconds[step] = self._kernel_seconds(step, instruction)
        for regions in sorted(schedule.regions.values(), key=lambda found: found[-1].last):  # inner ones first
            self._weigh(regions)

    def _weigh(self, regions: list[Region]) -> None:
        """A loop counts for every trip, and of a conditional only the slowest branch counts."""
        owner = regions[0].owner
        spans = [range(region.first, region.last + 1) for region in regions]
        if owner.opcode == "while":
            factor = self._timeline.schedule.trips(owner) or 1
        else:
            factor = 0
            spans.remove(max(spans, key=self.of_steps))
        for span in spans:
            for step in span:
                self._seconds[step] *= factor

    @property
    def total_seconds(self) -> float:
        return sum(self._seconds)

    def of_steps(self, steps: Iterable[int]) -> float:
        return sum(self._seconds[step] for step in steps)

    def of_traffic(self, size_bytes: float) -> float:
        return traffic_seconds(self._device, size_bytes)

    def of_offloading(self, size_bytes: int) -> float | None:
        """Gives the time to copy to the host and back, with none of it hidden behind other work."""
        link = self._device.host_gb_per_second
        return 2 * size_bytes / (link * 1e9 * _LINK_EFFICIENCY) if link else None

    def _kernel_seconds(self, step: int, instruction: Instruction) -> float:
        flow = self._timeline.flow
        touched = [*flow.inputs[step], *flow.results.get(instruction.name, {}).values()]
        ops = self._timeline.schedule.fused(instruction)
        sizes = [buffer.size_bytes for buffer in touched if not buffer.is_workspace]
        for op in ops:
            sizes = self._less_unsliced(op, sizes)
        return kernel_seconds(self._device, sum(map(self._math_seconds, ops)), sum(sizes), _arithmetic(ops))

    def _less_unsliced(self, op: Instruction, sizes: list[int]) -> list[int]:
        """A kernel that reads or writes one slice does not touch the rest."""
        if op.opcode not in ("dynamic-slice", "dynamic-update-slice", "gather") or len(op.operands) < 2:
            return sizes
        whole = self._operand(op, 0).logical_bytes
        part = (self._operand(op, 1) if op.opcode == "dynamic-update-slice" else op.shape).logical_bytes
        return [min(part, size) if size == whole else size for size in sizes]

    def _math_seconds(self, op: Instruction) -> float:
        if op.opcode not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
            return 0.0
        result, left, right = next(op.shape.arrays(), op.shape), self._operand(op, 0), self._operand(op, 1)
        target = op.attributes.custom_call_target or ""
        if target.startswith("__cudnn$fmha") and len(right.dimensions) > 1:
            products = attention_products(left.dimensions, right.dimensions, is_backward="Backward" in target)
        elif labels := op.attributes.kernel_labels:
            products = _convolution_products(target, labels, left, right, result)
        elif contracting := op.attributes.contracting_dimensions:
            rank = len(left.dimensions)
            depth = math.prod(left.dimensions[at] for at in contracting if -rank <= at < rank)
            products = math.prod(result.dimensions) * depth
        else:
            return 0.0
        return product_seconds(self._device, products, left.element_type)

    def _operand(self, op: Instruction, position: int) -> Shape:
        module = self._timeline.schedule.module
        name, index = split_operand(op.operands[position])
        return (module and module.computations[op.computation].instructions[name].shape.at(index)) or op.shape


def _is_kernel(instruction: Instruction) -> bool:
    """Control flow only hands on its operands, and the second half of an asynchronous op only waits."""
    return instruction.opcode not in CONTROL_FLOW and not instruction.opcode.endswith("-done")


def _arithmetic(ops: Sequence[Instruction]) -> Arithmetic:
    """An op is computed only for the share of its entries that its readers need, which is less under a slice."""
    sizes = {op.name: max((math.prod(array.dimensions) for array in op.shape.arrays()), default=0) for op in ops}
    needed: dict[str, float] = {}
    count, entries = 0, 0.0
    for op in reversed(ops):
        share, size = min(needed.get(op.name, 1), 1), sizes[op.name]
        operands = [split_operand(operand)[0] for operand in op.operands]
        for name in operands:
            part = size / max(sizes.get(name, size), 1) if op.opcode in _SLICES else 1
            needed[name] = needed.get(name, 0) + share * part
        if op.opcode in _WALKED_OPERAND and len(operands) > 1:
            size = sizes.get(operands[_WALKED_OPERAND[op.opcode]], 0)
        if op.opcode not in _WITHOUT_ARITHMETIC:
            count, entries = count + 1, entries + share * size
    return Arithmetic(count, entries)


def _convolution_products(target: str, kernel_labels: str, left: Shape, right: Shape, result: Shape) -> float:
    # cuDNN's backward calls do the forward call's work, with the roles of their arrays changed.
    output, kernel = result, right
    if "BackwardFilter" in target:
        output, kernel = right, result
    elif "BackwardInput" in target:
        output = left
    features = dict(zip(kernel_labels, kernel.dimensions, strict=False)).get("o", 1)
    return math.prod(output.dimensions) * math.prod(kernel.dimensions) / max(features, 1)
