"""Far more is allocated than is ever live, because the temporaries do not pack tightly."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.evidence import Evidence
from hloscope.causes.record import ANY, Cause, Remedy, Suspect, Trial
from hloscope.memory.flow import Buffer
from hloscope.model.units import format_bytes

_REPACK = Remedy(
    levers.REPACK,
    {
        ANY: "Change the sizes or the lifetimes of the values named: compute the largest in chunks, or shrink another "
        "finding, and XLA packs the heap anew. The saving is the most that packing alone can give."
    },
)
_MUCH_PACKING_LOSS = 0.1
"""Gaps are reported from this share of the peak. XLA's packing usually loses a few percent."""
_MOST_VALUES, _MOST_NAMED = 8, 3


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    timeline = evidence.timeline
    lost_bytes = timeline.allocated_bytes - timeline.peak_bytes
    if lost_bytes < _MUCH_PACKING_LOSS * timeline.peak_bytes or not evidence.is_worth_reporting(lost_bytes):
        return
    # A heap would be as small as its live peak, but for the values that lie above that.
    peaks = timeline.heap_peaks
    above = [b for b in timeline.sizeable if b.value.offset_bytes + b.size_bytes > peaks[b.allocation.number]]
    above = sorted(above, key=lambda buffer: (-buffer.size_bytes, -buffer.value.offset_bytes))[:_MOST_VALUES]
    yield Suspect(
        [],
        evidence.attribution.producers(above),
        lambda _: _summary(lost_bytes, above, len(peaks)),
        _REPACK,
        lambda: [(0, len(timeline.live_bytes), -lost_bytes)],
        list(map(evidence.attribution.source, above)),
        own_bytes=lost_bytes,
    )


def _summary(lost_bytes: int, above: list[Buffer], heaps: int) -> str:
    summary = (
        f"XLA could not pack the temporaries tightly: {format_bytes(lost_bytes)} of the heap are gaps even at the peak."
    )
    if named := ", ".join(f"{buffer.value.name} ({buffer.value.shape.text})" for buffer in above[:_MOST_NAMED]):
        summary += f" These values found no gap that fits, and lie above the rest: {named}."
    if heaps > 1:
        summary += f" The temporaries lie in {heaps} heaps, and none can use another's gaps."
    return summary


_MANUAL = """\
Allocated bytes are far above the live peak: values of awkward sizes and lifetimes leave gaps in the heap.

```python
# JAX
def example(fixed):
    def step(x, ws):
        def layers(h):
            for w in ws:
                h = jnp.tanh(h @ w)
            return h

        return lax.map(layers, x.reshape(16, -1, 16)).reshape(x.shape) if fixed else layers(x)

    widths = [16, 384, 256, 320, 320, 256, 320, 16]
    return step, data(16384, 16), [data(*pair) for pair in zip(widths, widths[1:])]
```
"""

CAUSE = Cause(
    id="fragmentation",
    title="Gaps in the heap",
    detect=_detect,
    remedies=(_REPACK,),
    trials=(Trial.SCHEDULER,),
    manual=_MANUAL,
)
