"""A loop stacks values for the backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from hloscope.causes import advice, levers
from hloscope.causes.constructs import buffers_of
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import ANY, Cause, Listing, LogRule, Remedy, Suspect
from hloscope.causes.stacks import EarlyStacks, carry_bytes, holders, residuals, slots
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.libraries import DIFFRAX, EQUINOX, KERAS, KERAS_2, LINEN, NNX
from hloscope.frameworks.loop_names import class_in_body, is_cell, is_keras_rnn, library_that_made, runs_a_keras_cell
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink
from hloscope.memory.spans import Span
from hloscope.model.hlo import Instruction, Source
from hloscope.model.log import LogBuffer
from hloscope.model.units import counted

_ONLY_INPUT = " Only each trip's input is then stacked."
_BOUND = " The stacks have room for maximum_iterations trips, so set it no higher than you need."
_CHECKPOINT = Remedy(
    levers.RECOMPUTE,
    {
        JAX: "Checkpoint the body: lax.scan(jax.checkpoint(body), ...), and likewise in lax.map or lax.fori_loop."
        + _ONLY_INPUT,
        LINEN: "Checkpoint the body: nn.scan(nn.remat({block}, prevent_cse=False), ...)." + _ONLY_INPUT,
        NNX: "Checkpoint the body: nnx.scan(nnx.remat(body), ...), or put @nnx.remat below @nnx.scan." + _ONLY_INPUT,
        EQUINOX: "Checkpoint the body: lax.scan(eqx.filter_checkpoint(body), ...)." + _ONLY_INPUT,
        TENSORFLOW: advice.TF_FIRST
        + "Read the variables before the loop, and wrap the body in tf.recompute_grad with those tensors as arguments."
        + _ONLY_INPUT
        + _BOUND,
    },
    defaults={"block": "Block"},
)
_CHECKPOINT_CELL = Remedy(
    levers.RECOMPUTE,
    {
        **_CHECKPOINT.words,
        LINEN: "Checkpoint the cell: give nn.RNN or nn.scan nn.remat({block}, prevent_cse=False) in place of {block}."
        + _ONLY_INPUT,
        NNX: "Checkpoint the cell: use a subclass of {block} whose __call__ returns "
        "jax.checkpoint(super().__call__)(carry, inputs). With nnx.remat there, nnx.RNN would stack the weights."
        + _ONLY_INPUT,
        f"{KERAS}/{JAX}": "Checkpoint the cell: call hloscope.recompute(layer.cell) for the recurrent layer, once, "
        "before `fit`. A GRU also needs use_cudnn=False, or it does not call its cell." + _ONLY_INPUT,
        KERAS: "Checkpoint the cell: call hloscope.recompute(layer.cell) for the recurrent layer, once, before `fit`, "
        "and hloscope.recompute(layer, runs=[]), so that its weights are read before the loop." + _ONLY_INPUT,
        KERAS_2: advice.KERAS_2_LOOP,
    },
    defaults={"block": "LSTMCell"},
)
_LITTLE = (
    "Little but each trip's input is stacked, so checkpointing the body cannot help. Split the loop into an outer "
)
_NEST = Remedy(
    levers.RECOMPUTE,
    {
        JAX: _LITTLE
        + "and an inner lax.scan of about the square root of the trips each, and jax.checkpoint the inner one.",
        LINEN: _LITTLE + "and an inner nn.scan of about the square root of the trips each, and nn.remat the module "
        "that holds the inner one.",
        NNX: _LITTLE + "and an inner nnx.scan of about the square root of the trips each, and nnx.remat the inner one.",
        TENSORFLOW: advice.TF_FIRST
        + _LITTLE
        + "and an inner tf.while_loop of about the square root of the trips each, and wrap the inner one in "
        "tf.recompute_grad, with the weights passed as tensors." + _BOUND,
    },
)
_FEWER_CHECKPOINTS = Remedy(
    levers.RECOMPUTE,
    {
        ANY: "With Diffrax, keep fewer steps: pass adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints={fewer}) to "
        "diffeqsolve. The gradient stays the same, and the steps in between are computed again."
    },
    defaults={"fewer": "8"},
)
_LEAN = 0.9
"""If a checkpoint would keep more than this share of the stacks, they hold little but each trip's input."""


