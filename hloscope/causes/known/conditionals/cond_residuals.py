"""A conditional returns values that only the backward pass reads, and its other branches fill them with zeros."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hloscope.causes import advice, levers
from hloscope.causes.constructs import Group, buffers_of, largest_first
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.parts import CHUNKS
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.causes.stacked_residuals import Stacked, checkpointed, stacked_residuals
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.libraries import EQUINOX, KERAS, LINEN, NNX
from hloscope.memory.flow import Buffer, descent, leaves, lineage
from hloscope.memory.replay import release, saving, shrink
from hloscope.memory.schedule import Region
from hloscope.memory.spans import Span
from hloscope.model.hlo import Instruction

_TF_AROUND = (
    "Put tf.recompute_grad around the whole tf.cond, and draw the predicate outside it. Inside a "
    "branch it fails as soon as the branch reads a variable."
)
_EVERY_BRANCH = (
    "Checkpoint every branch that does real work: {}. The backward pass then recomputes these values, for one branch "
    "at a time."
)
_PLAIN_BRANCH = "or jax.checkpoint for a branch that calls no module"
_IN_JAX = {
    JAX: "lax.cond(pred, jax.checkpoint(heavy), light, ...), and likewise in lax.switch",
    LINEN: f"nn.cond(pred, nn.remat(heavy), light, self, ...), and likewise in nn.switch, {_PLAIN_BRANCH}",
    NNX: f"nnx.cond(pred, nnx.remat(heavy), light, module, ...), and likewise in nnx.switch, {_PLAIN_BRANCH}",
    EQUINOX: "lax.cond(pred, lambda x: eqx.filter_checkpoint(heavy)(x), light, x), and likewise in lax.switch",
}
_IN_KERAS = (
    "Pass each layer that holds such a conditional, or else each that its branches call, to hloscope.recompute(layer), "
    "once, before training. The backward pass then recomputes these values, for one layer at a time."
)
_TF_IN_LOOP = " In a tf.while_loop it fails on variables too, so pass the weights in as tensors."
_SPLIT = (
    "One conditional's backward pass needs these values together, so a checkpoint gains little. Split the batch, "
    "and add up the gradients of its parts in a {loop} (the saving assumes 16)."
)
_CHECKPOINT = Remedy(
    levers.RECOMPUTE,
    {key: _EVERY_BRANCH.format(form) for key, form in _IN_JAX.items()}
    | {TENSORFLOW: advice.TF_FIRST + _TF_AROUND + "{in_loop}"}
    | {f"{KERAS}/{JAX}": _IN_KERAS, KERAS: f"{_IN_KERAS} {advice.KERAS_EXACT}"},
    defaults={"in_loop": ""},
)
_SPLIT_BATCH = Remedy(
    levers.CHUNK,
    {JAX: _SPLIT.format(loop="lax.scan"), TENSORFLOW: _SPLIT.format(loop="tf.while_loop, with the tape inside")},
)
_SPLIT_IS_BETTER = 4
"""Splitting the batch is the harder change, so it must save this many times what a checkpoint does."""


class _Residuals(NamedTuple):
    buffers: set[Buffer]
    """The conditional returns these for the backward pass. The phis and copies that they pass through are included."""
    are_recomputed: bool = False
    """This is true for a checkpoint's second run of the conditional, during the backward pass."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    if not evidence.constructs("conditional"):
        return
    loops = list(stacked_residuals(evidence))
    stacked = {buffer for each in loops for buffer in each.buffers}
    if loops:
        yield _suspect_in_loops(evidence, loops, [buffer for buffer in free if buffer in stacked])
    yield from _outside_loops(evidence, [buffer for buffer in free if buffer not in stacked])


def _outside_loops(evidence: Evidence, available: list[Buffer]) -> Iterator[Suspect]:
    """An inner conditional comes first: with a checkpoint there, less is recomputed at once."""
    conditionals = sorted(evidence.constructs("conditional"), key=lambda c: len(evidence.schedule.enclosing(c)))
    group: Group = []
    recomputed: set[Buffer] = set()
    for conditional in reversed(conditionals):
        residuals = _residuals(evidence, conditional)
        if residuals.are_recomputed:
            recomputed |= residuals.buffers
        elif members := [buffer for buffer in available if buffer in residuals.buffers]:
            available = [buffer for buffer in available if buffer not in residuals.buffers]
            group.insert(0, (conditional, members))
    if group:
        yield _suspect(evidence, group, sorted(recomputed.intersection(available), key=available.index))


