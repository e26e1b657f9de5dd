"""A loop returns a value for every trip, and those are much of the peak."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.constructs import is_users_loop, loop_state
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.causes.stacks import holders, later_forms, later_readers, stacks_of, starts_empty
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.libraries import DIFFRAX, KERAS, KERAS_2
from hloscope.frameworks.loop_names import library_that_made
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink
from hloscope.memory.spans import Span
from hloscope.model.hlo import Instruction

_ASSUMED = " The saving assumes that only one trip's value is kept."
_LAST_STEP = "Pass return_sequences=False to the recurrent layer, if the last step is all you need." + _ASSUMED
_KEEP_FEWER = Remedy(
    levers.LeverKind("keep_fewer", adds_no_time=True, changes_results=True),
    {
        JAX: "Return None as the body's second result, and keep the last value, or a running sum or maximum, in the "
        "carry. If you need a history, return only every n-th value from an outer scan, or a smaller type." + _ASSUMED,
        DIFFRAX: "Save fewer times, with saveat=diffrax.SaveAt(t1=True) or a shorter ts, or less of each state, with "
        "SaveAt(fn=...)." + _ASSUMED,
        TENSORFLOW: "Keep the last value, or a running sum or maximum, as a loop variable instead of a TensorArray. "
        "If you need a history, write only every n-th value, or a smaller type." + _ASSUMED,
        KERAS: _LAST_STEP,
        KERAS_2: _LAST_STEP,
    },
    is_beyond_shrink=True,
)
_REDUCE_INSIDE = Remedy(
    levers.REORDER,
    {
        JAX: "Keep the running sum or maximum in the carry of a lax.scan, and return None as the body's second "
        "result.{inputs}",
        TENSORFLOW: "Keep the running sum or maximum as a loop variable instead of a TensorArray.{inputs}",
        **{library: _KEEP_FEWER.words[library] for library in (DIFFRAX, KERAS, KERAS_2)},
    },
    defaults={"inputs": ""},
)
_INPUTS = " Prepare each trip's input inside the body too, and not all of them before the loop."
_MUCH = 0.25
"""A result is what the user asked for, so it is questioned only from this share of the peak."""
_SMALLER = 8
"""A value this many times smaller than another is a summary of it."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    for loop in evidence.constructs("while"):
        stacks = [stack for stack in stacks_of(evidence, loop) if _is_history(evidence, loop, stack)]
        if not stacks or not is_users_loop(evidence, loop):
            continue
        returned = _returned(evidence, stacks)
        # With no state but its counters it is a map, whose results are as large without the loop.
        state = [b.value.shape for b in loop_state(evidence, loop) if b not in stacks]
        if returned and not any(shape.dimensions or shape.element_type.startswith(("f", "c")) for shape in state):
            continue
        trips = _entries(evidence, max(stacks, key=lambda stack: stack.size_bytes))
        held = holders(evidence, loop, stacks, free)
        if evidence.bytes_at_peak(returned + held) >= _MUCH * evidence.timeline.peak_bytes:
            inputs = [] if returned else [b for b in free if _is_made_to_be_sliced(evidence, loop, b, trips)]
            yield _suspect(evidence, loop, trips, returned, held, [b for b in inputs if b not in held])


def _entries(evidence: Evidence, stack: Buffer) -> int:
    """Counts the slices that the stack has room for, along whichever axis the loop writes them."""
    module, whole = evidence.schedule.module, stack.value.shape.logical_bytes
    for op in evidence.schedule.fused(evidence.attribution.producer(stack.merges[0]).instruction):
        if module and op.opcode == "dynamic-update-slice" and op.shape.logical_bytes == whole and op.operands[1:]:
            update = module.computations[op.computation].instructions.get(op.operands[1], op)
            return whole // max(update.shape.logical_bytes, 1)
    return 1


