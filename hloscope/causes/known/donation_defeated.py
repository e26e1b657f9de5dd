"""An argument is donated, yet a temporary of its full size stands beside it."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import ANY, Cause, Remedy, Suspect
from hloscope.memory.donation import NOT_IN_PLACE, donated_results
from hloscope.memory.flow import Buffer, lineage
from hloscope.memory.replay import release

_REORDER = Remedy(
    levers.REORDER,
    {
        ANY: "Reorder, so that the update can be in place. Take what you need from the argument first and update it "
        "last, or else update it first and read only the result. If a loop scans over it, carry it and update its "
        "slices instead."
    },
)
_MOVING = (*NOT_IN_PLACE, "transpose", "reverse", "slice", "pad", "concatenate", "gather", "reduce-window", "sort")
"""These ops take an element of their result from other places of the operand, so they never work in place."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    at_peak = evidence.timeline.at_peak
    by_shape: dict[str, list[Buffer]] = {}
    for buffer in free:
        by_shape.setdefault(buffer.value.shape.text, []).append(buffer)
    doubles: dict[Buffer, Buffer] = {}
    for argument, result in donated_results(evidence.timeline).items():
        # A training step's gradients and new weights have the weights' sizes, and that is no fault.
        if result.after_forward or _moves_elements(evidence, result):
            continue
        alike = by_shape.get(argument.value.shape.text, [])
        if double := next((b for b in alike if b in at_peak and _stands_in(evidence, b, argument, result)), None):
            doubles |= dict.fromkeys(_same_array(double, alike), result)
    if doubles:
        yield _suspect(evidence, doubles)


def _same_array(buffer: Buffer, alike: list[Buffer]) -> list[Buffer]:
    """Gives the values that follow each other in the buffer's place with no gap, as a loop's state does."""
    in_place, chain = [b for b in alike if b.slot == buffer.slot], [buffer]
    for link in chain:
        chain += [b for b in in_place if b.start <= link.end and link.start <= b.end and b not in chain]
    return chain


def _stands_in(evidence: Evidence, buffer: Buffer, argument: Buffer, result: Buffer) -> bool:
    """Tells whether the buffer is a copy of the old value, the new one before it is copied home, or a step between."""
    if buffer.after_forward or _moves_elements(evidence, buffer):
        return False
    forms = {buffer, evidence.attribution.loop_result(buffer)}
    if argument in lineage(buffer) or not forms.isdisjoint(lineage(result)):
        return True
    # If the result itself reads the argument, no order lets the temporary take the argument's place.
    return buffer.start in argument.uses and result.start in buffer.uses and result.start not in argument.uses


def _moves_elements(evidence: Evidence, buffer: Buffer) -> bool:
    ops = evidence.schedule.fused(evidence.attribution.producer(buffer).instruction)
    return any(op.opcode in _MOVING and 2 * op.shape.logical_bytes > buffer.size_bytes for op in ops)


def _suspect(evidence: Evidence, doubles: dict[Buffer, Buffer]) -> Suspect:
    attribution, largest = evidence.attribution, max(doubles, key=lambda buffer: buffer.size_bytes)
    return Suspect(
        list(doubles),
        attribution.producers(doubles),
        lambda held: (
            f"An argument is donated, but XLA cannot update it in place, and holds a second array of its size "
            f"({inventory(held)}). The old or a half-updated value is still read on the way to the new one."
        ),
        _REORDER,
        lambda: [span for buffer in doubles for span in release(evidence.timeline, buffer)],
        [attribution.source(largest), *evidence.lines_of(attribution.producers([doubles[largest]]))],
    )


_MANUAL = """\
Donation only lets the result take the argument's place. If the step reads the old value beside the new one, or beside
a value between the two, XLA needs a second array all the same. Here the fix lets the loop read only the argument.

```python
# JAX
def example(fixed):
    def step(scores):
        weights = jnp.exp(scores)

        def add_row(i, total):
            return total + scores[i] ** 2 * (jnp.exp(scores[i]) if fixed else weights[i])

        return weights / lax.fori_loop(0, 4, add_row, jnp.ones(256))

    return jax.jit(step, donate_argnums=0), data(32768, 256)
```
"""

CAUSE = Cause(
    id="donation_defeated",
    title="A donated argument is not updated in place",
    detect=_detect,
    remedies=(_REORDER,),
    manual=_MANUAL,
)
