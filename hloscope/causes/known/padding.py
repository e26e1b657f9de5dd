"""A TPU pads small dimensions to whole tiles."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import ANY, Cause, Listing, LogRule, Remedy, Suspect
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink
from hloscope.memory.spans import Span
from hloscope.model.log import LogBuffer
from hloscope.model.units import format_bytes

_RESHAPE = Remedy(
    levers.RESHAPE,
    {
        ANY: "Reshape or transpose so that the large dimension comes last, and write small matrix operations out as "
        "arithmetic on whole vectors. A TPU pads the last two dimensions to multiples of 8 and 128."
    },
)
_MUCH_PADDING = 2
"""Padding counts from this many times the data's size. Rounding a large dimension up to a tile adds far less."""
_LOG_ROUNDING = 0.995
"""A log prints sizes to two decimals, so exactly twice the size can read as a little less."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    timeline = evidence.timeline
    padded = list(filter(_is_padded, (*free, *timeline.residents)))

    def describe(held: dict[Buffer, int]) -> str:
        data_bytes = sum(buffer.value.shape.logical_bytes for buffer in held)
        return (
            f"The device pads small dimensions to whole tiles: {format_bytes(data_bytes)} of data take "
            f"{sum(held.values()) / data_bytes:,.0f} times as much ({inventory(held)})."
        )

    def edit() -> list[Span]:
        edits = [s for b in padded for s in shrink(timeline, [b], b.value.shape.logical_bytes / b.size_bytes)]
        end = len(timeline.live_bytes)
        return edits + [(0, end, b.value.shape.logical_bytes - b.size_bytes) for b in padded if not b.is_temporary]

    if padded:
        yield Suspect(padded, evidence.attribution.producers(padded), describe, _RESHAPE, edit)


def _is_padded(buffer: Buffer) -> bool:
    shape = buffer.value.shape
    return buffer.size_bytes >= _MUCH_PADDING * shape.logical_bytes > 0 and not shape.is_tuple


def _in_log(listing: Listing) -> list[LogBuffer]:
    least = _MUCH_PADDING * _LOG_ROUNDING
    return [b for b in listing.free if b.unpadded_bytes and b.bytes >= least * b.unpadded_bytes]


_MANUAL = """\
A TPU stores the last two dimensions in tiles of 8 by 128, so a batch of 3 × 3 matrices takes up to 114 times its size.

```python
# JAX, on a TPU
def example(fixed):
    def by_hand(a):  # the same factor, on vectors that run along the batch
        low = {}
        for i in range(3):
            for j in range(i + 1):
                rest = a[:, i, j] - sum(low[i, k] * low[j, k] for k in range(j))
                low[i, j] = jnp.sqrt(rest) if i == j else rest / low[j, j]
        return jnp.stack([low[i, i] for i in range(3)], axis=1)

    def step(a):
        return by_hand(a) if fixed else jnp.diagonal(jnp.linalg.cholesky(a), axis1=1, axis2=2)

    x = data(1 << 16, 3, 3)
    return step, x @ x.swapaxes(1, 2) + np.eye(3, dtype="float32")
```
"""

CAUSE = Cause(
    id="padding",
    title="Small dimensions are padded to whole tiles",
    detect=_detect,
    remedies=(_RESHAPE,),
    in_log=LogRule(_in_log, "The device pads small dimensions to whole tiles, to twice the data's size or more"),
    manual=_MANUAL,
)
