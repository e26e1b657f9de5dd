"""`vmap` has turned a conditional into a select, so that every example pays for every branch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from hloscope.causes import levers
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW, Kind
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink
from hloscope.model.hlo import Frame, Instruction, Module, Source

_MAP = Remedy(
    levers.MAP,
    {
        JAX: "Replace vmap with lax.map, which keeps the conditional and runs one example at a time. If the predicate "
        "is the same for all examples, pass it unbatched (in_axes=None) instead.",
        TENSORFLOW: "Run one example at a time with tf.map_fn, which keeps the conditional.",
    },
)
_RESHAPING = frozenset({"broadcast", "bitcast", "reshape", "convert", "copy", "transpose", "compare", "clamp"})
_MOST_RESHAPES = 16
"""At most this many reshaping ops lie between a predicate and its select. Lowering adds about five."""


class _Select(NamedTuple):
    owner: Instruction
    """This is the fusion that holds the select."""
    op: Instruction
    examples: int


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    available = list(free)
    for source, selects in _selects_by_line(evidence).items():
        owners = list({select.owner.name: select.owner for select in selects}.values())
        in_branches = _called_from(evidence, source, available) | _computed_only_for(evidence, owners)
        if buffers := [buffer for buffer in available if buffer in in_branches]:
            available = [buffer for buffer in available if buffer not in in_branches]
            yield _suspect(evidence, source, owners, buffers, max(select.examples for select in selects))


def _suspect(
    evidence: Evidence, source: Source | None, owners: list[Instruction], buffers: list[Buffer], batch: int
) -> Suspect:
    return Suspect(
        buffers,
        owners,
        lambda held: (
            f"Under vmap a conditional became a select: every branch is computed for all {batch:,} examples at once "
            f"({inventory(held)}), and only then is one result picked for each."
        ),
        _MAP,
        lambda: shrink(evidence.timeline, buffers, 1 / batch),
        [source],
    )


def _selects_by_line(evidence: Evidence) -> dict[Source | None, list[_Select]]:
    groups: dict[Source | None, list[_Select]] = {}
    for select in _selects(evidence):
        groups.setdefault(evidence.attribution.locator.source(select.op), []).append(select)
    return groups


def _selects(evidence: Evidence) -> Iterator[_Select]:
    schedule, module = evidence.schedule, evidence.schedule.module
    is_marked = _marks_batching(evidence)
    if module is None or not (is_marked or evidence.framework.hides_transformations(module)):
        return
    for owner in filter(None, schedule.steps):
        for op in schedule.fused(owner):
            examples = _examples_if_batched(evidence, module, op, is_marked)
            if examples > 1 and _picks_a_branch(evidence, module, owner, op):
                yield _Select(owner, op, examples)


def _marks_batching(evidence: Evidence) -> bool:
    return any(map(evidence.framework.is_batched, {i.op_name for i in evidence.schedule.instructions.values()}))


def _examples_if_batched(evidence: Evidence, module: Module, op: Instruction, is_marked: bool) -> int:
    framework, name = evidence.framework, op.op_name
    if op.opcode != "select" or framework.kind(name) is not Kind.SELECT or framework.is_backward(name):
        return 0
    examples = _decisions(module, op)
    is_batched = framework.is_batched(name) if is_marked else (examples,) == op.shape.dimensions[:1]
    return examples if is_batched else 0


def _decisions(module: Module, select: Instruction) -> int:
    """Counts the decisions in the select's predicate. It gives 0 if there is one for each element, as in `relu`."""
    elements = math.prod(select.shape.dimensions)
    current, decisions = select, elements
    for _ in range(_MOST_RESHAPES):
        if not current.operands or (current is not select and current.opcode not in _RESHAPING):
            break
        name = current.operands[len(current.operands) // 2 if current.opcode == "clamp" else 0]
        current = module.computations[current.computation].instructions[name.partition("#")[0]]
        if current.shape.is_tuple:
            break
        decisions = min(decisions, math.prod(current.shape.dimensions))
    return decisions if decisions < elements else 0


def _picks_a_branch(evidence: Evidence, module: Module, owner: Instruction, select: Instruction) -> bool:
    """`jnp.where`, `jnp.take` and `jnp.tril` select too, but only a conditional runs other functions first."""
    schedule = evidence.schedule
    # A batched while loop selects as well, to keep the state of the examples that have finished.
    if select.location in [loop.location for loop in evidence.constructs("while")]:
        return False
    if not module.frames:
        return not evidence.framework.is_in_inner_function(select.op_name)
    read = evidence.flow.inputs.get(schedule.step(owner), ())
    nearby = [op for instruction in (owner, *(b.instruction for b in read)) for op in schedule.fused(instruction)]
    scope, caller = select.op_name.rpartition("/")[0], module.stack(select.location)
    return any(op.op_name.startswith(scope) and _is_branch_code(module.stack(op.location), caller) for op in nearby)


def _is_branch_code(stack: list[Frame], caller: list[Frame]) -> bool:
    """Older JAX continues the caller's stack into a branch. Newer JAX starts a branch's stack anew.

    Two ordinary stacks part within one function. A new one parts from its caller's by entering another function. A
    branch that calls only JAX's own functions has no frame to start with, and takes those around the whole program.
    """
    if not stack or not caller or (stack[-1].source, stack[-1].column) == (caller[-1].source, caller[-1].column):
        return False  # one call made both, as the derivative of `abs` does
    for own, other in zip(stack, caller, strict=False):
        if (own.source, own.column) != (other.source, other.column):
            return own.function != other.function
    return len(stack) != len(caller)


def _called_from(evidence: Evidence, source: Source | None, buffers: list[Buffer]) -> set[Buffer]:
    """The call stack tells a branch's work from what came before, and finds residuals too."""
    attribution = evidence.attribution
    found = set()
    for buffer in buffers:
        named = attribution.named_op(buffer)
        is_batched = named and isinstance(named.location, int) and evidence.framework.is_batched(named.op_name)
        if named and is_batched and any(frame.source == source for frame in attribution.locator.stack(named)):
            found.add(buffer)
    return found


def _computed_only_for(evidence: Evidence, owners: list[Instruction]) -> set[Buffer]:
    """Finds the batched values whose every use leads into the selects."""
    steps, is_marked = set(map(evidence.schedule.step, owners)), _marks_batching(evidence)
    found: set[Buffer] = set()
    for step in sorted(set(range(max(steps))) - steps, reverse=True):
        results = evidence.results_at(step)
        if not results or (is_marked and results[0].op_name and not evidence.framework.is_batched(results[0].op_name)):
            continue
        readers = [reader for buffer in results for reader in evidence.flow.readers(buffer)]
        if readers and steps.issuperset(readers):
            steps.add(step)
            found.update(results)
    return found


_MANUAL = """\
Under `vmap`, a conditional whose predicate differs by example computes every branch for every example.

```python
# JAX
def example(fixed):
    def step(xs, routes, ws):
        def one(x, route):
            return lax.switch(route, [lambda w=w: jnp.tanh(x @ w) for w in ws])

        return lax.map(lambda pair: one(*pair), (xs, routes)) if fixed else jax.vmap(one)(xs, routes)

    return step, data(32, 256, 64), np.arange(32, dtype="int32") % 8, [data(64, 256) * k for k in range(8)]
```
"""

CAUSE = Cause(
    id="cond_as_select",
    title="vmap computes every branch",
    detect=_detect,
    remedies=(_MAP,),
    blames_construct=True,
    manual=_MANUAL,
)