def _is_made_to_be_sliced(evidence: Evidence, loop: Instruction, buffer: Buffer, trips: int) -> bool:
    """Tells whether the buffer is an input that is prepared for all trips at once, and only from arguments."""
    inside, inputs = evidence.steps_inside(loop), evidence.flow.inputs.get(buffer.start, ())
    if buffer.value.shape.dimensions[:1] != (trips,) or buffer.start >= inside.start or not buffer.uses:
        return False
    is_sliced = any(
        op.opcode == "dynamic-slice" for op in evidence.schedule.fused(evidence.schedule.steps[buffer.uses[0]])
    )
    return is_sliced and all(step in inside for step in buffer.uses) and not any(b.is_temporary for b in inputs)


def _is_history(evidence: Evidence, loop: Instruction, stack: Buffer) -> bool:
    """A history starts empty, and is then only returned or summarised. A table that the loop updates is none."""
    if stack.after_forward or not starts_empty(evidence, stack) or _entries(evidence, stack) < 2:
        return False
    inside = evidence.steps_inside(loop)
    if any(_is_lookup(evidence, step, stack) for step in evidence.flow.readers(stack.merges[-1]) if step in inside):
        return False
    return all(_summarises(evidence, step, stack) for step in later_readers(evidence, loop, stack))


def _is_lookup(evidence: Evidence, step: int, stack: Buffer) -> bool:
    """Tells whether the step makes another value from the stack.

    The second half of an asynchronous write makes none.
    """
    reads_it = any(read.slot == stack.slot for read in evidence.flow.inputs.get(step, ()))
    results = evidence.results_at(step)
    return reads_it and bool(results) and all(result.slot != stack.slot for result in results)


def _summarises(evidence: Evidence, step: int, stack: Buffer) -> bool:
    schedule = evidence.schedule
    is_sliced = len(schedule.enclosing(schedule.steps[step])) > len(schedule.enclosing(stack.instruction))
    if is_sliced or evidence.flow.after_forward[step]:
        return False
    return all(_SMALLER * result.size_bytes <= stack.size_bytes for result in evidence.results_at(step))


def _returned(evidence: Evidence, stacks: list[Buffer]) -> list[Buffer]:
    """Gives the buffers that stand for the stacks' output allocations at the peak."""
    numbers = {b.allocation.number for b in later_forms(evidence, stacks) if b.allocation.kind == "output"}
    return [b for b in evidence.timeline.at_peak if b.allocation.number in numbers]


def _suspect(
    evidence: Evidence, loop: Instruction, trips: int, returned: list[Buffer], held: list[Buffer], inputs: list[Buffer]
) -> Suspect:
    timeline, module = evidence.timeline, evidence.schedule.module

    def edit() -> list[Span]:
        freed_bytes = evidence.bytes_at_peak(returned) * (trips - 1) // trips
        return [(0, len(timeline.live_bytes) - 1, -freed_bytes), *shrink(timeline, held + inputs, 1 / trips)]

    use = "" if returned else " Afterwards they are only summed or otherwise reduced."
    made_by = library_that_made(module, loop) if module else None
    return Suspect(
        returned + held + inputs,
        [loop],
        lambda at_peak: f"A loop returns a value for each of its {trips:,} trips ({inventory(at_peak)}).{use}",
        _KEEP_FEWER if returned else _REDUCE_INSIDE,
        edit,
        evidence.lines_of([loop]),
        details={"inputs": _INPUTS} if inputs else {},
        library=made_by or (JAX if evidence.framework.name == JAX else None),
    )


_MANUAL = """\
A scan stacks whatever its body returns second, and a loop may write each trip's value into an array, along any axis.
Keep the last value or a running total in the carry instead. If you need a history, keep every n-th value or use a
smaller type. A `lax.map` is reported only if its results are then summed or otherwise reduced.

```python
# JAX
def example(fixed):
    def total(x):
        if fixed:
            return lax.scan(lambda c, _: ((jnp.sin(c[0]), c[1] + c[0]), None), (x, 0 * x), None, length=64)[0][1]
        return lax.scan(lambda h, _: (jnp.sin(h), h), x, None, length=64)[1].sum(axis=0)

    return total, data(256, 256)
```
"""

CAUSE = Cause(
    id="stacked_output",
    title="A loop returns a value for every trip",
    detect=_detect,
    remedies=(_KEEP_FEWER, _REDUCE_INSIDE),
    manual=_MANUAL,
)