class _Stacks(NamedTuple):
    loop: Instruction
    buffers: list[Buffer]
    trips: int
    kept_share: float
    """A checkpointed body keeps this share of the stacks: each trip's input, and one trip's intermediates."""

    @property
    def fewer_checkpoints(self) -> int:
        """With the logarithm of the steps, each step is computed again only a few times."""
        return max(int(math.log2(self.trips)), 1)

    def share_after(self, remedy: Remedy) -> float:
        if remedy is _FEWER_CHECKPOINTS:
            return self.fewer_checkpoints / self.trips
        return min(self.kept_share if self.kept_share <= _LEAN else 2 / math.sqrt(self.trips), 1.0)


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    groups: dict[Source | None, list[_Stacks]] = {}
    early = EarlyStacks(evidence, free).loops
    for loop in evidence.constructs("while"):
        if loop not in early and (stacks := _stacks(evidence, loop, free)):
            groups.setdefault(evidence.attribution.source_of(loop), []).append(stacks)
    for source, group in groups.items():
        yield _suspect(evidence, source, group)


def _stacks(evidence: Evidence, loop: Instruction, free: list[Buffer]) -> _Stacks | None:
    """Gives the loop's stacks for the backward pass, without those that an earlier cause has claimed."""
    stacks = [stack for stack in residuals(evidence, loop) if holders(evidence, loop, [stack], free)]
    if not stacks:
        return None
    trips, stack_bytes = slots(stacks), sum(stack.size_bytes for stack in stacks) or 1
    kept_share = carry_bytes(evidence, loop) * trips / stack_bytes + 1 / trips
    return _Stacks(loop, holders(evidence, loop, stacks, free), trips, kept_share)


def _library(evidence: Evidence, loop: Instruction) -> str | None:
    """Names the library whose wording the remedy uses. The user's own lax.scan takes JAX's, in any model."""
    module = evidence.schedule.module
    if module is None or evidence.framework.name != JAX:
        return KERAS if runs_a_keras_cell(evidence.ops_inside(loop)) else evidence.library
    if library := library_that_made(module, loop):
        return library
    located = {op.location: op for op in evidence.ops_inside(loop)}
    return EQUINOX if EQUINOX in map(evidence.library_at, located.values()) else JAX


def _remedy(evidence: Evidence, loop: Instruction, block: str | None, *, is_lean: bool) -> Remedy:
    library = _library(evidence, loop)
    if library == DIFFRAX:
        return _FEWER_CHECKPOINTS
    if is_lean:
        return _NEST
    module = evidence.schedule.module
    if module and library == KERAS and is_keras_rnn(module, loop):
        return _CHECKPOINT_CELL
    has_cell = (block and is_cell(block)) or runs_a_keras_cell(evidence.ops_inside(loop))
    return _CHECKPOINT_CELL if has_cell else _CHECKPOINT


def _suspect(evidence: Evidence, source: Source | None, group: list[_Stacks]) -> Suspect:
    loops, schedule = [stacks.loop for stacks in group], evidence.schedule
    is_lean = all(stacks.kept_share > _LEAN for stacks in group)
    chief = max(group, key=lambda stacks: evidence.bytes_at_peak(stacks.buffers))
    block = class_in_body(schedule.module, chief.loop, evidence.ops_inside(chief.loop)) if schedule.module else None
    remedy = _remedy(evidence, chief.loop, block, is_lean=is_lean)

    def describe(held: dict[Buffer, int]) -> str:
        subject = "A loop stacks" if len(loops) == 1 else f"{counted(len(loops), 'loop')} stack"
        what = "each trip's input" if is_lean else "each trip's intermediate values"
        summary = f"{subject} {what} for the backward pass ({inventory(held)})."
        if any(schedule.trips(loop) is None for loop in loops):
            summary += " The stacks are sized for the most trips it may make, however few it does."
        return summary

    def edit() -> list[Span]:
        # XLA fills one empty stack and copies it, so several loops may share a buffer.
        shares = {buffer: stacks.share_after(remedy) for stacks in group for buffer in stacks.buffers}
        return [span for buffer, share in shares.items() for span in shrink(evidence.timeline, [buffer], share)]

    return Suspect(
        buffers_of([(stacks.loop, stacks.buffers) for stacks in group]),
        loops,
        describe,
        remedy,
        edit,
        [source, *evidence.lines_of(_conditionals_in(evidence, loops))],
        details={"fewer": str(chief.fewer_checkpoints), **({"block": block} if block else {})},
        library=_library(evidence, chief.loop),
    )


