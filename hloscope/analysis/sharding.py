"""What one device of a sharded program holds: its arguments' shards, and what is larger than a shard."""

from __future__ import annotations

from collections.abc import Callable

from hloscope.analysis.explanation import Explanation
from hloscope.attribution.origins import Attribution
from hloscope.attribution.shards import Split, argument_splits, is_gathered, is_unreduced, mesh_of
from hloscope.frameworks.layer_names import root_name
from hloscope.memory.flow import Buffer
from hloscope.model.sharding import ShardedArguments, Sharding, spec_text


def sharding_of(explanation: Explanation) -> Sharding | None:
    """Describes how the program is sharded. It returns None for one device, and without a timeline."""
    module = explanation.dump.optimised
    if module is None or module.partitions == 1 or not explanation.has_timeline:
        return None
    attribution = explanation.attribution
    splits = argument_splits(attribution)
    return Sharding(
        devices=module.partitions,
        mesh=mesh_of(explanation.dump.unoptimised),
        arguments=_groups(attribution, splits, module.partitions),
        replicated_bytes=sum(buffer.allocation.size_bytes for buffer, split in splits.items() if split.parts == 1)
        if splits
        else None,
        gathered_bytes=_temporary_bytes(attribution, is_gathered),
        unreduced_bytes=_temporary_bytes(attribution, is_unreduced),
    )


def _temporary_bytes(attribution: Attribution, counts: Callable[[Attribution, Buffer], bool]) -> int:
    at_peak = attribution.timeline.at_peak.items()
    return sum(size for b, size in at_peak if b.is_temporary and not b.value.shape.is_tuple and counts(attribution, b))


def _groups(attribution: Attribution, splits: dict[Buffer, Split], devices: int) -> tuple[ShardedArguments, ...]:
    alike: dict[tuple[str, Split], list[Buffer]] = {}
    for buffer in sorted(splits, key=lambda b: b.allocation.parameter or 0):
        alike.setdefault((root_name(attribution.op_name(buffer)), splits[buffer]), []).append(buffer)
    groups = [
        ShardedArguments(
            name=attribution.op_name(buffers[0]) or buffers[0].value.name,
            count=len(buffers),
            shape=split.whole.text,
            shard_shape=buffers[0].value.shape.text,
            spec=None if split.axes is None else spec_text(split.axes),
            copies=devices // split.parts,
            bytes=sum(buffer.allocation.size_bytes for buffer in buffers),
        )
        for (_, split), buffers in alike.items()
    ]
    return tuple(sorted(groups, key=lambda group: -group.bytes))
