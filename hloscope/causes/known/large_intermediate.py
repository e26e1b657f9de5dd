"""One short-lived value dwarfs its inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import advice, levers
from hloscope.causes.evidence import CHUNKS, Evidence, inventory
from hloscope.causes.record import Cause, Listing, LogRule, Remedy, Suspect
from hloscope.causes.regions import Mapper, large_values_around, largest_at_peak, mappers_around
from hloscope.frameworks.base import JAX, TENSORFLOW, Phase
from hloscope.frameworks.libraries import HAIKU, LINEN
from hloscope.frameworks.names import primitive
from hloscope.frameworks.transformations import has_vmap_outermost, names_attention
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import shrink
from hloscope.model.hlo import Instruction, Source
from hloscope.model.log import LogBuffer

_ASSUMED = f"(the saving assumes {CHUNKS} chunks)"
_CUDNN = (
    " This is attention: jax.nn.dot_product_attention(..., implementation='cudnn') never stores it, but needs half "
    "precision."
)


def _chunking(for_jax: str, for_tensorflow: str) -> Remedy:
    words = {
        JAX: for_jax + "{attention}",
        LINEN: for_jax + " Inside a module, give f a layer's weights: calling the layer there raises.{attention}",
        HAIKU: for_jax + " Inside hk.transform, create f's parameters before the loop.{attention}",
        TENSORFLOW: for_tensorflow,
    }
    return Remedy(levers.CHUNK, words, defaults={"attention": "", "mapper": "jax.vmap", "f": "f"})


_MAP_FN = f"Compute it in chunks with tf.map_fn {_ASSUMED}."
_CHUNK = _chunking(f"Compute it a few rows at a time, with lax.map(f, rows, batch_size=...) {_ASSUMED}.", _MAP_FN)
_CHUNK_UNDER_GRAD = _chunking(
    "Compute it, up to the small result such as each row's loss, with lax.map(jax.checkpoint(f), rows, "
    f"batch_size=...) {_ASSUMED}. Without the checkpoint the gradient keeps every chunk.",
    f"Compute it in a Python loop over chunks, each through tf.recompute_grad {_ASSUMED}. Without that the gradient "
    f"keeps every chunk. {advice.TF_RANDOM}",
)
_MAP = _chunking(f"Replace the {{mapper}} with lax.map({{f}}, xs, batch_size=...) {_ASSUMED}.", _MAP_FN)
_MAP_ROWS = _chunking(
    "Replace the {mapper} with y, pull = jax.vjp(f, x) and lax.map(pull, jnp.eye(y.size), batch_size=...) "
    f"{_ASSUMED}.",
    _MAP_FN,
)
_LOG_SHARE, _LOG_DWARFS = 1 / 4, 2
"""A log shows no data flow, so there a value must be this much of the program, and this many times any argument."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    available = set(free)
    alike: dict[Source | None, list[Buffer]] = {}
    for buffer in largest_at_peak(evidence, free):
        if buffer in available and (region := large_values_around(evidence, buffer)):
            alike.setdefault(evidence.attribution.source(buffer), []).extend(region & available)
            available -= region
    elsewhere = [buffer for buffer in free if buffer in available and buffer not in evidence.timeline.at_peak]
    for source, found in alike.items():
        yield _suspect(evidence, found + _twins(evidence, source, found, elsewhere))


def _twins(evidence: Evidence, source: Source | None, found: list[Buffer], others: list[Buffer]) -> list[Buffer]:
    """The same line makes the same intermediate in other layers too, and the remedy reaches those as well."""
    sizes = {buffer.size_bytes for buffer in found}
    return [b for b in others if b.size_bytes in sizes and evidence.attribution.source(b) == source]


def _suspect(evidence: Evidence, found: list[Buffer]) -> Suspect:
    buffers = sorted(found, key=lambda buffer: (buffer.start, buffer.value.name))
    ops = [op for b in sorted(buffers, key=lambda b: -b.size_bytes) if (op := evidence.attribution.named_op(b))]
    mappers = mappers_around(evidence, ops[0]) if ops else []
    is_under_grad = _is_under_grad(evidence, buffers, ops)
    details = {
        "f": "jax.checkpoint(f)" if is_under_grad else "f",
        "attention": _attention_advice(evidence, buffers, ops),
    }
    if mappers:
        details["mapper"] = str(mappers[0])
    axes = "".join(f" The {mapper} adds an axis to it." for mapper in mappers)
    return Suspect(
        buffers,
        evidence.attribution.producers(buffers),
        lambda held: f"A short-lived intermediate is far larger than its inputs and outputs ({inventory(held)}).{axes}",
        _remedy_for(mappers, is_under_grad),
        lambda: shrink(evidence.timeline, buffers, 1 / CHUNKS),
        lead=[mapper.line for mapper in mappers[:1]],
        details=details,
    )


