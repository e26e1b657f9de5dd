"""The peak lies in one branch of a conditional, and is reserved whichever branch runs."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.parts import CHUNKS
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink
from hloscope.memory.schedule import Region
from hloscope.memory.spans import series
from hloscope.model.units import counted, format_bytes

_CHUNK = Remedy(
    levers.CHUNK,
    {
        JAX: "Work through that branch in chunks with lax.map (the saving assumes 16). Or decide in Python and jit "
        "each branch apart, so that only the calls that take it pay for it.",
        TENSORFLOW: "Work through that branch in chunks with tf.map_fn (the saving assumes 16). Or decide in Python "
        "and compile each branch as its own tf.function, so that only the calls that take it pay for it.",
    },
)
_FAR_ABOVE = 3
"""A branch must need this many times what the next one does. Closer branches would each need the remedy."""
_LEAST_SHARE = 0.2
"""If a branch holds less than this share of the peak, the peak only happens to fall inside it."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    timeline, schedule = evidence.timeline, evidence.schedule
    for region in schedule.enclosing(timeline.peak_instruction):
        if region.owner.opcode != "conditional":
            continue
        others = [other for other in schedule.regions[region.owner.name] if other is not region]
        scratch = _scratch(region, free)
        other_bytes = max((_need(evidence, other) for other in others), default=0)
        if scratch and evidence.bytes_at_peak(scratch) >= max(
            _FAR_ABOVE * other_bytes, _LEAST_SHARE * timeline.peak_bytes
        ):
            yield _suspect(evidence, region, scratch, len(others), other_bytes)
            return


def _scratch(region: Region, buffers: list[Buffer]) -> list[Buffer]:
    """Picks the buffers that begin and end within the branch. Its results outlive it by one step."""
    return [buffer for buffer in buffers if region.first <= buffer.start and buffer.end <= region.last]


def _need(evidence: Evidence, region: Region) -> int:
    timeline = evidence.timeline
    spans = (span for buffer in _scratch(region, timeline.sizeable) for span in timeline.charges[buffer])
    return max(series(spans, region.last + 1))


def _suspect(evidence: Evidence, region: Region, scratch: list[Buffer], others: int, other_bytes: int) -> Suspect:
    largest = max(scratch, key=lambda buffer: evidence.bytes_at_peak([buffer]))
    branch = f"the {region.label}" if region.label.endswith("branch") else region.label
    rest = "other branch" if others == 1 else counted(others, "other branch")
    return Suspect(
        scratch,
        [region.owner],
        lambda held: (
            f"The peak lies in {branch} of a conditional, which needs {inventory(held)} as scratch, against "
            f"{format_bytes(other_bytes)} for the {rest}. XLA reserves it on every call, whichever branch runs."
        ),
        _CHUNK,
        lambda: shrink(evidence.timeline, scratch, 1 / CHUNKS),
        [evidence.attribution.source(largest), evidence.attribution.source_of(region.owner)],
    )


_MANUAL = """\
A rare, expensive branch makes every call expensive: XLA reserves its scratch whichever branch runs.

```python
# JAX
def example(fixed):
    def exact(x):
        def rows(q):
            return jnp.sort(q @ x.T, axis=1)[:, -64:]

        return lax.map(rows, x.reshape(16, -1, 64)).reshape(x.shape) if fixed else rows(x)

    return lambda x, rare: lax.cond(rare, exact, jnp.tanh, x), data(2048, 64), np.array(True)
```

```python
# TensorFlow
def example(fixed):
    def exact(x):
        def rows(q):
            return tf.sin(q @ tf.transpose(x)) @ x

        return tf.reshape(tf.map_fn(rows, tf.reshape(x, [16, -1, 64])), x.shape) if fixed else rows(x)

    return lambda x, rare: tf.cond(rare, lambda: exact(x), lambda: tf.tanh(x)), data(4096, 64), tf.constant(True)
```
"""

CAUSE = Cause(
    id="cond_reserved_branch",
    title="One branch's scratch is always reserved",
    detect=_detect,
    remedies=(_CHUNK,),
    blames_construct=True,
    manual=_MANUAL,
)
