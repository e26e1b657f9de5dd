"""Work that the program repeats is done once by XLA, and its result is kept."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import advice, levers
from hloscope.causes.blocks import find_blocks
from hloscope.causes.checkpoints import checkpoint_blocks, saved_values
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import ANY, Cause, Remedy, Suspect, Trial
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.transformations import is_in_checkpoint, is_recomputed_product
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import release_while_idle
from hloscope.memory.spans import Span

_BEFORE_EACH = "Pass the inputs through a barrier before each computation, together with the latest result: x, state ="
_BARRIER = Remedy(
    levers.RECOMPUTE,
    {
        JAX: f"{_BEFORE_EACH} lax.optimization_barrier((x, state)). For gradients, use jax.checkpoint, which does that "
        "itself.",
        TENSORFLOW: f"{_BEFORE_EACH} {advice.TF_BARRIER}(x, state). It has no gradient, so in training take these "
        f"steps instead. {advice.TF_FIRST}Call each computation through tf.recompute_grad.",
    },
    needs_barriers=True,
)
_KEEP_CHECKPOINT = Remedy(
    levers.RECOMPUTE,
    {ANY: "Give the checkpoint its barrier: remove any prevent_cse=False, which is safe only in the body of a scan."},
    needs_barriers=True,
)
_PRODUCTS = ("dot", "convolution")
_MOST_SURVIVING = 0.25
"""A checkpoint has lost its effect if less than this share of the products that it repeats are left.

Many go anyway, as XLA merges those that share an operand.
"""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    yield from _merged_checkpoints(evidence, free)
    yield from _merged_repeats(evidence, free)


def _merged_checkpoints(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    steps = evidence.schedule.steps
    inside = {step for step in evidence.flow.inputs if (op := steps[step]) and is_in_checkpoint(op.op_name)}
    if not inside:
        return
    saved = saved_values(evidence, [buffer for buffer in free if not inside.isdisjoint(buffer.uses)])
    if evidence.is_notable(saved) and _lost_its_recomputation(evidence):
        blocks = find_blocks(evidence, list(saved))
        yield Suspect(
            list(saved),
            evidence.attribution.producers(saved),
            lambda held: (
                "A checkpoint has no effect. XLA saw that it repeats the forward pass, does that once, and keeps the "
                f"results ({inventory(held)})."
            ),
            _KEEP_CHECKPOINT,
            lambda: checkpoint_blocks(evidence, saved, blocks).edits,
            lead=[call.lines[0] for call in blocks.calls[:1]],
        )


def _lost_its_recomputation(evidence: Evidence) -> bool:
    written, schedule = evidence.eager.module, evidence.schedule
    if written is None:
        return False
    asked = sum(1 for op in written.instructions() if op.opcode in _PRODUCTS and is_recomputed_product(op.op_name))
    kernels = filter(None, (schedule.steps[step] for step in evidence.flow.inputs))
    left = sum(1 for k in kernels if any(is_recomputed_product(op.op_name) for op in [k, *schedule.fused(k)]))
    return left < _MOST_SURVIVING * asked


def _merged_repeats(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    timeline, attribution = evidence.timeline, evidence.attribution
    shared = [buffer for buffer in free if len(buffer.uses) > 1]
    if not _has_excess(evidence, shared):
        return  # eager mode keeps them too, so the slow search for repeats would find nothing
    repeated = evidence.eager.repeated_ops
    kept = [b for b in shared if (attribution.op_name(b), attribution.source(b), b.size_bytes) in repeated]

    def edit() -> list[Span]:
        # An operand that nothing else reads would be made again with its result, so it is not held either.
        operands = [b for buffer in kept for b in evidence.flow.inputs.get(buffer.start, ()) if len(b.uses) == 1]
        return [span for buffer in kept + operands for span in release_while_idle(timeline, buffer)]

    if kept:
        yield Suspect(
            kept,
            attribution.producers(kept),
            lambda held: (
                "The program computes these values again when it needs them. XLA saw that the work is the same, does "
                f"it once, and keeps the results ({inventory(held)})."
            ),
            _BARRIER,
            edit,
        )


def _has_excess(evidence: Evidence, buffers: list[Buffer]) -> bool:
    if evidence.join is None or not evidence.is_notable(buffers):
        return False
    at_peak = evidence.timeline.at_peak
    return evidence.is_worth_reporting(evidence.join.excess_bytes({b: at_peak[b] for b in buffers if b in at_peak}))


_MANUAL = """\
You compute something twice to avoid keeping it. XLA sees that the work is the same, does it once, and keeps it.
The same befalls a checkpoint without its barrier: with `prevent_cse=False` outside a scan, or on CPU up to JAX 0.10.

```python
# JAX
def example(fixed):
    def step(x, ws):
        state = jnp.ones((len(x), 1))
        for _ in range(2):
            for w in ws:
                if fixed:
                    x, state = lax.optimization_barrier((x, state))
                h = jnp.sin(x @ w) * state
                state = jnp.max(h, axis=1, keepdims=True) / jnp.std(h)
        return state

    return step, data(16384, 128), [data(128, 1024) * k for k in range(1, 9)]
```

```python
# TensorFlow
def example(fixed):
    def step(x, ws):
        state = tf.ones((x.shape[0], 1))
        for _ in range(2):
            for w in ws:
                if fixed:
                    x, state = optimization_barrier(x, state)
                h = tf.sin(x @ w) * state
                state = tf.reduce_max(h, axis=1, keepdims=True) / tf.math.reduce_std(h)
        return state

    return step, data(8192, 64), [data(64, 256) * k for k in range(1, 9)]
```
"""

CAUSE = Cause(
    id="merged_recompute",
    title="Repeated work is done once and kept",
    detect=_detect,
    remedies=(_BARRIER, _KEEP_CHECKPOINT),
    trials=(Trial.NO_CSE,),
    values_wait=True,
    manual=_MANUAL,
    reads_eager=True,
)
