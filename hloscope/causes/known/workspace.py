"""A library call, such as cuDNN's or cuBLAS's, takes scratch memory."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.evidence import Evidence
from hloscope.causes.parts import CHUNKS
from hloscope.causes.record import Cause, Remedy, Suspect, Trial
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink
from hloscope.model.units import KIB, MIB, format_bytes

_IN_PARTS = "Scratch grows with the call's operands, so make the call on a part of the batch at a time, with"
_CHUNK = Remedy(
    levers.CHUNK,
    {
        JAX: f"{_IN_PARTS} lax.map (the saving assumes 16 parts).",
        TENSORFLOW: f"{_IN_PARTS} tf.map_fn (the saving assumes 16 parts; tried through JAX only).",
    },
)
_USUAL_BYTES = 32 * MIB + 4 * KIB
"""cuBLAS takes 32 MiB for any call on Hopper, and some calls add a few pointers. Nothing that the user does helps."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    if scratch := [buffer for buffer in free if buffer.size_bytes > _USUAL_BYTES and buffer.is_workspace]:
        ops = evidence.schedule.fused(max(scratch, key=lambda buffer: evidence.bytes_at_peak([buffer])).instruction)
        target = next((op.attributes.custom_call_target for op in ops if op.opcode == "custom-call"), "unnamed")
        yield Suspect(
            scratch,
            evidence.attribution.producers(scratch),
            lambda held: f"A library call ({target}) takes {format_bytes(sum(held.values()))} of scratch memory.",
            _CHUNK,
            lambda: shrink(evidence.timeline, scratch, 1 / CHUNKS),
        )


_MANUAL = """\
A library call takes scratch in proportion to its operands. cuBLAS's fixed 32 MiB is not reported.

```python
# JAX, on a GPU
def example(fixed):
    def step(x):
        if fixed:
            x = lax.map(lambda part: jnp.sort(part)[:8], x)
        return jnp.sort(x.ravel())[:8]

    return step, data(16, 1 << 19)
```
"""

CAUSE = Cause(
    id="workspace",
    title="A library takes a large workspace",
    detect=_detect,
    remedies=(_CHUNK,),
    trials=(Trial.NO_AUTOTUNING,),
    manual=_MANUAL,
)
