"""Predicts the temporary bytes and the time of a program without compiling it. It only guides the planner.

The ops run in program order, and fuse roughly as XLA fuses them. In `tanh(x @ w) * 2` the product is stored, and the
rest takes no memory of its own unless something like another product needs it. An op that is fused away keeps alive
the stored values that it is made from. The buffers of the compiled original settle the doubtful cases, and say over
how many devices a value is spread.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hloscope.analysis.added_work import timing_device
from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax.attention import kernel
from hloscope.fixes.jax.ir.program import Block, Cond, Label, Loop, Op, Primitive, Scan, Value, While
from hloscope.fixes.jax.ir.running import summing_type
from hloscope.fixes.jax.parts.axes import ELEMENTWISE, REDUCTIONS
from hloscope.memory.spans import series
from hloscope.memory.time_model import Arithmetic, attention_products, kernel_seconds, product_seconds

_VIEWS = frozenset(
    [
        "barrier",
        "name",
        "pvary",
        "random_unwrap",
        "random_wrap",
        "reshape",
        "reshard",
        "sharding_constraint",
        "squeeze",
        "stop_gradient",
        "transpose",
    ]
)  # noqa: SIM905
_SLICES = frozenset(("slice", "dynamic_slice", "gather", "take", "split", "unstack"))
_PATTERNS = frozenset(("broadcast_in_dim", "iota"))
_FUSED = ELEMENTWISE | _SLICES | _PATTERNS | {"concatenate", "first", "joined", "pad", "rev", "stack", "tile", "widen"}
_SLOW = frozenset(("exp", "log", "sqrt", "rsqrt", "div", "sin", "cos", "tanh", "pow", "xor", "logistic"))
_UPDATES = frozenset(("dynamic_update_slice", "scatter", "scatter-add", "sort"))
_FUSING = _FUSED | _VIEWS - {"barrier"} | REDUCTIONS.keys() | _UPDATES
"""These ops compute their operands as they go."""
_ARITHMETIC = _FUSED - _PATTERNS | REDUCTIONS.keys()
_ELEMENT_TYPES = {"float32": "f32", "float64": "f64", "complex64": "c64", "complex128": "c128"}


class Held(NamedTuple):
    op: Op
    value: Value
    size_bytes: int
    enclosing: tuple[Op, ...]
    """The loops and conditionals around the op, outermost first."""


@dataclass(frozen=True)
class Forecast:
    moments: list[tuple[float, int]]
    """For each kernel, its seconds over all trips and the temporary bytes that are live."""
    spans: list[tuple[int, int, Held]]
    """The first and the last moment of each stored value, apart from those in bodies."""
    bodies: list[tuple[int, Op, Forecast]]
    """The moment at which each body starts."""

    @cached_property
    def peak_bytes(self) -> int:
        return max((size_bytes for _, size_bytes in self.moments), default=0)

    @cached_property
    def seconds(self) -> float:
        return sum(seconds for seconds, _ in self.moments)

    @cached_property
    def at_peak(self) -> list[Held]:
        peak = next((at for at, (_, size_bytes) in enumerate(self.moments) if size_bytes == self.peak_bytes), 0)
        return list(self._held_at(peak, ()))

    def _held_at(self, moment: int, enclosing: tuple[Op, ...]) -> Iterator[Held]:
        yield from (held._replace(enclosing=enclosing) for first, last, held in self.spans if first <= moment <= last)
        for start, op, body in self.bodies:
            if start <= moment < start + len(body.moments):
                yield from body._held_at(moment - start, (*enclosing, op))


class Forecaster:
    def __init__(self, original: Block, compiled: Explanation, devices: int) -> None:
        self._device = timing_device(compiled.dump)
        self._known: weakref.WeakKeyDictionary[Block, Forecast] = weakref.WeakKeyDictionary()
        counts = {math.prod(buffer.value.shape.dimensions) for buffer in compiled.timeline.buffers}
        factors = [factor for factor in range(devices, 0, -1) if devices % factor == 0]
        self._devices = devices
        self._spread: dict[Label | None, int] = {}
        """For each op whose result has the size of a compiled buffer, the number of devices that share it."""
        for op in (op for block in original.everywhere() for op in block.ops if op.outputs):
            size = max(value.size for value in op.outputs)
            if factor := next((f for f in factors if size % f == 0 and size // f in counts), None):
                self._spread[op.site.label] = factor

    def __call__(self, block: Block, *, has_own_results: bool = False) -> Forecast:
        """The results of the whole program, and those of a branch, have buffers that are counted elsewhere."""
        if block not in self._known:
            self._known[block] = self._forecast(block, has_own_results)
        return self._known[block]

    def _forecast(self, block: Block, has_own_results: bool) -> Forecast:
        demanded, results = _demanded(block), set(block.outputs)
        sources: dict[Value, frozenset[Value]] = {}  # for a value that is not stored, those that it is made from
        traffic: dict[Value, int] = {}  # and how many of their bytes it reads
        unpaid: dict[Value, list[int]] = {}  # and the entries of its ops, until the first kernel that computes it
        sizes = {value: value.size_bytes // self._share(None, value) for value in block.inputs}
        moments: list[tuple[float, int]] = []
        bodies: list[tuple[int, Op, Forecast]] = []
        first: dict[Value, int] = {}
        last: dict[Value, int] = {}
        replacing: list[tuple[Value, frozenset[Value]]] = []
        for op in block.ops:
            inputs = [value for value in op.inputs if not value.is_constant]
            read = frozenset().union(*(sources.get(value, (value,)) for value in inputs))
            read_bytes = min(sum(traffic.get(v, sizes.get(v, 0)) for v in inputs), sum(sizes[v] for v in read))
            sizes.update((value, self._stored_bytes(op, value)) for value in op.outputs)
            made_bytes = sum(sizes[value] for value in op.outputs)
            if op.name in _SLICES:
                read_bytes = min(read_bytes, made_bytes)
            fused = [*self._entries(op), *(entries for value in inputs for entries in unpaid.pop(value, ()))]
            if op.name in _VIEWS or (op.name in _FUSED and not self._is_stored(op, block, read, sizes, demanded)):
                sources.update(dict.fromkeys(op.outputs, read))
                traffic.update(dict.fromkeys(op.outputs, read_bytes))
                unpaid.update(dict.fromkeys(op.outputs[:1], fused))
                if not results.isdisjoint(op.outputs):
                    results |= read
                continue
            start = len(moments)
            for body, trips in self._bodies(op):
                bodies.append((len(moments), op, body))
                moments += [(seconds * trips, size_bytes) for seconds, size_bytes in body.moments]
            moments.append((self._own_seconds(op, read_bytes, sizes, Arithmetic(len(fused), sum(fused))), 0))
            first.update(dict.fromkeys(op.outputs, start))
            last.update(dict.fromkeys((*op.outputs, *read), len(moments) - 1))
            replacing += [(value, read) for value in _may_overwrite(op)]
        last.update(dict.fromkeys(results, len(moments) - 1))
        for value, read in replacing:  # a result takes the buffer of an operand that nothing needs afterwards
            ends = first[value]
            dying = (v for v in read if v in first and sizes[v] == sizes[value] and v not in results)
            if old := next((v for v in dying if ends <= last[v] <= ends + self._length(block.makers[value])), None):
                last[old] = ends - 1
        stored = (
            value
            for value in first
            if value not in results or (has_own_results and block.makers[value].name not in _FUSED)
        )
        spans = [(first[v], last[v], Held(block.makers[v], v, sizes[v], ())) for v in stored]
        live = series(((begin, end, held.size_bytes) for begin, end, held in spans), len(moments))
        return Forecast([(s, inner + own) for (s, inner), own in zip(moments, live, strict=True)], spans, bodies)

    def _entries(self, op: Op) -> list[int]:
        """Gives the entries that an op computes, or nothing if it is no arithmetic of a fusion."""
        if op.name not in _ARITHMETIC or not op.outputs:
            return []
        value = op.inputs[0] if op.name in REDUCTIONS else op.outputs[0]
        return [value.size // self._share(op, value)]

    def _length(self, op: Op) -> int:
        return sum(len(body.moments) for body, _ in self._bodies(op))

    def _is_stored(
        self, op: Op, block: Block, read: frozenset[Value], sizes: dict[Value, int], demanded: set[Value]
    ) -> bool:
        if not demanded.isdisjoint(op.outputs):
            return True
        if op.name in _PATTERNS or op.site.label not in self._spread:
            return False
        value, readers = op.outputs[0], block.readers.get(op.outputs[0], ())
        if len(readers) < 2:
            return False
        # With several readers, XLA stores a value if computing it for each would move more bytes, or be slow.
        is_made_from_less = all(each.size < value.size for each in read)
        return sum(sizes[each] for each in read) > 1.5 * sizes[value] or (op.name in _SLOW and is_made_from_less)

    def _share(self, op: Op | None, value: Value) -> int:
        if self._devices == 1 or not value.is_array:
            return 1
        mesh = value.aval.sharding.mesh
        automatic = max(self._devices // math.prod(mesh.shape[name] for name in mesh.manual_axes), 1)
        return min(self._spread.get(op.site.label, automatic) if op else automatic, automatic)

    def _stored_bytes(self, op: Op, value: Value) -> int:
        is_total = isinstance(op, Loop) and op.joins[op.outputs.index(value)] == "add"
        size_bytes = value.size * summing_type(value.aval.dtype).itemsize if is_total else value.size_bytes
        return int(size_bytes) // self._share(op, value)

    def _bodies(self, op: Op) -> list[tuple[Forecast, int]]:
        """Gives each body with its trips. Of a conditional only the slowest branch takes time."""
        bodies = [self(block, has_own_results=isinstance(op, Loop)) for block in op.blocks]
        if isinstance(op, Cond):
            slowest = max(bodies, key=lambda body: body.seconds)
            return [(body, 1 if body is slowest else 0) for body in bodies]
        trips = op.length if isinstance(op, Scan) else op.split.units // op.split.size if isinstance(op, Loop) else 1
        return [(body, trips if body is bodies[0] else 1) for body in bodies]

    def _own_seconds(self, op: Op, read_bytes: int, sizes: dict[Value, int], arithmetic: Arithmetic) -> float:
        made_bytes = sum(sizes[value] for value in op.outputs)
        if isinstance(op, Loop):  # each trip counts, writes its part of the stacks, and adds to the sums
            trips = -(-op.split.units // op.split.size)
            joins = (
                2 * sizes[value] / trips if isinstance(join, int) else 3 * sizes[value]
                for value, join in zip(op.outputs, op.joins, strict=True)
            )
            return trips * sum(kernel_seconds(self._device, 0, size_bytes) for size_bytes in (1, *joins))
        if op.blocks:
            return kernel_seconds(self._device, 0, 1) * (op.length if isinstance(op, Scan) else 1)
        if op.name in _UPDATES - {"sort"}:
            return kernel_seconds(self._device, 0, 2 * sum(value.size_bytes for value in op.inputs[1:]))
        element_type = _ELEMENT_TYPES.get(str(op.inputs[0].aval.dtype)) if products_of(op) else None
        share = self._share(op, op.outputs[0]) if op.outputs else 1
        math_seconds = product_seconds(self._device, products_of(op) / share, element_type)
        return kernel_seconds(self._device, math_seconds, read_bytes + made_bytes, arithmetic)


def _demanded(block: Block) -> set[Value]:
    """Gives the values that must lie in memory, because the block returns them or a reader cannot compute them."""
    demanded = set(block.outputs)
    for op in reversed(block.ops):
        if op.name not in _FUSING or (op.name in _VIEWS and not demanded.isdisjoint(op.outputs)):
            demanded.update(op.inputs)
    return demanded


def _may_overwrite(op: Op) -> tuple[Value, ...]:
    if isinstance(op, Scan):
        return op.outputs[: op.carry_count]
    return op.outputs if isinstance(op, While) or op.name in ELEMENTWISE or op.name in _UPDATES else ()


def products_of(op: Op) -> float:
    """Counts the multiplications that an op makes on a matrix unit."""
    if op.name in (kernel.FORWARD, kernel.BACKWARD):
        return attention_products(op.inputs[0].shape, op.inputs[1].shape, is_backward=op.name == kernel.BACKWARD)
    if isinstance(op, Primitive) and op.name == "dot_general":
        (contracted, _), _ = op.params["dimension_numbers"]
        return op.outputs[0].size * math.prod(op.inputs[0].shape[at] for at in contracted)
    if isinstance(op, Primitive) and op.name == "conv_general_dilated":
        features = op.inputs[1].shape[op.params["dimension_numbers"].rhs_spec[0]]
        return float(op.outputs[0].size * op.inputs[1].size / max(features, 1) / math.prod(op.params["lhs_dilation"]))
    return 0
