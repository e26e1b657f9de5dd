"""Whether the way that a captured run went leaves any doubt that a module is its step, and that the step is fine."""

from __future__ import annotations

from hloscope.frameworks.names import function_name, is_named_after
from hloscope.model.dump import Dump
from hloscope.model.hlo import Module
from hloscope.model.record import Ending, Record

_MOST_OPS_OF_A_HELPER = 8
"""The framework's own functions lower to fewer ops than this."""
_FAILURES = {
    Ending.FAILED: "The run failed",
    Ending.KILLED: "The run was killed or interrupted",
    Ending.UNFINISHED: "The run was killed, or has not ended yet",
}


def doubt_about_run(dump: Dump, record: Record) -> str | None:
    """Says why the module's figures cannot clear the run. It returns None if they can, or if no run was recorded."""
    if record.ending is None or record.ending is Ending.OUT_OF_MEMORY_HERE:
        return None
    failure = _FAILURES.get(record.ending)
    if is_single_op(dump.unoptimised or dump.optimised):
        return f"{f'{failure}, and this' if failure else 'This'} module is a single operation, not a compiled step."
    return failure and f"{failure}, so it may not have reached its largest program."


def is_single_op(module: Module | None) -> bool:
    """Tells whether the function is one of the framework's own, whose frames never show in a stack."""
    if module is None:
        return True
    ops = [i.op_name for i in module.entry.instructions.values() if i.opcode != "parameter" and i.op_name]
    if not ops or len(ops) >= _MOST_OPS_OF_A_HELPER:
        return not ops
    function = function_name(module.name).strip("_")
    if module.frames:
        return all(frame.function.rpartition(".")[2].strip("<>_") != function for frame in module.frames.values())
    return any(is_named_after(function, op) for op in ops)
