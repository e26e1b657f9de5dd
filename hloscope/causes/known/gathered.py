"""A sharded value is gathered whole onto every device."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.attribution.shards import is_gathered
from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink

_KEEP_SHARDED = Remedy(
    levers.SHARD,
    {
        JAX: "Keep the value sharded: lax.with_sharding_constraint(value, sharding), with a sharding that splits an "
        "axis along which the next op works independently.",
        TENSORFLOW: "Keep the value sharded, along an axis on which the next op works independently (tried through JAX "
        "only).",
    },
)


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    module = evidence.schedule.module
    if module is None or module.partitions == 1:
        return
    shares = {buffer: _shard_share(evidence, buffer) for buffer in free if is_gathered(evidence.attribution, buffer)}
    if shares:
        yield Suspect(
            list(shares),
            evidence.attribution.producers(shares),
            lambda held: f"A sharded value is gathered whole onto every device ({inventory(held)}).",
            _KEEP_SHARDED,
            lambda: [span for buffer, share in shares.items() for span in shrink(evidence.timeline, [buffer], share)],
        )


def _shard_share(evidence: Evidence, buffer: Buffer) -> float:
    read = evidence.flow.inputs.get(evidence.attribution.producer(buffer).start, ())
    return min(max((shard.size_bytes for shard in read), default=0) / buffer.size_bytes, 1.0)


_MANUAL = """\
A sharded value is gathered whole onto every device.

```python
# JAX, on four devices
def example(fixed):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    rows, whole = (jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)) for axes in (["data"], []))

    def step(x, w):
        h = lax.with_sharding_constraint(jnp.tanh(x @ w), rows)
        h = lax.with_sharding_constraint(h, rows if fixed else whole)
        return jnp.sort(h, axis=1) @ w

    return jax.jit(step, in_shardings=(rows, whole), out_shardings=rows), data(8192, 256), data(256, 256)
```
"""

CAUSE = Cause(
    id="gathered",
    title="A sharded value is gathered whole",
    detect=_detect,
    remedies=(_KEEP_SHARDED,),
    manual=_MANUAL,
)
