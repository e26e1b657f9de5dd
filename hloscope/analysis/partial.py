"""What a dump still tells when it has no timeline."""

from __future__ import annotations

from hloscope.model.assignment import Value
from hloscope.model.dump import Dump
from hloscope.model.hlo import CONTROL_FLOW, Instruction

_NEVER_STORED = CONTROL_FLOW | {"parameter", "tuple", "get-tuple-element", "bitcast", "reshape", "broadcast"}


def signature_bytes(dump: Dump) -> tuple[int, int]:
    """Returns the bytes of the arguments and outputs, from the shapes in the HLO."""
    module = dump.unoptimised or dump.optimised
    output_bytes = module.entry.root.shape.logical_bytes if module else 0
    return sum(shape.logical_bytes for shape in dump.arguments), output_bytes


def largest_values(dump: Dump) -> list[tuple[Value, str]]:
    """Lists the values in device memory from the assignment alone, each with its allocation's kind."""
    allocations = dump.assignment.allocations if dump.assignment else ()
    found = [(value, a.kind) for a in allocations if a.is_on_device for value in a.values if not value.is_phi]
    return sorted(found, key=lambda pair: -pair[0].size_bytes)


def largest_results(dump: Dump) -> list[Instruction]:
    """Lists the ops with the largest results, from the HLO alone. XLA may never store those results."""
    module = dump.optimised or dump.unoptimised
    found = [i for i in module.instructions() if i.opcode not in _NEVER_STORED] if module else []
    return sorted(found, key=lambda instruction: -instruction.shape.logical_bytes)
