"""Finds the values that wait for the backward pass, and replays the timeline with a checkpoint around each block."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

from hloscope.causes.blocks import Blocks, total_bytes
from hloscope.causes.evidence import Evidence
from hloscope.frameworks.names import op_family
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import release
from hloscope.memory.spans import Span, series
from hloscope.model.roles import Role

_ONLY_VALUE_SHARE = 0.75
"""If one repeated value is this much of what is saved, a block holds little but the next block's input."""
_LEAST_SPAN = 0.45
"""Of the saved bytes, between the first and the last repeat. Two like blocks give a half; less is only one stage."""


class Wait(NamedTuple):
    """The steps between which a value lies idle."""

    last_forward_use: int
    first_backward_use: int


def saved_values(evidence: Evidence, free: list[Buffer]) -> dict[Buffer, Wait]:
    if not any(evidence.flow.after_forward):
        return {}
    activations = (b for b in free if not b.after_forward and evidence.roles.of(b) is Role.ACTIVATIONS)
    return {buffer: wait for buffer in activations if (wait := _wait(evidence, buffer))}


def _wait(evidence: Evidence, buffer: Buffer) -> Wait | None:
    readers, late = evidence.flow.readers(buffer), evidence.flow.after_forward
    needed = next((step for step in readers if late[step]), None)
    if needed is None:
        return None
    return Wait(max((step for step in readers if step < needed), default=buffer.start), needed)


def checkpoint_blocks(evidence: Evidence, saved: dict[Buffer, Wait], found: Blocks) -> list[Span]:
    """Keeps what crosses from one block to the next, and has the rest only while its block's backward pass runs."""
    timeline, forward = evidence.timeline, _last_forward_uses(evidence)
    cuts = _cuts(block_starts(list(saved), found), _crossing_bytes(forward, len(timeline.live_bytes)))
    blocks = _between_cuts(list(saved), cuts)
    edits, needed_at, later_done = [], {}, 0
    for block, members in sorted(blocks.items(), reverse=True):
        inner = [b for b in members if b not in found.outside and not _crosses(b, forward, cuts)]
        # XLA may start on a block's gradient early. A checkpoint's barrier holds that until the next block's is done.
        waiting = inner or members
        done, earliest = _median_end(waiting), min(saved[buffer].first_backward_use for buffer in waiting)
        needed_at[block], later_done = max(earliest, min(later_done, done)), done
        for buffer in inner:
            edits += release(timeline, buffer, saved[buffer].last_forward_use + 1, needed_at[block] - 1)
    return edits + _keep_inputs({b: last for b, last in forward.items() if b not in saved}, cuts, needed_at)


def _between_cuts(buffers: list[Buffer], cuts: list[int]) -> dict[int, list[Buffer]]:
    blocks: dict[int, list[Buffer]] = {}
    for buffer in buffers:
        blocks.setdefault(bisect_left(cuts, buffer.start), []).append(buffer)
    return blocks


def _median_end(buffers: list[Buffer]) -> int:
    """The step by which half of their bytes are freed."""
    ordered = sorted(buffers, key=lambda buffer: buffer.end)
    freed = list(accumulate(buffer.size_bytes for buffer in ordered))
    return ordered[bisect_left(freed, freed[-1] / 2)].end


def _last_forward_uses(evidence: Evidence) -> dict[Buffer, int]:
    late = evidence.flow.after_forward
    return {
        buffer: max((step for step in buffer.uses if not late[step]), default=buffer.start)
        for buffer in evidence.timeline.sizeable
        if not buffer.after_forward
    }


def _crossing_bytes(last_uses: dict[Buffer, int], steps: int) -> list[int]:
    return series(((buffer.start, last - 1, buffer.size_bytes) for buffer, last in last_uses.items()), steps)


def _crosses(buffer: Buffer, last_uses: dict[Buffer, int], cuts: list[int]) -> bool:
    block = bisect_left(cuts, buffer.start)
    return block < len(cuts) and last_uses.get(buffer, buffer.start) > cuts[block]


def _keep_inputs(last_uses: dict[Buffer, int], cuts: list[int], needed_at: dict[int, int]) -> list[Span]:
    """A block's input must now wait for the block to be recomputed."""
    edits = []
    for buffer in last_uses:
        following = bisect_left(cuts, buffer.start) + 1
        if following in needed_at and _crosses(buffer, last_uses, cuts):
            edits.append((buffer.end + 1, needed_at[following], buffer.size_bytes))
    return edits


def block_starts(saved: list[Buffer], found: Blocks) -> list[int]:
    """One step in each block that the saving assumes."""
    return found.starts if len(found.starts) > 1 else _guessed_starts(saved)


def _guessed_starts(saved: list[Buffer]) -> list[int]:
    """One step in each repeated block: where its largest repeated value is made. Else the square root rule."""
    alike: dict[object, list[Buffer]] = {}
    for buffer in saved:
        location = buffer.instruction.location if buffer.instruction else None
        alike.setdefault((op_family(buffer.op_name), location, buffer.value.shape.text), []).append(buffer)
    anchors = max((group for group in alike.values() if len(group) > 1), key=total_bytes, default=saved)
    starts = sorted({buffer.start for buffer in anchors})
    if total_bytes(b for b in saved if starts[0] <= b.start <= starts[-1]) < _LEAST_SPAN * total_bytes(saved):
        return _equal_parts(saved)
    if total_bytes(anchors) > _ONLY_VALUE_SHARE * total_bytes(saved):
        return starts[:: max(math.isqrt(len(starts)), 1)]
    return starts


def _equal_parts(saved: list[Buffer]) -> list[int]:
    """The square root rule, by bytes."""
    ordered = sorted(saved, key=lambda buffer: buffer.start)
    made, parts = list(accumulate(buffer.size_bytes for buffer in ordered)), math.isqrt(len(saved))
    return sorted({ordered[bisect_left(made, made[-1] * part / parts)].start for part in range(parts)})


def _cuts(starts: list[int], crossing: list[int]) -> list[int]:
    """Between each two blocks, and after the last, the step across which least is carried forward."""
    ends = [*starts[1:], min(2 * starts[-1] - starts[-2], len(crossing))] if len(starts) > 1 else []
    return [
        min(range(first, max(end, first + 1)), key=crossing.__getitem__)
        for first, end in zip(starts, ends, strict=False)
    ]
