"""JAX's op names: a path of scopes, each wrapped in the transformations around it, and then the primitive.

jit(step)/transpose(jvp(layer_0))/vmap(jit(_take))/gather
"""

from __future__ import annotations

import re

from hloscope.frameworks.base import JAX, Framework, Kind, Phase
from hloscope.frameworks.names import JIT_SCOPES, OP_PARAMETERS, primitive
from hloscope.model.hlo import Instruction, Module, Source

_MODULE_PREFIXES = ("jit_", "pjit_", "pmap_")
# Nearly every op is asked for its phase, and before Python 3.12 an enum's member is slow to look up.
_UNMARKED, _FORWARD, _BACKWARD, _RECOMPUTED = Phase.UNMARKED, Phase.FORWARD, Phase.BACKWARD, Phase.RECOMPUTED
_JIT_SCOPE = re.compile(r"jit\(([^()]*)\)")
_KINDS = {
    "dot_general": Kind.MATMUL,
    "while": Kind.LOOP,
    "scan": Kind.LOOP,
    "select_n": Kind.SELECT,
    **dict.fromkeys(("add", "add_any", "sub", "mul", "max", "min"), Kind.COMBINE),
    **dict.fromkeys(("random_bits", "threefry2x32", "rng_bit_generator"), Kind.RANDOM),
}
_STACKING = ("broadcast_in_dim", "dynamic_update_slice", "while", "scan", "empty")
# The primitives that make an array in eager mode too, by the opcode that they lower to.
_MATERIALISING = {"broadcast": ("broadcast_in_dim",), "reshape": ("reshape", "squeeze", "broadcast_in_dim")}


class Jax(Framework):
    name = JAX
    telltales = ("jit(", "jit_", "pmap", "/jax/")
    keeps_untraced_residuals = True
    scans_by_slicing = True
    updates_whole_trees = True

    def made(self, module: Module) -> bool:
        if module.name.startswith(_MODULE_PREFIXES):
            return True
        return any(i.op_name.startswith(JIT_SCOPES) for i in module.entry.instructions.values())

    def phase(self, op_name: str) -> Phase:
        if "transpose(" in op_name:
            return _RECOMPUTED if "/rematted_computation" in op_name else _BACKWARD
        return _FORWARD if "jvp(" in op_name else _UNMARKED

    def kind(self, op_name: str) -> Kind:
        return _KINDS.get(primitive(op_name), Kind.OTHER)

    def is_differentiated_backward(self, op_name: str) -> bool:
        return -1 < op_name.find("jvp(") < op_name.find("transpose(")

    def is_batched(self, op_name: str) -> bool:
        return "vmap(" in op_name

    def is_in_inner_function(self, op_name: str) -> bool:
        # Older versions start every name with jit(f)/jit(main).
        return any(name != "main" for name in _JIT_SCOPE.findall(op_name.partition("/")[2]))

    def is_in_loop(self, op_name: str) -> bool:
        return "while/" in op_name

    def names_a_stack(self, op_name: str) -> bool:
        is_loops = "while" in op_name or "scan" in op_name
        return is_loops and self.phase(op_name) is Phase.FORWARD and primitive(op_name) in _STACKING

    def hides_transformations(self, module: Module) -> bool:
        """JAX 0.4.30 marks them only inside a name scope. It is known by the parameters that it appends to names."""
        names = (i.op_name for i in module.entry.instructions.values() if i.op_name.startswith(JIT_SCOPES))
        return not module.frames and any(OP_PARAMETERS.search(name) for name in names)

    def name_in_call(self, call_name: str, op_name: str) -> str:
        """Newer versions name the ops of a called function relative to the call."""
        is_relative = call_name and op_name.partition("/")[0] != call_name.partition("/")[0]
        return f"{call_name}/{op_name}" if is_relative else op_name

    def lowers_one_op(self, computation: str) -> bool:
        return computation.startswith("threefry2x32")

    def is_free_in_eager_mode(self, instruction: Instruction) -> bool:
        materialising = _MATERIALISING.get(instruction.opcode)
        return materialising is not None and primitive(instruction.op_name) not in materialising

    def is_added_by_loop(self, push: Source | None, loop: Source | None, *, is_read_back: bool) -> bool:
        """What `scan` adds has the line of the scan itself, and the body never reads it."""
        return not is_read_back and (push is None or loop is None or push == loop)
