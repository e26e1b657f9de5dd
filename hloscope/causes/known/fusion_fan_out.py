"""A fusion with several outputs writes them long before most are used."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.constructs import Group, buffers_of, comparable
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect, Trial
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import release
from hloscope.model.hlo import Instruction, Source

_PASS_OFF = "XLA_FLAGS=--xla_disable_hlo_passes=multi_output_fusion."
_BARRIER = Remedy(
    levers.BARRIER,
    {
        JAX: "After each use, pass its result and the shared input through a barrier: results, x = "
        f"lax.optimization_barrier((results, x)). Or turn the pass off: {_PASS_OFF}",
        TENSORFLOW: f"Turn off the pass that merges them: {_PASS_OFF} (This was tried on the same GPU compiler through "
        "JAX, not through TensorFlow.)",
    },
    needs_barriers=True,
)
_MANY_RESULTS = 3
"""Two results are usual: a value and the residual for its gradient."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    available = set(free)
    groups: dict[Source | None, Group] = {}
    for fusion, results in _used_apart(evidence):
        if own := [buffer for buffer in results if buffer in available]:
            groups.setdefault(evidence.attribution.source(own[0]), []).append((fusion, own))
    for source, group in groups.items():
        yield _suspect(evidence, source, group)


def _used_apart(evidence: Evidence) -> Iterator[tuple[Instruction, list[Buffer]]]:
    for name, results in evidence.flow.results.items():
        fusion = evidence.schedule.instructions.get(name) if len(results) >= _MANY_RESULTS else None
        if fusion and fusion.opcode == "fusion":
            siblings = comparable(buffer for buffer in results.values() if buffer.uses)
            if len({buffer.uses[0] for buffer in siblings}) >= _MANY_RESULTS:
                yield fusion, siblings


def _suspect(evidence: Evidence, source: Source | None, group: Group) -> Suspect:
    buffers = buffers_of(group)
    return Suspect(
        buffers,
        [fusion for fusion, _ in group],
        lambda held: (
            "XLA fused ops that read the same input into one kernel, which writes all their results at once "
            f"({inventory(held)}), long before most are used. Op by op, each is made when it is needed."
        ),
        _BARRIER,
        lambda: [span for b in buffers for span in release(evidence.timeline, b, last=b.uses[0] - 1)],
        [source],
    )


_MANUAL = """\
On a GPU, ops that read the same input become one kernel, which writes all their results before any is used.

```python
# JAX, on a GPU
def example(fixed):
    def step(x):
        lowest = []
        for k in range(1, 11):
            lowest.append(jnp.sort(jnp.sin(x * k), axis=1)[:, 0])
            if fixed:
                lowest, x = lax.optimization_barrier((lowest, x))
        return lowest

    return step, data(16384, 1024)
```
"""

CAUSE = Cause(
    id="fusion_fan_out",
    title="A fusion writes its results too early",
    detect=_detect,
    remedies=(_BARRIER,),
    trials=(Trial.NO_FUSION, Trial.NO_MULTI_OUTPUT_FUSION),
    blames_construct=True,
    is_compilers_doing=True,
    manual=_MANUAL,
)
