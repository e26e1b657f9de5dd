"""An argument and an output of its shape are both held, because the argument is not donated."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import levers
from hloscope.causes.evidence import MIN_SHARE, Evidence, inventory
from hloscope.causes.record import Cause, Listing, LogRule, Remedy, Suspect, Trial
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.donating import donating_call
from hloscope.memory.donation import NOT_IN_PLACE, donation_pairs
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import saving
from hloscope.memory.spans import Span
from hloscope.model.log import LogBuffer

_DONATE = Remedy(
    levers.DONATE,
    {
        JAX: "If the caller no longer needs those arguments, donate them: {call}.",
        TENSORFLOW: "Keep that state in a tf.Variable and assign to it, which XLA does in place, instead of returning "
        "it.",
    },
    defaults={"call": "jax.jit(step, donate_argnums=...)"},
)
_LEAST_GAIN = 0.1
"""Donation must save this share of the outputs' bytes. An output that is lent to temporaries costs nothing."""
_MOST_NAMES = 4
_NEGLIGIBLE = 1000
"""An argument this many times smaller than the largest, such as a rate with the loss's shape, is not worth naming."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    pairs = donation_pairs(evidence.timeline, evidence.attribution.producer)
    if not evidence.is_notable(pairs):
        return

    def describe(held: dict[Buffer, int]) -> str:
        arguments = [pairs[output] for output in sorted(held, key=lambda buffer: -buffer.size_bytes)]
        return (
            f"Outputs ({inventory(held)}) have the shapes of arguments ({_names(evidence, arguments)}) that are not "
            "donated, so the old and the new values are both held."
        )

    edit = _donated(evidence, pairs)
    if saving(evidence.timeline, edit) > _LEAST_GAIN * sum(output.size_bytes for output in pairs):
        producers, details = evidence.attribution.producers(pairs), _call(evidence, list(pairs.values()))
        yield Suspect(list(pairs), producers, describe, _DONATE, lambda: edit, details=details)


def _call(evidence: Evidence, arguments: list[Buffer]) -> dict[str, str]:
    module, largest = evidence.schedule.module, max(argument.size_bytes for argument in arguments)
    numbers = {a.allocation.parameter or 0 for a in arguments if _NEGLIGIBLE * a.size_bytes >= largest}
    call = donating_call(module, evidence.roles.arguments.names, numbers) if module else None
    return {"call": call} if call else {}


def _names(evidence: Evidence, arguments: list[Buffer]) -> str:
    paths = (evidence.attribution.op_name(argument) or argument.value.name for argument in arguments)
    names = list(dict.fromkeys(path.partition("[")[0] for path in paths))
    return ", ".join(names if len(names) <= _MOST_NAMES else [*names[:_MOST_NAMES], "..."])


def _donated(evidence: Evidence, pairs: dict[Buffer, Buffer]) -> list[Span]:
    """Whatever borrowed the output's buffer while the argument is still needed must move to the heap."""
    timeline = evidence.timeline
    needed_until = {output.allocation.number: max(argument.uses, default=0) for output, argument in pairs.items()}
    edits = [(0, len(timeline.live_bytes), -output.allocation.size_bytes) for output in pairs]
    covered: dict[int, int] = {}
    for buffer in sorted((b for b in timeline.buffers if b.allocation.number in needed_until), key=lambda b: b.start):
        number = buffer.allocation.number
        if _must_move(evidence, buffer, needed_until[number]):
            first = max(buffer.start, covered.get(number, 0))
            edits.append((first, buffer.end, buffer.size_bytes))
            covered[number] = max(buffer.end + 1, first)
    return edits


def _must_move(evidence: Evidence, buffer: Buffer, argument_needed_until: int) -> bool:
    if buffer.start != argument_needed_until:
        return buffer.start < argument_needed_until
    return any(op.opcode in NOT_IN_PLACE for op in evidence.schedule.fused(buffer.instruction))


def _in_log(listing: Listing) -> list[LogBuffer]:
    """A donated argument counts as parameter and as output, so donation makes the parts exceed the total."""
    argument_bytes, output_bytes, temp_bytes = (listing.sizes.get(name, 0) for name in ("parameter", "output", "temp"))
    donated_bytes = argument_bytes + output_bytes + temp_bytes - listing.whole_bytes
    if output_bytes < MIN_SHARE * listing.whole_bytes or donated_bytes > output_bytes / 2:
        return []
    shapes, held = [buffer.shape for buffer in listing.arguments], []
    for buffer in listing.free:
        if buffer.shape in shapes:
            shapes.remove(buffer.shape)
            held.append(buffer)
    return held


_MANUAL = """\
A step returns an updated copy of a large argument, so both are held.

```python
# JAX
def example(fixed):
    def step(cache, row):
        return cache.at[3].set(row)

    return jax.jit(step, donate_argnums=0 if fixed else ()), data(32768, 256), data(256)
```

```python
# TensorFlow
def example(fixed):
    if not fixed:
        return lambda state, step: state * 0.9 + step, data(32768, 256), data(256)
    state = tf.Variable(data(32768, 256))

    def update(step):
        state.assign(state * 0.9 + step)

    return update, data(256)
```
"""

CAUSE = Cause(
    id="missing_donation",
    title="Outputs do not reuse their arguments' memory",
    detect=_detect,
    remedies=(_DONATE,),
    trials=(Trial.DONATION,),
    in_log=LogRule(_in_log, "Results have the shapes of arguments that are not donated"),
    manual=_MANUAL,
)