def _residuals(evidence: Evidence, conditional: Instruction) -> _Residuals:
    inside = evidence.schedule.first_step(conditional)
    if evidence.framework.is_backward(conditional.op_name):
        return _Residuals(set())
    results = evidence.results_at(evidence.schedule.step(conditional))
    waiting = [result for result in results if _waits_for_backward(evidence, conditional, result)]
    computed = _computed_or_zero(evidence, waiting, inside)
    if not computed:  # a checkpointed one keeps only its inputs
        return _Residuals(set())
    buffers = _passing_through(waiting, inside) | _zeros_further_out(evidence, conditional, waiting)
    return _Residuals(buffers, all(buffer.after_forward for buffer in computed))


def _zeros_further_out(evidence: Evidence, conditional: Instruction, results: list[Buffer]) -> set[Buffer]:
    """Finds what the other branches of the conditionals around this one return in place of its results."""
    owners = [region.owner for region in evidence.schedule.enclosing(conditional)]
    handed_on = [b for result in results for b in descent(result) if b.instruction in owners]
    return _passing_through(handed_on, evidence.schedule.first_step(owners[0])) if handed_on else set()


def _computed_or_zero(evidence: Evidence, results: list[Buffer], first_step: int) -> list[Buffer]:
    """Finds the values behind those results that one branch computes and another fills with zeros."""
    attribution = evidence.attribution
    origins = [attribution.producer(result) for result in results if any(map(attribution.is_fill, lineage(result)))]
    return [origin for origin in origins if origin.start >= first_step and not attribution.is_fill(origin)]


def _passing_through(results: list[Buffer], first_step: int) -> set[Buffer]:
    return {b for result in results for b in (*lineage(result), *descent(result)) if b.start >= first_step}


def _waits_for_backward(evidence: Evidence, conditional: Instruction, result: Buffer) -> bool:
    flow, schedule = evidence.flow, evidence.schedule
    readers = flow.readers(result)
    if conditional.op_name:
        return bool(readers) and all(flow.after_forward[step] for step in readers)
    # With no metadata, the backward pass shows as a later conditional on the same predicate.
    predicate = flow.operand(conditional.operands[0])

    def is_twin(region: Region) -> bool:
        return region.owner.opcode == "conditional" and flow.operand(region.owner.operands[0]) is predicate

    return bool(readers) and all(any(map(is_twin, schedule.enclosing(schedule.steps[step]))) for step in readers)


def _suspect(evidence: Evidence, group: Group, recomputed: list[Buffer]) -> Suspect:
    def describe(held: dict[Buffer, int]) -> str:
        subject = "A conditional returns" if len(group) == 1 else f"{len(group)} conditionals return"
        return (
            f"{subject} intermediate values that only the backward pass reads ({inventory(held)}). A branch that does "
            "not need them fills them with zeros, so they take their full size whichever branch runs."
        )

    timeline, buffers = evidence.timeline, buffers_of(group)
    edit = [span for conditional, members in group for span in _checkpoint(evidence, conditional, members)]
    remedy = _CHECKPOINT
    # A checkpoint still needs one conditional's residuals at once, and those may be nearly all there are.
    in_parts = shrink(timeline, buffers + recomputed, 1 / CHUNKS)
    if _SPLIT_IS_BETTER * saving(timeline, edit) < saving(timeline, in_parts):
        buffers, edit, remedy = buffers + recomputed, in_parts, _SPLIT_BATCH
    conditionals = largest_first(evidence, group)
    return Suspect(buffers, conditionals, describe, remedy, lambda: edit, evidence.lines_of(conditionals))


def _suspect_in_loops(evidence: Evidence, loops: list[Stacked], buffers: list[Buffer]) -> Suspect:
    conditionals = [conditional for stacked in loops for conditional in stacked.conditionals]
    return Suspect(
        buffers,
        conditionals,
        lambda held: (
            "A conditional inside a loop returns intermediate values that only the backward pass reads, and the loop "
            f"stacks them ({inventory(held)}). Every trip takes their full size, whichever branch it runs."
        ),
        _CHECKPOINT,
        lambda: [span for stacked in loops for span in checkpointed(evidence, stacked)],
        evidence.lines_of([*conditionals, *(stacked.loop for stacked in loops)]),
        details={"in_loop": _TF_IN_LOOP},
    )


def _checkpoint(evidence: Evidence, conditional: Instruction, residuals: list[Buffer]) -> list[Span]:
    """The residuals exist only while their own backward conditional runs. Until then its inputs are kept."""
    timeline, end = evidence.timeline, len(evidence.timeline.live_bytes)
    needed = _when_needed(evidence, conditional, residuals)
    edits = []
    for buffer in residuals:
        first, last = needed.get(buffer, (end, end))
        edits += release(timeline, buffer, last=first - 1) + release(timeline, buffer, last + 1)
    earliest = min((first for first, _ in needed.values()), default=end)
    operands = leaves([evidence.flow.operand(name) for name in conditional.operands[1:]])
    return edits + [(b.end + 1, earliest - 1, b.size_bytes) for b in dict.fromkeys(operands) if b in timeline.charges]