def _conditionals_in(evidence: Evidence, loops: list[Instruction]) -> list[Instruction]:
    """What a conditional in the body returns is stacked too, so its line is the next place to look."""
    enclosing = evidence.schedule.enclosing
    return [c for c in evidence.constructs("conditional") if any(region.owner in loops for region in enclosing(c))]


def _in_log(listing: Listing) -> list[LogBuffer]:
    return [b for b in listing.free if listing.framework.names_a_stack(b.op_name) and "," in b.shape]


_MANUAL = """\
Differentiating a loop stacks every trip's intermediate values.

```python
# JAX
def example(fixed):
    def loss(w, x):
        def body(h, _):
            return heavy(h, w), None

        return jnp.mean(lax.scan(jax.checkpoint(body) if fixed else body, x, None, length=8)[0] ** 2)

    return jax.grad(loss), data(256, 256), data(4096, 256)
```

If the body is checkpointed already, each trip's input is what remains. Nest two loops.

```python
# JAX
def example(fixed):
    def loss(w, x):
        def trips(h, count):
            return lax.scan(jax.checkpoint(lambda h, _: (h + jnp.sin(h @ w), None)), h, None, length=count)[0]

        if fixed:
            return jnp.mean(lax.scan(jax.checkpoint(lambda h, _: (trips(h, 8), None)), x, None, length=8)[0] ** 2)
        return jnp.mean(trips(x, 64) ** 2)

    return jax.grad(loss), data(256, 256) / 16, data(1024, 256)
```

A library's loop takes the library's own checkpoint, and the finding names the block or cell to wrap.

| Loop | Remedy |
|---|---|
| `nn.scan`, `nn.RNN` | `nn.remat(Block, prevent_cse=False)` in place of the block or cell |
| `nnx.scan`, `nnx.RNN` | `nnx.remat` around the body, or `jax.checkpoint` inside the cell's `__call__` |
| `lax.scan` over Equinox modules | `eqx.filter_checkpoint(body)` |
| `diffeqsolve` | `RecursiveCheckpointAdjoint(checkpoints=n)`. The saving assumes log₂ of the present number |
| A Keras 3 RNN | `hloscope.recompute(layer.cell)`; on JAX, a GRU also needs `use_cudnn=False` |
| A Keras 2 RNN | `hloscope.shrink`, since the loop is out of your reach |

TensorFlow sizes the stacks by `maximum_iterations`, however few trips run. Wrap the body in `tf.recompute_grad` with
the weights passed as tensors, and set the bound no higher than you need.

```python
# TensorFlow
def example(fixed):
    def loss(w, x, n):
        bound = 8 if fixed else 64
        _, x = tf.while_loop(lambda i, _: i < n, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x), maximum_iterations=bound)
        return tf.reduce_sum(x)

    return grad(loss), data(256, 256), data(2048, 256), tf.constant(3)
```
"""

CAUSE = Cause(
    id="loop_residuals",
    title="A loop stacks values for the backward pass",
    detect=_detect,
    remedies=(_CHECKPOINT, _CHECKPOINT_CELL, _NEST, _FEWER_CHECKPOINTS),
    in_log=LogRule(_in_log, "A loop stacks each trip's values for the backward pass"),
    values_wait=True,
    manual=_MANUAL,
)
