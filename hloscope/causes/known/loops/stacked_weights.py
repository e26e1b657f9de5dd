"""A loop stacks a value that is the same on every trip, such as a weight that its body reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hloscope.causes import advice, levers
from hloscope.causes.constructs import Group, buffers_of, largest_first
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.causes.stacks import holders, residuals, slots
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.libraries import KERAS, KERAS_2
from hloscope.frameworks.loop_names import runs_a_keras_cell
from hloscope.memory.flow import Buffer, leaves
from hloscope.memory.replay import shrink
from hloscope.model.hlo import Computation, Instruction
from hloscope.model.units import counted

_READ_ONCE = Remedy(
    levers.REORDER,
    {
        JAX: "Compute the value once before the loop, and let the body close over it. Keep it out of the carry.",
        TENSORFLOW: "Read each variable once before the loop, with w = tf.convert_to_tensor(variable), and use w in "
        "the body. Cast, split or transpose it there too.",
        f"{KERAS}/{TENSORFLOW}": "Read the weights of {layers} once, before the loop: pass the layer to "
        "hloscope.recompute(layer, runs=[]) before `fit`. With no runs, it recomputes nothing.",
    },
    defaults={"layers": "each recurrent layer"},
)
_IN_CELL = replace(_READ_ONCE, words={**_READ_ONCE.words, KERAS_2: advice.KERAS_2_LOOP})


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    group: Group = []
    trips: dict[str, int] = {}
    for loop in evidence.constructs("while"):
        stacks = residuals(evidence, loop)
        varying = _varying(evidence, loop) if stacks else set()
        if same := [stack for stack in stacks if _repeats(evidence, stack, varying)]:
            group.append((loop, holders(evidence, loop, same, free)))
            trips[loop.name] = slots(same)
    if group:
        yield _suspect(evidence, group, trips)


def _suspect(evidence: Evidence, group: Group, trips: dict[str, int]) -> Suspect:
    loops = largest_first(evidence, group)
    layers = dict.fromkeys(f'"{path[-1]}"' for loop in loops if (path := evidence.framework.layers(loop.op_name)))
    has_cell = runs_a_keras_cell(evidence.ops_inside(loops[0]))
    subject = "A loop stacks" if len(loops) == 1 else f"{counted(len(loops), 'loop')} stack"
    return Suspect(
        buffers_of(group),
        loops,
        lambda held: (
            f"{subject} up to {max(trips.values()):,} copies of weights, or of other values that are the same on "
            f"every trip, for the backward pass ({inventory(held)})."
        ),
        _IN_CELL if has_cell else _READ_ONCE,
        lambda: [span for loop, held in group for span in shrink(evidence.timeline, held, 1 / trips[loop.name])],
        evidence.lines_of(loops),
        details={"layers": " and ".join(layers)} if layers else {},
        library=KERAS if has_cell else None,
    )


def _varying(evidence: Evidence, loop: Instruction) -> set[Buffer]:
    """Finds what may differ from trip to trip: the loop's state, random bits, and all that follows from them."""
    found: set[Buffer] = set()
    for step in evidence.steps_inside(loop):
        instruction = evidence.schedule.steps[step]
        is_random = instruction is not None and instruction.opcode.startswith("rng")
        follows = is_random or not found.isdisjoint(evidence.flow.inputs.get(step, ()))
        found.update(result for result in evidence.results_at(step) if follows or result.value.is_phi)
    return found


def _repeats(evidence: Evidence, stack: Buffer, varying: set[Buffer]) -> bool:
    """A stack of zeros repeats too, but no array that the user could read earlier goes into it."""
    sources = _pushed_from(evidence, evidence.attribution.producer(stack.merges[0])) if stack.merges else []
    return varying.isdisjoint(sources) and any(source.value.shape.dimensions for source in sources)


def _pushed_from(evidence: Evidence, writer: Buffer) -> list[Buffer]:
    """Finds the values that a trip's slice is made from. The same kernel may write other stacks too."""
    module, instruction = evidence.schedule.module, writer.instruction
    if module is None or instruction is None:
        return []
    if instruction.opcode == "dynamic-update-slice":
        names = list(instruction.operands[1:2])
    elif instruction.opcode == "fusion" and instruction.callees():
        numbers = _parameters_of_slice(module.computations[instruction.callees()[0]], writer)
        names = [name for number, name in enumerate(instruction.operands) if number in numbers]
    else:
        return []
    return leaves([evidence.flow.operand(name) for name in names])


def _parameters_of_slice(body: Computation, writer: Buffer) -> set[int]:
    index = writer.value.shape_index
    wanted = set(body.root.operands[index[0] : index[0] + 1] if index else [body.root.name])
    numbers = set()
    for op in reversed(list(body.instructions.values())):
        if op.name not in wanted:
            continue
        if op.opcode == "parameter":
            numbers.add(op.parameter_number)
        is_push = op.opcode == "dynamic-update-slice" and op.shape.logical_bytes == writer.value.shape.logical_bytes
        wanted.update(op.operands[1:2] if is_push else op.operands)
    return numbers


_MANUAL = """\
TensorFlow saves every value that a loop's body makes for the backward pass, and reading a variable makes one. So a
Keras LSTM over 1,000 steps holds 1,000 copies of its weights. Read them once, before the loop. In Keras,
`hloscope.recompute(layer, runs=[])` does that.

```python
# TensorFlow
def example(fixed):
    variable = tf.Variable(data(256, 256) / 16)

    def step(x):
        with tf.GradientTape() as tape:
            w = tf.convert_to_tensor(variable) if fixed else variable
            _, h = tf.while_loop(lambda *_: True, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x), maximum_iterations=64)
            loss = tf.reduce_sum(h)
        return tape.gradient(loss, variable)

    return step, data(8, 256)
```
"""

CAUSE = Cause(
    id="stacked_weights",
    title="A loop stacks a copy of its weights for every trip",
    detect=_detect,
    remedies=(_READ_ONCE,),
    manual=_MANUAL,
)
