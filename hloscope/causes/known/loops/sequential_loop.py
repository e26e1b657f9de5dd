"""A loop makes many trips of tiny kernels. That costs no memory, but leaves the device idle."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes.constructs import is_stack, is_users_loop, loop_state
from hloscope.causes.evidence import Evidence
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.memory.flow import Buffer
from hloscope.model.hlo import Instruction
from hloscope.model.units import MIB, format_bytes

_BATCH = Remedy(
    None,
    {
        JAX: "Give each trip more work: batch independent sequences together with vmap, or pass unroll=8 to lax.scan.",
        TENSORFLOW: "Give each trip more work: batch independent sequences together.",
    },
)
_MANY_TRIPS = 500
"""At some microseconds for each kernel's launch, fewer trips add up to no noticeable time."""
_TINY_BYTES = MIB
"""A GPU moves this much in less time than it takes to launch the kernel."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    found = []
    for loop in evidence.constructs("while"):
        trips = evidence.schedule.trips(loop) or 0
        is_long = trips >= _MANY_TRIPS and loop.op_name and is_users_loop(evidence, loop)
        if is_long and (largest_bytes := _largest_in_a_trip(evidence, loop, trips)) <= _TINY_BYTES:
            found.append((trips, largest_bytes, loop))
    if found:
        trips, largest_bytes, _ = max(found, key=lambda item: item[0])
        loops = [loop for _, _, loop in found]
        summary = (
            f"A loop makes {trips:,} trips, one after another, with no value above {format_bytes(largest_bytes)}. "
            "That costs no memory, but the device idles between tiny kernels."
        )
        yield Suspect([], loops, lambda _: summary, _BATCH, list, evidence.lines_of(loops), own_bytes=0)


def _largest_in_a_trip(evidence: Evidence, loop: Instruction, trips: int) -> int:
    """A trip touches only one slice of a stack, so stacks do not count. Nor does a library's workspace."""
    inside = evidence.steps_inside(loop)
    stacks = {buffer.slot for buffer in loop_state(evidence, loop) if is_stack(evidence, buffer)}
    results = [b for step in inside for b in evidence.results_at(step)]
    made = [b.size_bytes for b in results if b.slot not in stacks and not b.is_workspace]
    return max([0, *made, *(_largest_read(evidence, step, trips) for step in inside)])


def _largest_read(evidence: Evidence, step: int, trips: int) -> int:
    read = evidence.flow.inputs.get(step, ())
    return max((b.size_bytes for b in read if b.value.shape.dimensions[:1] != (trips,)), default=0)


_MANUAL = """\
Thousands of trips of tiny kernels cost no memory, but leave the device idle. Give each trip more work.

```python
# JAX
def example(fixed):
    def step(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs, unroll=8 if fixed else 1)[0]

    return step, data(128, 128), data(2000, 32, 128)
```
"""

CAUSE = Cause(
    id="sequential_loop",
    title="Many trips of tiny kernels leave the device idle",
    detect=_detect,
    remedies=(_BATCH,),
    manual=_MANUAL,
)
