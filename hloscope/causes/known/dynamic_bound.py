"""A size that depends on the data is compiled at its upper bound."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink

_ASSUMES = "The saving assumes a quarter of the bound. Whatever exceeds the capacity is dropped."
_FIX_CAPACITY = Remedy(
    levers.FIXED_CAPACITY,
    {
        JAX: f"Give the selection a fixed, smaller capacity, as with jnp.nonzero(mask, size=capacity). {_ASSUMES}",
        TENSORFLOW: "Give the selection a fixed, smaller capacity: tf.math.top_k and a mask instead of the "
        f"one-argument tf.where. {_ASSUMES}",
    },
)
_CAPACITY = 1 / 4
"""A fixed capacity is assumed to need this share of the bound, which is twice an even split among eight experts."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    estimate = evidence.eager.estimate
    if estimate is None or not estimate.dynamic_ops:
        return
    bounds = estimate.dynamic_ops

    def is_bounded(buffer: Buffer) -> bool:
        names = [
            evidence.attribution.op_name(buffer),
            *(op.op_name for op in evidence.schedule.fused(buffer.instruction)),
        ]
        return any(bounds.get(name) in buffer.value.shape.dimensions for name in names)

    if bounded := list(filter(is_bounded, free)):
        yield Suspect(
            bounded,
            evidence.attribution.producers(bounded),
            lambda held: (
                "A size that depends on the data is compiled at its upper bound, so these values take their largest "
                f"possible size on every call ({inventory(held)})."
            ),
            _FIX_CAPACITY,
            lambda: shrink(evidence.timeline, bounded, _CAPACITY),
            list(estimate.dynamic_origins),
        )


_MANUAL = """\
A size that depends on the data, as from the one-argument `tf.where`, is compiled at its upper bound. Each of eight
experts gets an eighth of the rows and is compiled for all of them. JAX makes you state such a size.

```python
# TensorFlow
def example(fixed):
    def loss(ws, x, route):
        total = 0.0
        for i, w in enumerate(ws):
            if fixed:
                is_routed, rows = tf.math.top_k(tf.cast(route == i, tf.float32), k=x.shape[0] // 4)
                inputs = tf.gather(x, rows) * is_routed[:, None]
            else:
                inputs = tf.gather(x, tf.where(route == i)[:, 0])
            total += tf.reduce_sum(tf.sin(tf.tanh(inputs @ w) @ w))
        return total**2

    return grad(loss), [data(256, 256) * k for k in range(1, 9)], data(8192, 256), tf.range(8192) % 8
```
"""

CAUSE = Cause(
    id="dynamic_bound",
    title="A data-dependent size is compiled at its bound",
    detect=_detect,
    remedies=(_FIX_CAPACITY,),
    manual=_MANUAL,
    reads_eager=True,
)
