"""Values from the forward pass wait for the backward pass."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.attribution.axes.trail import NEARBY
from hloscope.causes import advice, levers
from hloscope.causes.blocks import Blocks, find_blocks
from hloscope.causes.checkpoints import Wait, checkpoint_blocks, saved_values
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.causes.stacks import EarlyStacks
from hloscope.frameworks.base import JAX, TENSORFLOW, Phase
from hloscope.frameworks.layer_names import is_layer_call
from hloscope.frameworks.libraries import EQUINOX, HAIKU, KERAS, LINEN, NNX
from hloscope.frameworks.names import op_family
from hloscope.memory.flow import Buffer

_FIT = " `hloscope fit` weighs that against offloading and half precision."
_STATIC = " List flags such as `train` in static_argnums."
_KERAS = "Pass {blocks} to hloscope.recompute(block), once, before `fit`."
_WORDS = {
    JAX: "Call {blocks} as jax.checkpoint({function})(...)." + _FIT,
    LINEN: "Create {blocks} as nn.remat({module})(...), with a name= to keep its parameters' names." + _STATIC + _FIT,
    NNX: "Call {blocks} as nnx.remat({module}.__call__)(block, x)." + _STATIC + _FIT,
    EQUINOX: "Call {blocks} as eqx.filter_checkpoint(block)(x)." + _FIT,
    HAIKU: "Call {blocks} as hk.remat(block)(x)." + _FIT,
    f"{KERAS}/{JAX}": f"{_KERAS} {advice.KERAS_SHRINK}",
    KERAS: f"{_KERAS} {advice.KERAS_EXACT}",
    TENSORFLOW: advice.TF_FIRST + "Call {blocks} as tf.recompute_grad({function})(...).",
}
_DEFAULTS = {"blocks": "each repeated block", "function": "block", "module": "Block"}
_CHECKPOINT = Remedy(levers.RECOMPUTE, _WORDS, needs_barriers=True, defaults=_DEFAULTS)
_CHECKPOINT_OBJECT = Remedy(
    levers.RECOMPUTE,
    # jax.checkpoint hashes what it wraps, which fails for an object that holds arrays.
    _WORDS | {JAX: "Call {blocks} as jax.checkpoint(lambda x: block(x))(x)." + _FIT},
    needs_barriers=True,
    defaults=_DEFAULTS,
)
_CHECKPOINT_FUNCTION = Remedy(
    levers.RECOMPUTE,
    _WORDS
    | {
        LINEN: "Call {blocks} as nn.remat({function})(self, x), with the module as its first argument." + _FIT,
        NNX: "Call {blocks} as nnx.remat({function})(...), with the modules that it uses as arguments." + _FIT,
        EQUINOX: "Call {blocks} as eqx.filter_checkpoint({function})(...)." + _FIT,
        HAIKU: "Call {blocks} as hk.remat({function})(...)." + _FIT,
    },
    needs_barriers=True,
    defaults=_DEFAULTS,
)
_CHECKPOINT_THE_REST = Remedy(
    levers.RECOMPUTE,
    {
        key: "Most of this program is checkpointed already, so wrap the rest, or several blocks together. " + words
        for key, words in _WORDS.items()
    },
    defaults=_DEFAULTS | {"blocks": "each such group", "function": "group", "module": "Group"},
)
_NO_BLOCKS = "each repeated block (or, if there is none, each of a few runs of consecutive layers)"
_IF_WHOLE = ", or each trip of its loop if it holds all the layers,"
_MOSTLY_CHECKPOINTED = 1 / 3
"""A program with this many recomputed ops for each forward op is mostly checkpointed.

Even a fully checkpointed program repeats only the ops that gradients need.
"""
_MOST_INSTRUCTIONS = 16
"""A finding names this many of the largest values, of what may be thousands."""
_MOST_CALLS = 2
"""Naming more lines that call the block would push out the line that makes the values."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    early = EarlyStacks(evidence, free).needed_at
    saved = saved_values(evidence, [buffer for buffer in free if buffer not in early])
    for buffer in _better_chunked(evidence, saved):
        saved.pop(buffer, None)
    if not evidence.is_notable(saved):
        return
    largest = sorted(saved, key=lambda buffer: -evidence.timeline.at_peak.get(buffer, 0))[:_MOST_INSTRUCTIONS]
    blocks = find_blocks(evidence, list(saved))
    checkpoints = checkpoint_blocks(evidence, saved, blocks)
    remedy = _CHECKPOINT_THE_REST if _is_mostly_checkpointed(evidence) else _remedy_for(blocks)
    is_named = remedy is not _CHECKPOINT_THE_REST
    lines = [line for call in blocks.calls for line in call.lines] if is_named else []
    yield Suspect(
        list(saved),
        evidence.attribution.producers(largest),
        lambda held: f"Values from the forward pass wait for the backward pass ({inventory(held)}).",
        remedy,
        lambda: checkpoints.edits,
        lead=[blocks.loop.line] if is_named and blocks.loop else [*lines[:_MOST_CALLS]],
        details=_details(blocks, checkpoints.blocks) if is_named else {},
        library=_library(evidence, blocks),
    )


