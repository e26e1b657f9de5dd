"""A conditional's operands need buffers beside its results, and a branch only copies them across."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers, update_options
from hloscope.causes.constructs import Group, buffers_of, largest_first
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.memory.flow import Buffer, leaves, lineage
from hloscope.memory.replay import release
from hloscope.model.hlo import Instruction

_SELECT = Remedy(
    levers.SELECT,
    {
        JAX: "Select instead of branching: jax.tree.map(lambda a, b: jnp.where(pred, a, b), updated, unchanged). Both "
        "sides are then computed, so this suits cheap updates. On CPU, donated state can make it worse.",
        TENSORFLOW: "Select instead of branching: tf.where(pred, updated, unchanged) for each tensor. Both sides are "
        "then computed, so this suits cheap updates.",
    },
)


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    available = set(free)
    for suspect in update_options.suspects(evidence, free):
        available.difference_update(suspect.buffers)
        yield suspect
    group: Group = []
    for conditional in evidence.constructs("conditional"):
        if copied := [buffer for buffer in _copied_across(evidence, conditional) if buffer in available]:
            available.difference_update(copied)
            group.append((conditional, copied))
    if not group:
        return
    buffers, conditionals = buffers_of(group), largest_first(evidence, group)
    yield Suspect(
        buffers,
        conditionals,
        lambda held: (
            f"A conditional's operands ({inventory(held)}) need buffers of their own beside its results, and one "
            "branch only copies them across. Nothing can be fused into or out of a conditional."
        ),
        _SELECT,
        lambda: [span for buffer in buffers for span in release(evidence.timeline, buffer)],
        evidence.lines_of(conditionals),
    )


def _copied_across(evidence: Evidence, conditional: Instruction) -> list[Buffer]:
    """Finds the values from before the conditional that a branch copies into a result, and that end with it."""
    inside = evidence.steps_inside(conditional)
    results = leaves([evidence.flow.root(callee) for callee in conditional.callees()])
    copies = [result for result in results if result.is_copy and result.start >= inside.start]
    originals = (b for copy in copies for b in lineage(copy) if b.start < inside.start and b.end <= inside.stop)
    return list(dict.fromkeys(originals))


_MANUAL = """\
"Apply the update only every n-th step" needs the state twice, although one branch does nothing. Check the fix with
`hloscope diff`: on CPU, with the state donated, the select needed more (112 MiB against 96 MiB in JAX 0.10).

Keras's `LossScaleOptimizer` and `gradient_accumulation_steps`, and Optax's `apply_if_finite` and `MultiSteps`, make
such conditionals too, which XLA may turn into selects. The finding names the option, and what doing without it saves.

```python
# JAX
def example(fixed):
    def step(state, grads, apply):
        total = [g + jnp.sin(s) for s, g in zip(state, grads)]

        def update():
            return [s - 0.1 * t for s, t in zip(state, total)], [jnp.zeros_like(t) for t in total]

        if fixed:
            return jax.tree.map(lambda a, b: jnp.where(apply, a, b), update(), (state, total))
        return lax.cond(apply, update, lambda: (state, total))

    return step, [data(8192, 256)] * 4, [data(8192, 256)] * 4, np.array(True)
```

```python
# TensorFlow
def example(fixed):
    def step(state, grads, apply):
        total = [g + tf.sin(s) for s, g in zip(state, grads)]

        def update():
            return [s - 0.1 * t for s, t in zip(state, total)], [tf.zeros_like(t) for t in total]

        if fixed:
            return tf.nest.map_structure(lambda a, b: tf.where(apply, a, b), update(), (state, total))
        return tf.cond(apply, update, lambda: (state, total))

    return step, [data(8192, 256) * k for k in range(4)], [data(8192, 256) + k for k in range(4)], tf.constant(True)
```
"""

CAUSE = Cause(
    id="cond_passthrough",
    title="A conditional copies state across",
    detect=_detect,
    remedies=(_SELECT, *update_options.REMEDIES.values()),
    blames_construct=True,
    manual=_MANUAL,
)
