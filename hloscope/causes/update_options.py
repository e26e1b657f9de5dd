"""Keras and Optax put conditionals around an optimizer's update. There the user chose an option, not a branch."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.levers import LeverKind
from hloscope.causes.record import ANY, Remedy, Suspect
from hloscope.frameworks.updates import UpdateOption, may_have_options, ops_by_option
from hloscope.memory.flow import Buffer, descent, leaves, lineage
from hloscope.memory.replay import release
from hloscope.memory.spans import Span
from hloscope.model.hlo import Instruction
from hloscope.model.roles import Role

_PLAIN_UPDATE = LeverKind("plain_update", adds_no_time=True, changes_results=True)
_PLAIN_NEEDS = 2
"""A plain Adam step in Keras or Optax on CPU still had this many temporaries of the largest weight's size."""
_SMALLER_BATCH = "Each update then sees one batch, so tune the learning rate again."
_WORDS = {
    UpdateOption.KERAS_LOSS_SCALE: (
        "Keras's LossScaleOptimizer skips the update when a gradient overflows",
        'Use the policy "mixed_bfloat16", which needs no loss scale, and compile with the inner optimizer instead of '
        'LossScaleOptimizer. Under "mixed_float16", compile adds one by itself unless auto_scale_loss=False.',
    ),
    UpdateOption.KERAS_ACCUMULATION: (
        "Keras's gradient_accumulation_steps applies the update only on some steps",
        f"Make the optimizer without gradient_accumulation_steps, which frees its accumulators too. {_SMALLER_BATCH}",
    ),
    UpdateOption.OPTAX_IF_FINITE: (
        "optax.apply_if_finite skips the update when a gradient is not finite",
        "Replace optax.apply_if_finite(inner, ...) with optax.chain(optax.zero_nans(), optax.clip(limit), inner). That "
        "mends each gradient by itself, and no longer skips the step.",
    ),
    UpdateOption.OPTAX_MULTI_STEPS: (
        "optax.MultiSteps applies the update only on some steps",
        f"Use the inner optimizer without optax.MultiSteps, which frees its accumulators too. {_SMALLER_BATCH}",
    ),
}
_ACCUMULATING = (UpdateOption.KERAS_ACCUMULATION, UpdateOption.OPTAX_MULTI_STEPS)
REMEDIES = {option: Remedy(_PLAIN_UPDATE, {ANY: remedy}) for option, (_, remedy) in _WORDS.items()}


def suspects(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    for option, gates in _gates(evidence).items():
        touched = _touched(evidence, gates)
        if buffers := [buffer for buffer in free if buffer in touched]:
            yield _suspect(evidence, option, gates, buffers)


def _gates(evidence: Evidence) -> dict[UpdateOption, list[Instruction]]:
    """Finds the conditionals and fusions that each option has a part in."""
    schedule, module = evidence.schedule, evidence.schedule.module
    if module is None or not may_have_options(module, evidence.framework):
        return {}
    updating = [i for step, i in enumerate(schedule.steps) if i and _is_in_update(evidence, step, i)]
    ops = {i.name: [i, *schedule.fused(i)] for i in updating}
    found = ops_by_option(module, evidence.framework, [op for inside in ops.values() for op in inside])
    return {
        option: [i for i in updating if any(op.name in names for op in ops[i.name])] for option, names in found.items()
    }


def _is_in_update(evidence: Evidence, step: int, instruction: Instruction) -> bool:
    if evidence.framework.is_backward(instruction.op_name):
        return False
    if instruction.opcode != "conditional":
        return evidence.flow.after_forward[step]
    return any(buffer.after_forward for buffer in leaves(list(map(evidence.flow.operand, instruction.operands))))


def _weights(evidence: Evidence) -> list[Buffer]:
    return [buffer for buffer in evidence.timeline.residents if evidence.roles.of(buffer) is Role.WEIGHTS]


def _elements(buffer: Buffer) -> int:
    return math.prod(buffer.value.shape.dimensions)


def _touched(evidence: Evidence, gates: list[Instruction]) -> set[Buffer]:
    """Finds the values of a weight's size that these instructions read or make, in their branches too."""
    steps = [step for gate in gates for step in (*evidence.steps_inside(gate), evidence.schedule.step(gate))]
    read = [evidence.flow.operand(name) for gate in gates for name in gate.operands]
    found = leaves([*read, *map(evidence.results_at, steps)])
    sizes = set(map(_elements, _weights(evidence)))
    alike = {buffer for buffer in found if _elements(buffer) in sizes}
    family = {b for buffer in alike for b in (*lineage(buffer), *descent(buffer))}
    return {buffer for buffer in family if buffer.is_temporary and evidence.roles.of(buffer) is not Role.ACTIVATIONS}


def _suspect(evidence: Evidence, option: UpdateOption, gates: list[Instruction], buffers: list[Buffer]) -> Suspect:
    timeline = evidence.timeline

    def edit() -> list[Span]:
        """A plain update is in place, and takes each gradient as soon as it is made."""
        edits = [span for buffer in buffers for span in release(timeline, buffer)]
        needed_bytes = _PLAIN_NEEDS * max(buffer.size_bytes for buffer in buffers)
        edits.append((evidence.flow.after_forward.index(True), len(timeline.live_bytes), needed_bytes))
        if option in _ACCUMULATING:
            edits.append((0, len(timeline.live_bytes), -sum(weight.size_bytes for weight in _weights(evidence))))
        return edits

    conditionals = [gate for gate in gates if gate.opcode == "conditional"] or gates[:1]
    return Suspect(
        buffers,
        conditionals,
        lambda held: (
            f"{_WORDS[option][0]}. The update cannot then be made in place, so gradients and copies of the state "
            f"({inventory(held)}) are held beside it."
        ),
        REMEDIES[option],
        edit,
        evidence.lines_of(conditionals),
    )
