"""XLA's schedule makes values long before their use."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect, Trial
from hloscope.causes.stacks import EarlyStacks
from hloscope.frameworks.base import JAX, TENSORFLOW, Phase
from hloscope.frameworks.names import op_family
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import release, shrink
from hloscope.memory.spans import Span
from hloscope.model.hlo import Source
from hloscope.model.roles import Role

_LOOP = Remedy(
    levers.BARRIER,
    {
        JAX: "Turn the repetition into a lax.scan over stacked inputs, so that each trip makes its own value. "
        "hloscope.trials(fn, *args) tries the scheduler's options, which need no change of code.",
        TENSORFLOW: "Turn the repetition into a tf.while_loop over stacked inputs, so that each trip makes its own "
        "value.",
    },
)
_OUTER_LOOP = Remedy(
    levers.BARRIER,
    {
        JAX: "Run these loops from one outer lax.scan or lax.fori_loop instead of a Python loop, so that they share "
        "one set of stacks. Under grad, keep the jax.checkpoint around each. hloscope.trials(fn, *args) tries the "
        "scheduler's options, which need no change of code.",
        TENSORFLOW: "Run these loops from one outer tf.while_loop instead of a Python loop, so that they share one set "
        "of stacks.",
    },
)
_MANY_EARLY = 3
"""One value in use and one made ahead is what any schedule does."""
_LONGEST_CHAIN = 4
"""This many ops before a value are looked at, to see whether they could all wait with it."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    early = EarlyStacks(evidence, free)
    if early.loops:
        yield _consecutive_loops(evidence, early)
    live = [buffer for buffer in free if _is_candidate(evidence, buffer)]
    yield from _merged_matmuls(evidence, live)
    for group in _idle_groups(evidence, live):
        # Values that one op reads together cannot be made one at a time.
        if len({buffer.uses[0] for buffer in group}) >= _MANY_EARLY:
            yield _suspect(evidence, group)


def _consecutive_loops(evidence: Evidence, early: EarlyStacks) -> Suspect:
    stack = evidence.attribution.locator.stack(early.loops[0])
    return Suspect(
        list(early.needed_at),
        early.loops,
        lambda held: (
            f"The stacks of {len(early.loops)} consecutive loops are all live at once ({inventory(held)}), although "
            "they are needed in turn. XLA's schedule makes them long before their use."
        ),
        _OUTER_LOOP,
        early.edit,
        [*evidence.lines_of(early.loops), *(frame.source for frame in stack[1:2])],
    )


def _is_candidate(evidence: Evidence, buffer: Buffer) -> bool:
    """A value that both passes read is live between them however late it is made, so it is no candidate."""
    if buffer not in evidence.timeline.at_peak or not buffer.uses or buffer.after_forward:
        return False
    late = evidence.flow.after_forward
    return late[buffer.uses[0]] == late[buffer.uses[-1]] and not _is_for_update(evidence, buffer)


def _is_for_update(evidence: Evidence, buffer: Buffer) -> bool:
    """An optimizer does the same for each weight, but the user cannot make a loop of that."""
    if any(evidence.roles.of(read) is Role.OPTIMIZER_STATE for read in evidence.flow.inputs.get(buffer.start, ())):
        return True
    step, schedule = buffer.uses[0], evidence.schedule
    reader = schedule.steps[step]
    if reader is None:
        return False
    around = [reader, *(region.owner for region in schedule.enclosing(reader))]
    phases = {evidence.framework.phase(op.op_name) for op in around} - {Phase.UNMARKED}
    return Phase.UPDATE in phases or (evidence.flow.after_forward[step] and not phases)


def _merged_matmuls(evidence: Evidence, live: list[Buffer]) -> Iterator[Suspect]:
    steps, merged = evidence.schedule.steps, {}
    for buffer in live:
        parts = sum(1 for use in buffer.uses if len(buffer.uses) > 1 and evidence.merged_parts(buffer, steps[use]))
        if parts > 1:
            merged[buffer] = parts
    if sum(merged.values()) >= _MANY_EARLY:
        yield Suspect(
            list(merged),
            evidence.attribution.producers(merged),
            lambda held: (
                f"XLA merged matmuls that share an operand into wider ones ({inventory(held)}), so all their results "
                "are computed long before most are used."
            ),
            _LOOP,
            lambda: [span for b, parts in merged.items() for span in shrink(evidence.timeline, [b], 1 / parts)],
        )


