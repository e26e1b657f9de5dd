"""Finds the values that wait for the backward pass, and replays the timeline with a checkpoint around each block."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from typing import NamedTuple

from hloscope.causes.blocks import Blocks
from hloscope.causes.evidence import Evidence
from hloscope.memory.cutting import ForwardRow
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import release
from hloscope.memory.spans import Span, series
from hloscope.model.roles import Role


class Wait(NamedTuple):
    """A saved value lies idle between these two steps."""

    last_forward_use: int
    first_backward_use: int


class Checkpoints(NamedTuple):
    blocks: int
    edits: list[Span]


def saved_values(evidence: Evidence, free: list[Buffer]) -> dict[Buffer, Wait]:
    late, saved = evidence.flow.after_forward, {}
    for buffer in free if any(late) else ():
        if buffer.after_forward or evidence.roles.of(buffer) is not Role.ACTIVATIONS:
            continue
        readers = evidence.flow.readers(buffer)
        if (needed := next((step for step in readers if late[step]), None)) is not None:
            saved[buffer] = Wait(max((step for step in readers if step < needed), default=buffer.start), needed)
    return saved


def checkpoint_blocks(evidence: Evidence, saved: dict[Buffer, Wait], found: Blocks) -> Checkpoints:
    """Keeps what crosses from one block to the next, and has the rest only while its block's backward pass runs.

    Where the model's own blocks are known, each ends at the narrowest place before the next. Otherwise the forward
    pass is cut wherever that needs least.
    """
    timeline, late = evidence.timeline, evidence.flow.after_forward
    last_uses = {
        buffer: max((step for step in buffer.uses if not late[step]), default=buffer.start)
        for buffer in timeline.sizeable
        if not buffer.after_forward
    }
    row = ForwardRow(
        [(buffer.start, last, buffer.size_bytes) for buffer, last in last_uses.items()],
        series(((buffer.start, buffer.start, buffer.size_bytes) for buffer in saved), len(late)),
    )
    if len(starts := found.starts) > 1:
        ends = [*starts, min(2 * starts[-1] - starts[-2], len(late))]
        cuts = [row.narrowest(range(a + 1, max(b, a + 1) + 1), row.crossing.__getitem__) for a, b in pairwise(ends)]
    else:
        cuts = row.best_cuts()[1:-1]
    block_of = {buffer: bisect_right(cuts, buffer.start) for buffer in (*last_uses, *saved)}
    crossing = {b for b, last in last_uses.items() if bisect_right(cuts, last) > block_of[b]}
    members: dict[int, list[Buffer]] = {}
    for buffer in saved:
        members.setdefault(block_of[buffer], []).append(buffer)

    edits, needed_at, later_done = [], {}, 0
    for block in sorted(members, reverse=True):
        inner = [b for b in members[block] if b not in found.outside and b not in crossing]
        # XLA may start on a block's gradient early. A checkpoint's barrier holds that until the next block's is done.
        waiting = inner or members[block]
        done, earliest = _median_end(waiting), min(saved[buffer].first_backward_use for buffer in waiting)
        needed_at[block], later_done = max(earliest, min(later_done, done)), done
        for buffer in inner:
            edits += release(timeline, buffer, saved[buffer].last_forward_use + 1, needed_at[block] - 1)
    # A block's input must now wait for the block to be recomputed.
    inputs = (b for b in last_uses if b in crossing and b not in saved and block_of[b] + 1 in needed_at)
    edits += [(b.end + 1, needed_at[block_of[b] + 1], b.size_bytes) for b in inputs]
    return Checkpoints(len(starts) if len(starts) > 1 else len(members), edits)


def _median_end(buffers: list[Buffer]) -> int:
    """Gives the step by which half of the buffers' bytes are freed."""
    ordered = sorted(buffers, key=lambda buffer: buffer.end)
    freed = list(accumulate(buffer.size_bytes for buffer in ordered))
    return ordered[bisect_left(freed, freed[-1] / 2)].end