def _is_under_grad(evidence: Evidence, buffers: list[Buffer], ops: list[Instruction]) -> bool:
    """Whether the loop over chunks would be differentiated. It is not if it replaces a vmap around the gradient."""
    if any(has_vmap_outermost(op.op_name) for op in ops):
        return False
    return any(buffer.after_forward or evidence.roles.waits_for_backward(buffer) for buffer in buffers)


def _attention_advice(evidence: Evidence, buffers: list[Buffer], ops: list[Instruction]) -> str:
    functions = [frame.function for op in ops for frame in evidence.attribution.locator.stack(op)[:1]]
    names = [*(op.op_name for op in ops), *(function.rpartition("<locals>.")[2] for function in functions)]
    # Scores have an axis for the heads or the batch, besides the queries and the keys.
    has_scores = any(len(array.dimensions) > 2 for op in ops for array in op.shape.arrays())
    is_named = evidence.backend == "gpu" and has_scores and any(map(names_attention, names))
    return _CUDNN if is_named and _is_softmax_between_products(evidence, buffers) else ""


def _is_softmax_between_products(evidence: Evidence, buffers: list[Buffer]) -> bool:
    """Names mislead: a tied embedding's logits come from `attend`. But no second forward product reads them."""
    schedule, framework = evidence.schedule, evidence.framework
    steps = sorted({step for buffer in buffers for step in (buffer.start, *buffer.uses)})
    ops = [op for step in steps for op in schedule.fused(schedule.steps[step])]
    # A fusion that reads a product's result has a bitcast with the product's name.
    names = [op.op_name for op in ops if primitive(op.op_name) != "dot_general" or op.opcode in ("dot", "custom-call")]
    stages = iter(primitive(name) for name in names if framework.phase(name) is not Phase.BACKWARD)
    return all(stage in stages for stage in ("dot_general", "exp", "reduce_sum", "dot_general"))  # in this order


def _remedy_for(mappers: list[Mapper], is_under_grad: bool) -> Remedy:
    if mappers:
        return _MAP_ROWS if mappers[0].is_jacrev else _MAP
    return _CHUNK_UNDER_GRAD if is_under_grad else _CHUNK


def _in_log(listing: Listing) -> list[LogBuffer]:
    sizes = [listing.sizes.get("parameter", 0), listing.sizes.get("output", 0), *(b.bytes for b in listing.arguments)]
    least_bytes = max(_LOG_SHARE * listing.whole_bytes, _LOG_DWARFS * max(sizes))
    return [buffer for buffer in listing.free if buffer.bytes >= least_bytes]


_MANUAL = """\
One temporary, such as a matrix of all pairs, dwarfs its inputs and outputs. Compiling is not to blame.

If a `vmap` or `jacrev` added the large axis, the finding names it. Under `grad`, as for logits, checkpoint each chunk
too, or the backward pass keeps them all.

```python
# JAX
def example(fixed):
    def step(x):
        def rows(q):
            return jnp.sin(q @ x.T) @ x

        return lax.map(rows, x.reshape(16, -1, 64)).reshape(x.shape) if fixed else rows(x)

    return step, data(4096, 64)
```

```python
# TensorFlow
def example(fixed):
    def step(x):
        def rows(q):
            return tf.sin(q @ tf.transpose(x)) @ x

        return tf.reshape(tf.map_fn(rows, tf.reshape(x, [16, -1, 64])), x.shape) if fixed else rows(x)

    return step, data(4096, 64)
```
"""

CAUSE = Cause(
    id="large_intermediate",
    title="One intermediate dwarfs its inputs and outputs",
    detect=_detect,
    remedies=(_CHUNK, _CHUNK_UNDER_GRAD, _MAP, _MAP_ROWS),
    in_log=LogRule(_in_log, "An intermediate is far larger than the program's inputs and outputs"),
    manual=_MANUAL,
)