def _better_chunked(evidence: Evidence, saved: dict[Buffer, Wait]) -> list[Buffer]:
    """Finds values such as logits, made once at the end of the forward pass. A checkpoint brings them back at once."""
    attribution = evidence.attribution
    largest = max(saved, key=lambda buffer: evidence.bytes_at_peak([buffer]), default=None)
    # Its cotangent is as large again.
    if largest is None or not evidence.is_notable([largest, largest]):
        return []

    def maker(buffer: Buffer) -> object:
        return buffer.size_bytes, attribution.source(buffer), op_family(attribution.op_name(buffer))

    has_twin = any(maker(other) == maker(largest) for other in saved if other is not largest)
    later = (b for b in saved if b.start > largest.start and NEARBY * b.size_bytes <= largest.size_bytes)
    parts = None if has_twin or evidence.is_notable(later) else evidence.parts.around(largest)
    return parts.buffers if parts and not parts.is_microbatch and evidence.is_notable(parts.buffers) else []


def _remedy_for(blocks: Blocks) -> Remedy:
    if not blocks.calls:
        return _CHECKPOINT
    return _CHECKPOINT_OBJECT if is_layer_call(blocks.calls[0].function.name) else _CHECKPOINT_FUNCTION


def _details(blocks: Blocks, count: int) -> dict[str, str]:
    named = {name: call.lines for call in blocks.calls if (name := _plain_name(call.function.name))}
    if named:
        each = [f"each {name} ({', '.join(line.short for line in at[:_MOST_CALLS])})" for name, at in named.items()]
        doubt = _IF_WHOLE if any(call.may_be_whole_model for call in blocks.calls) else ""
        return {"blocks": " and ".join(each) + doubt, "function": next(iter(named)), "module": next(iter(named))}
    if blocks.loop:
        trips = round(blocks.loop.trips / count)
        share = f"every {trips} trips" if trips > 1 else "each trip"
        return {"blocks": f"a new block for {share} of the loop at {blocks.loop.line.short} (not the whole model)"}
    if len(blocks.layers) == 1:
        return {"blocks": f"the block {blocks.layers[0]}"}
    if blocks.layers:
        return {"blocks": f"each block from {blocks.layers[0]} to {blocks.layers[-1]}"}
    return {} if blocks.calls else {"blocks": _NO_BLOCKS}


def _plain_name(function: str) -> str:
    """Gives the name that the user would type: a layer's class, or a function. A lambda has none."""
    name = function.rpartition("<locals>.")[2]
    if is_layer_call(name):
        return name.rpartition(".")[0]
    return "" if name.startswith("<") else name


def _library(evidence: Evidence, blocks: Blocks) -> str | None:
    """A plain function that calls into no library takes the framework's own checkpoint."""
    if not blocks.calls:
        return None
    call = blocks.calls[0]
    ops = filter(None, map(evidence.attribution.named_op, call.values))
    library = next(filter(None, map(evidence.library_at, ops)), None)
    return library or (None if is_layer_call(call.function.name) else evidence.framework.name)


def _is_mostly_checkpointed(evidence: Evidence) -> bool:
    steps, framework = evidence.schedule.steps, evidence.framework
    phases = [framework.phase(i.op_name) for step in evidence.flow.inputs if (i := steps[step])]
    return phases.count(Phase.RECOMPUTED) > _MOSTLY_CHECKPOINTED * phases.count(Phase.FORWARD)


_MANUAL = """\
Every layer's intermediate values wait for the backward pass. Eager mode holds them too.

The finding names the block to wrap and the line that calls it. A library's modules need its own wrapper: `nn.remat`,
`nnx.remat`, `eqx.filter_checkpoint`, `hk.remat` or, for Keras 3, `hloscope.recompute`.

A checkpoint around the whole model saves nothing, since its backward pass starts at once. If the layers are the body of
a loop, the finding names that loop, and how many of its trips to move into each block.

```python
# JAX
def example(fixed):
    def block(x, up, down):
        return x + jnp.sin(x @ up) @ down

    def loss(ws, x):
        for up, down in ws:
            x = (jax.checkpoint(block) if fixed else block)(x, up, down)
        return jnp.mean(x**2)

    return jax.grad(loss), [(data(512, 2048), data(2048, 512) / 8)] * 8, data(4096, 512)
```

```python
# TensorFlow
def example(fixed):
    def block(x, up, down):
        return x + tf.sin(x @ up) @ down

    def loss(ws, x):
        for up, down in ws:
            x = (tf.recompute_grad(block) if fixed else block)(x, up, down)
        return tf.reduce_mean(x**2)

    return grad(loss), [(data(128, 1024) / k, data(1024, 128) / k) for k in range(1, 9)], data(4096, 128)
```
"""

CAUSE = Cause(
    id="saved_activations",
    title="Activations wait for the backward pass",
    detect=_detect,
    remedies=(_CHECKPOINT, _CHECKPOINT_OBJECT, _CHECKPOINT_FUNCTION, _CHECKPOINT_THE_REST),
    values_wait=True,
    manual=_MANUAL,
)
