"""Refuses a module that would be too large with its calls inlined, before any work is spent on inlining it."""

from __future__ import annotations

from hloscope.model.errors import FormatError
from hloscope.model.hlo import Module

MAX_NESTING = 150
"""Inlining recurses, and must stay within Python's stack."""
MAX_INLINED_INSTRUCTIONS = 2_000_000
"""This is five times the size of a transformer of 960 layers. Replaying that many takes about a gigabyte."""


def check_inlined_size(module: Module) -> None:
    sizes: dict[str, int] = {}
    depths: dict[str, int] = {}
    calls: dict[str, list[str]] = {}
    for computation, _ in module.walk():
        callers = [i for i in computation.instructions.values() if i.opcode in ("call", "conditional", "while")]
        calls[computation.name] = [name for caller in callers for name in caller.callees()]
        # A loop's condition is replayed twice: before its body and after it.
        calls[computation.name] += [name for i in callers if i.opcode == "while" for name in i.callees()[:1]]

    def measure(name: str, depth: int) -> None:
        if depth + depths.get(name, 0) > MAX_NESTING:
            raise FormatError(f"calls nest more than {MAX_NESTING} deep")
        if name not in sizes:
            for callee in calls[name]:
                measure(callee, depth + 1)
            sizes[name] = len(module.computations[name].instructions) + sum(sizes[callee] for callee in calls[name])
            depths[name] = max((depths[callee] + 1 for callee in calls[name]), default=0)

    measure(module.entry_name, 1)
    if sizes[module.entry_name] > MAX_INLINED_INSTRUCTIONS:
        raise FormatError(f"its calls inline to more than {MAX_INLINED_INSTRUCTIONS:,} instructions")
