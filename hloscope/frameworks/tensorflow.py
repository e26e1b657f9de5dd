"""TensorFlow's op names: a path of scopes, and then the op's type with a counter that makes it unique.

gradient_tape/model/dense_1/MatMul_2
"""

from __future__ import annotations

import re

from hloscope.frameworks.base import TENSORFLOW, Framework, Kind, Phase
from hloscope.frameworks.layer_names import layer_scopes
from hloscope.frameworks.names import op_family
from hloscope.model.hlo import Instruction, Module
from hloscope.model.roles import LayerPath

# a_inference_step_46__.7, or from autoclustering, cluster_12__XlaCompiledKernel_true_.40
_MODULE_PREFIX = re.compile(r"a_inference_|cluster_\d+")
# gradient_tape/cond/gradients/cond/matmul_grad/MatMul
_GRADIENT_OF = re.compile(r"(?:.*/)?gradients/(.+?)_grad(?:_\d+)?/")
_KINDS = {
    "MatMul": Kind.MATMUL,
    "matmul": Kind.MATMUL,
    "while": Kind.LOOP,
    "while_grad": Kind.LOOP,
    "AddN": Kind.SUM_OF_MANY,
    "accumulator": Kind.EMPTY_STACK,
    "FakeParam": Kind.PLACEHOLDER,
    "XLA_Args": Kind.BOUNDARY,
    "XLA_Retvals": Kind.BOUNDARY,
}
_CALLED_MODULE = "XlaCallModule/"  # which starts every name in a step that `shrink` has edited
_COMBINING = ("add", "sub", "mul", "max", "min")
_UPDATES = ("/AssignVariableOp", "/AssignAddVariableOp", "/AssignSubVariableOp", "/ResourceApply")


class TensorFlow(Framework):
    name = TENSORFLOW
    telltales = ("a_inference_", "gradient_tape/", "tensorflow", "/accumulator")
    has_unique_op_names = True
    skips_needless_casts = True

    def made(self, module: Module) -> bool:
        if _MODULE_PREFIX.match(module.name):
            return True
        return any(i.op_name == "XLA_Args" for i in module.entry.instructions.values())

    def phase(self, op_name: str) -> Phase:
        """A forward op has no mark: only its readers tell it from one outside the tape."""
        if "/rematted_computation" in op_name:  # in a step that `shrink` has edited
            return Phase.RECOMPUTED
        if "gradient_tape/" in op_name or op_name.startswith("gradients/"):
            return Phase.BACKWARD
        return Phase.UPDATE if any(mark in f"/{op_name}" for mark in _UPDATES) else Phase.UNMARKED

    def kind(self, op_name: str) -> Kind:
        family = op_family(op_name)
        if family in _KINDS:
            return _KINDS[family]
        if "TensorList" in family:
            return Kind.STACK_ACCESS
        if "random" in op_name.lower() or "dropout" in op_name.lower():
            return Kind.RANDOM
        return Kind.COMBINE if family.lower().startswith(_COMBINING) else Kind.OTHER

    def tapes_operands(self, op_name: str) -> bool:
        return op_family(op_name).lower().startswith((*_COMBINING, "truediv", "realdiv"))

    def layers(self, op_name: str) -> LayerPath:
        gradient = _GRADIENT_OF.match(op_name)
        return layer_scopes((gradient[1] if gradient else op_name).removeprefix(_CALLED_MODULE), has_op_scopes=True)

    def is_in_loop(self, op_name: str) -> bool:
        return "while/" in op_name

    def is_free_in_eager_mode(self, instruction: Instruction) -> bool:
        if instruction.opcode == "broadcast":
            return not instruction.op_name or self.kind(instruction.op_name) is Kind.PLACEHOLDER
        return instruction.opcode == "reshape"

    def forward_op_of(self, op_name: str) -> str | None:
        """Gradient ops, zero fills and pushes all carry the line of `tape.gradient`. Their names tell more."""
        is_added = op_name.startswith("XLA_") or "/FakeParam" in op_name or "/TensorListPush" in op_name
        if not is_added and not self.is_backward(op_name):
            return None
        gradient = _GRADIENT_OF.match(op_name)
        return gradient[1] if gradient else op_name.rpartition("gradient_tape/")[2].rpartition("/")[0]