def _idle_groups(evidence: Evidence, live: list[Buffer]) -> list[list[Buffer]]:
    groups: dict[tuple[Source | str, str], list[Buffer]] = {}
    for buffer in live:
        if buffer.uses[0] >= evidence.timeline.peak_step and not buffer.value.is_phi and _could_wait(evidence, buffer):
            place = evidence.attribution.source(buffer) or op_family(buffer.op_name)
            groups.setdefault((place, buffer.value.shape.text), []).append(buffer)
    return list(groups.values())


def _could_wait(evidence: Evidence, buffer: Buffer) -> bool:
    """Making it later would help only if that does not keep operands of half its size alive instead."""
    current = buffer
    for _ in range(_LONGEST_CHAIN):
        read = evidence.flow.inputs.get(current.start, ())
        prolonged = [b for b in read if b.allocation.kind not in ("argument", "constant") and b.end < buffer.uses[0]]
        if sum(b.size_bytes for b in prolonged) <= buffer.size_bytes / 2:
            return True
        if len(prolonged) > 1 or len(prolonged[0].uses) > 1:
            break
        current = prolonged[0]  # made only for this value, so it could wait as well
    return False


def _suspect(evidence: Evidence, group: list[Buffer]) -> Suspect:
    return Suspect(
        group,
        evidence.attribution.producers(group),
        lambda held: (
            f"XLA's schedule computes these values long before their first use ({inventory(held)}), although each "
            "could be made when it is needed."
        ),
        _LOOP,
        lambda: [span for buffer in group for span in _made_late(evidence, buffer)],
    )


def _made_late(evidence: Evidence, buffer: Buffer) -> list[Span]:
    """Gives the edit that makes a value at its first use, along with whatever is then computed from it in place."""
    edits = []
    current: Buffer | None = buffer
    while current and current.uses:
        edits += release(evidence.timeline, current, last=current.uses[0] - 1)
        results = evidence.results_at(current.uses[-1])
        current = next((b for b in results if b.slot == buffer.slot and b.start > current.start), None)
    return edits


_MANUAL = """\
Each layer of a chain has a large term that depends on the arguments only. XLA computes them all before the chain.

```python
# JAX
def example(fixed):
    def step(h, context, mix, ws):
        def layer(h, w):
            return jnp.tanh((h * (context @ w)) @ mix)

        if fixed:
            return lax.scan(lambda h, w: (layer(h, w), None), h, jnp.stack(ws))[0]
        for w in ws:
            h = layer(h, w)
        return h

    return step, data(8192, 256), data(8192, 32), data(256, 256), [data(32, 256) * k for k in range(1, 11)]
```

```python
# TensorFlow
def example(fixed):
    def step(h, context, mix, ws):
        def layer(h, w):
            return tf.tanh((h * (context @ w)) @ mix)

        if fixed:
            stacked = tf.stack(ws)
            return tf.while_loop(lambda i, _: i < len(ws), lambda i, h: (i + 1, layer(h, stacked[i])), (0, h))[1]
        for w in ws:
            h = layer(h, w)
        return h

    return step, data(8192, 256), data(8192, 32), data(256, 256), [data(32, 256) * k for k in range(1, 11)]
```

Consecutive loops each have their own stacks, and XLA may make them all before the first loop starts. One outer loop
lets them share a set.

```python
# JAX
def example(fixed):
    def once(v):
        v, rows = lax.scan(lambda c, _: (c * 0.5 + 1, c), v, None, length=32)
        return v + rows.max(axis=0)

    def rounds(v):
        if fixed:
            return lax.fori_loop(0, 6, lambda _, v: once(v), v)
        for _ in range(6):
            v = once(v)
        return v

    return rounds, data(16384)
```
"""

CAUSE = Cause(
    id="early_schedule",
    title="Values are computed long before their use",
    detect=_detect,
    remedies=(_LOOP, _OUTER_LOOP),
    trials=(Trial.SCHEDULER,),
    is_compilers_doing=True,
    manual=_MANUAL,
)
