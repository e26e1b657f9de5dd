"""In a sharded program, large arguments are whole on every device."""

from __future__ import annotations

from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

from hloscope.attribution.shards import Split, argument_splits, mesh_of
from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.layer_names import root_name
from hloscope.memory.donation import donation_pairs
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import saving
from hloscope.memory.spans import Span
from hloscope.model.roles import Role
from hloscope.model.sharding import spec_text

_SHARD = Remedy(
    levers.SHARD,
    {
        JAX: "Shard {name}: place it with jax.device_put and NamedSharding(mesh, {spec}){which}. If the step returns "
        "it, give jax.jit the same shardings in out_shardings.",
        TENSORFLOW: "Shard {name} over the devices, as a DTensor layout does (tried through JAX only).",
    },
    defaults={"name": "the argument", "spec": "P('data')", "which": ""},
)
_NOUNS = {Role.OPTIMIZER_STATE: "optimizer state", Role.WEIGHTS: "weights", Role.INPUTS: "inputs"}
_NEEDS_WHOLE_WEIGHTS = ("dot", "convolution", "custom-call")
_MOST_NAMES = 3
_MOST_SPECS = 3
"""More names or specs than these would bury the instruction."""


class _Proposal(NamedTuple):
    spec: str
    parts: int


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    """Each role is a suspect, since sharding the optimizer state is cheap and sharding the weights is not."""
    splits = argument_splits(evidence.attribution)
    proposals = _proposals(evidence, splits) if splits else {}
    for role in _NOUNS:
        own = {buffer: proposal for buffer, proposal in proposals.items() if evidence.roles.of(buffer) is role}
        if evidence.is_notable(own) and evidence.is_worth_reporting(saving(evidence.timeline, _edit(evidence, own))):
            yield _suspect(evidence, role, own)


def _proposals(evidence: Evidence, splits: dict[Buffer, Split]) -> dict[Buffer, _Proposal]:
    """State is split like its weight, if that is split. Anything else is split over the whole mesh."""
    module, weight_of = evidence.schedule.module, evidence.roles.arguments.weight_of_state
    devices, mesh = module.partitions if module else 1, mesh_of(evidence.attribution.locator.unoptimised)
    by_number = {buffer.allocation.parameter: split for buffer, split in splits.items()}
    found = {}
    for buffer, split in splits.items():
        weight = by_number.get(weight_of.get(buffer.allocation.parameter or 0, -1))
        if split.parts == 1 and (proposal := _like(weight, split) or _over_the_mesh(split, mesh, devices)):
            found[buffer] = proposal
    return found


def _like(weight: Split | None, state: Split) -> _Proposal | None:
    if weight is None or weight.parts == 1 or weight.axes is None or weight.whole.dimensions != state.whole.dimensions:
        return None
    return _Proposal(spec_text(weight.axes), weight.parts)


def _over_the_mesh(split: Split, mesh: dict[str, int], devices: int) -> _Proposal | None:
    """Proposes a split along the first dimension that divides evenly, as JAX demands."""
    at = next((at for at, size in enumerate(split.whole.dimensions) if size % devices == 0), None)
    if at is None:
        return None
    names = tuple(name for name, size in mesh.items() if size > 1)
    return _Proposal(spec_text((*[()] * at, names)) if names else f"P({'None, ' * at}mesh.axis_names)", devices)


def _edit(evidence: Evidence, proposals: dict[Buffer, _Proposal]) -> list[Span]:
    """Results that are not donated shrink with their arguments."""
    timeline = evidence.timeline
    pairs = donation_pairs(timeline, evidence.attribution.producer)
    shrunk = proposals | {output: proposals[argument] for output, argument in pairs.items() if argument in proposals}
    edits = [
        (0, len(timeline.live_bytes), buffer.allocation.size_bytes // proposal.parts - buffer.allocation.size_bytes)
        for buffer, proposal in shrunk.items()
    ]
    return edits + [span for buffer in proposals for span in _gathered_again(evidence, buffer)]


def _gathered_again(evidence: Evidence, buffer: Buffer) -> list[Span]:
    """XLA gathers a sharded weight for its first product, and keeps it for the last."""
    if evidence.roles.of(buffer) is not Role.WEIGHTS:
        return []
    schedule = evidence.schedule
    steps = [
        step
        for step in evidence.flow.readers(buffer)
        if any(op.opcode in _NEEDS_WHOLE_WEIGHTS for op in schedule.fused(schedule.steps[step]))
    ]
    return [(min(steps), max(steps), buffer.size_bytes)] if steps else []


def _suspect(evidence: Evidence, role: Role, proposals: dict[Buffer, _Proposal]) -> Suspect:
    buffers = sorted(proposals, key=lambda buffer: -buffer.size_bytes)
    name, module = _name(evidence, role, buffers), evidence.schedule.module
    devices = module.partitions if module else 1
    shapes: dict[str, str] = {}
    for buffer in buffers:
        shapes.setdefault(proposals[buffer].spec, buffer.value.shape.text)
    (spec, shape), *others = list(shapes.items())[:_MOST_SPECS]
    which = f" for {shape}" + "".join(f", {other} for {its_shape}" for other, its_shape in others) if others else ""
    return Suspect(
        buffers,
        evidence.attribution.producers(buffers),
        lambda held: f"Each of the {devices} devices holds all of {name} ({inventory(held, 'array')}).",
        _SHARD,
        lambda: _edit(evidence, proposals),
        details={"name": name, "spec": spec, "which": which},
    )


def _name(evidence: Evidence, role: Role, buffers: list[Buffer]) -> str:
    """Gives one array's name, or the trees that several lie in. It tells `state.opt_state` from `state.params`."""
    paths = [evidence.attribution.op_name(buffer) for buffer in buffers]
    if not all(paths):
        return f"the {_NOUNS[role]}"
    if len(paths) == 1:
        return paths[0]
    fields = commonprefix([path.partition("[")[0].split(".") for path in paths])
    roots = [".".join(fields)] if fields else list(dict.fromkeys(map(root_name, paths)))
    return ", ".join(roots) if len(roots) <= _MOST_NAMES else f"the {_NOUNS[role]}"


_MANUAL = """\
In a sharded program, a large argument is whole on every device. Optimizer state is the usual one, and the cheapest to
shard, since only the update reads it. Sharded weights save less than their size: XLA gathers each for its first product
and keeps it for the backward pass.

```python
# JAX, on four devices
def example(fixed):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    rows, whole = (jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)) for axes in (["data"], []))
    state = rows if fixed else whole

    def step(average, x):
        return 0.9 * average + 0.1 * x.mean(0)

    jitted = jax.jit(step, in_shardings=(state, rows), out_shardings=state, donate_argnums=0)
    return jitted, data(32768, 256), data(1024, 256)
```
"""

CAUSE = Cause(
    id="replicated",
    title="A large argument is whole on every device",
    detect=_detect,
    remedies=(_SHARD,),
    manual=_MANUAL,
)
