"""The networkx graph of a module's instructions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from hloscope.model.hlo import CONTROL_FLOW, Instruction, Module, split_operand

if TYPE_CHECKING:
    import networkx

Attributes = Mapping[str, str | int | bool]


def build_graph(module: Module, annotate: Callable[[Instruction], Attributes]) -> networkx.DiGraph[str]:
    """Builds the graph of a module's instructions.

    A fusion is one node. Edges follow the data, so the graph has no cycles.

    A callee's parameter is fed by the caller's operand (kind "branch", "loop" or "call"), and its root leads to the
    caller (kind "result"). An attribute that is unknown is left out, since GraphML cannot hold None.
    """
    import networkx

    graph: networkx.DiGraph[str] = networkx.DiGraph(module=module.name)
    walked = [computation for computation, _ in module.walk()]
    for computation in walked:
        for instruction in computation.instructions.values():
            graph.add_node(
                instruction.name,
                opcode=instruction.opcode,
                shape=instruction.shape.text,
                computation=computation.name,
                op_name=instruction.op_name,
                **annotate(instruction),
            )
    for computation in walked:
        for instruction in computation.instructions.values():
            operands = [split_operand(operand)[0] for operand in instruction.operands]
            graph.add_edges_from(((operand, instruction.name) for operand in operands), kind="data")
            if instruction.opcode in CONTROL_FLOW:
                kind = {"conditional": "branch", "while": "loop"}.get(instruction.opcode, "call")
                for position, name in enumerate(instruction.callees()):
                    callee = module.computations[name]
                    for parameter in callee.instructions.values():
                        # A conditional's first operand picks the branch, and each branch has one operand of its own.
                        at = position + 1 if kind == "branch" else parameter.parameter_number
                        if parameter.opcode == "parameter" and parameter.literal.isdecimal() and at < len(operands):
                            graph.add_edge(operands[at], parameter.name, kind=kind)
                    graph.add_edge(callee.root.name, instruction.name, kind="result")
    return graph