def _when_needed(
    evidence: Evidence, conditional: Instruction, residuals: list[Buffer]
) -> dict[Buffer, tuple[int, int]]:
    """Only the branch that runs is recomputed, so each residual is needed in just the backward branch that reads it."""
    schedule, outside = evidence.schedule, evidence.schedule.enclosing(conditional)
    branches: dict[Buffer, str | None] = {}
    steps: dict[str | None, list[int]] = {}
    for buffer in residuals:
        # Zeros that have ended by then may have stood in for the residuals of several conditionals.
        if (reads := _backward_reads(evidence, conditional, buffer)) and buffer.end >= reads[0]:
            around = [r.computation for r in schedule.enclosing(schedule.steps[reads[0]]) if r not in outside]
            branches[buffer] = branch = around[: len(outside) + 1][-1] if around else None
            steps.setdefault(branch, []).extend(reads)
    return {buffer: (min(steps[branch]), max(steps[branch])) for buffer, branch in branches.items()}


def _backward_reads(evidence: Evidence, conditional: Instruction, buffer: Buffer) -> list[int]:
    later = [step for step in evidence.flow.readers(buffer) if step > evidence.schedule.step(conditional)]
    return [step for step in later if evidence.flow.after_forward[step] or not conditional.op_name]


_MANUAL = """\
Training through a conditional needs the memory of its heaviest branch for every conditional at once, even when no
heavy branch runs. The branches must return the same shapes, so a light one fills the heavy one's residuals with zeros.
With several heavy branches, checkpoint them all: checkpointing only one can need more than none.
Inside a loop, every trip's residuals are stacked, and the remedy is the same. Around a module, use its library's
checkpoint: `nn.remat`, `nnx.remat` or `eqx.filter_checkpoint`. In Keras 3, pass the layer that holds the conditional to
`hloscope.recompute`.

```python
# JAX
def example(fixed):
    branch = jax.checkpoint(heavy) if fixed else heavy

    def loss(ws, x, use):
        for i, w in enumerate(ws):
            x = lax.cond(use[i], branch, lambda x, w: x * 0.5, x, w)
        return jnp.mean(x**2)

    return jax.grad(loss), [data(256, 256)] * 4, data(8192, 256), np.array([True, False, True, False])
```

In TensorFlow the wrapper goes around the whole `tf.cond`. Inside a branch it fails if the branch reads a variable.

```python
# TensorFlow
def example(fixed):
    def loss(ws, x, use):
        for i, w in enumerate(ws):

            def block(x, w, pred=use[i]):
                return tf.cond(pred, lambda: heavy(x, w), lambda: x * w[0])

            x = (tf.recompute_grad(block) if fixed else block)(x, w)
        return tf.reduce_mean(x**2)

    return (
        grad(loss),
        [data(256, 256) * k for k in range(1, 5)],
        data(8192, 256),
        tf.constant([True, False, True, False]),
    )
```

A checkpoint still needs one conditional's residuals at once. If there is only one, or all are checkpointed already,
split the batch. That changes the result if a layer mixes examples, as batch normalisation does.

```python
# JAX
def example(fixed):
    def loss(w, x, use):
        return jnp.sum(lax.cond(use, heavy, lambda x, w: x * 0.5, x, w) ** 2)

    def in_parts(w, x, use):
        return lax.scan(
            lambda total, part: (total + jax.grad(loss)(w, part, use), None), 0 * w, x.reshape(16, -1, 256)
        )[0]

    return in_parts if fixed else jax.grad(loss), data(256, 256), data(8192, 256), np.array(True)
```

```python
# TensorFlow
def example(fixed):
    whole = grad(lambda w, x, use: tf.reduce_sum(tf.cond(use, lambda: heavy(x, w), lambda: x * w[0]) ** 2))

    def in_parts(w, x, use):
        parts = tf.reshape(x, [16, -1, 256])
        return tf.while_loop(
            lambda i, _: i < 16, lambda i, total: (i + 1, total + whole(w, parts[i], use)), (0, 0 * w)
        )[1]

    return in_parts if fixed else whole, data(256, 256), data(8192, 256), tf.constant(True)
```
"""

CAUSE = Cause(
    id="cond_residuals",
    title="Conditionals keep values for the backward pass",
    detect=_detect,
    remedies=(_CHECKPOINT, _SPLIT_BATCH),
    blames_construct=True,
    values_wait=True,
    manual=_MANUAL,
)
