"""A loop's state is copied on every trip, because it cannot be updated in place."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.constructs import is_users_loop, loop_state
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import ANY, Cause, Remedy, Suspect
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import release
from hloscope.model.hlo import Instruction

_REORDER = Remedy(
    levers.REORDER,
    {
        ANY: "In the loop's body, take what you need from the state before you update it, or else read the updated "
        "state. XLA can then update it in place."
    },
)


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    available = set(free)
    extra = {buffer: loop for buffer, loop in _second_copies(evidence) if buffer in available}
    if not extra:
        return
    loops = list({loop.name: loop for loop in extra.values()}.values())
    largest = max(extra, key=lambda buffer: buffer.size_bytes)
    yield Suspect(
        list(extra),
        loops,
        lambda held: (
            f"A loop copies its state on every trip ({inventory(held)}), because the body still reads the old "
            "value when it writes the new one."
        ),
        _REORDER,
        lambda: [span for buffer in extra for span in release(evidence.timeline, buffer)],
        [evidence.attribution.source(largest), *evidence.lines_of(loops)],
    )


def _second_copies(evidence: Evidence) -> Iterator[tuple[Buffer, Instruction]]:
    """Either the old state is copied out of its slot, or the new state is made elsewhere and copied in."""
    for loop in evidence.constructs("while"):
        slots, inside = {buffer.slot for buffer in loop_state(evidence, loop)}, evidence.steps_inside(loop)
        for copy in _copies_in(evidence, loop):
            outside = [buffer for buffer in (copy, *copy.merges) if buffer.slot not in slots]
            if len(outside) == 1 and outside[0].start in inside:
                yield outside[0], loop


def _copies_in(evidence: Evidence, loop: Instruction) -> list[Buffer]:
    """Gives the copies in the loop's own body, without those of the constructs inside it."""
    made = [buffer for step in evidence.steps_inside(loop) for buffer in evidence.results_at(step) if buffer.is_copy]
    own = [buffer for buffer in made if evidence.schedule.enclosing(buffer.instruction)[-1].owner is loop]
    return own if own and is_users_loop(evidence, loop) else []


_MANUAL = """\
The body reads the old state beside writing the new one, so the update cannot be in place. Here the fix reads each
state right after it is written, instead of one trip later.

```python
# JAX
def example(fixed):
    def step(table, probe):
        def body(i, state):
            table, total = state
            updated = table.at[i].set(jnp.sin(table[i]))
            return updated, total + (updated if fixed else table) @ probe

        if fixed:
            return lax.fori_loop(0, 7, body, (table, table @ probe))[1]
        return lax.fori_loop(0, 8, body, (table, jnp.zeros(len(table))))[1]

    return step, data(8192, 256), data(256)
```
"""

CAUSE = Cause(
    id="loop_copy",
    title="A loop copies its state on every trip",
    detect=_detect,
    remedies=(_REORDER,),
    manual=_MANUAL,
)
