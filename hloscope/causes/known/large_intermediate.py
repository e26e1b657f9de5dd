"""A large value that no special cause fits is explained by the axis that makes it large."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.attribution.axes.origin import describe_origin
from hloscope.attribution.axes.trail import NEARBY, Trail
from hloscope.causes import advice, levers, needless_work
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.parts import CHUNKS, Parts
from hloscope.causes.record import ANY, Cause, Listing, LogRule, Remedy, Suspect
from hloscope.frameworks import transformations
from hloscope.frameworks.base import JAX, TENSORFLOW, Phase
from hloscope.frameworks.libraries import HAIKU, LINEN
from hloscope.frameworks.names import primitive
from hloscope.frameworks.transformations import HESSIAN, JACFWD, JACREV, VMAP
from hloscope.memory.flow import Buffer
from hloscope.memory.timeline import MOST
from hloscope.model.log import LogBuffer

_ASSUMED = "(the saving assumes {count} parts)"
_CUDNN = (
    " This is attention: jax.nn.dot_product_attention(..., implementation='cudnn') never stores it, but needs half "
    "precision."
)
_INTO_THE_LOOP = " Its results are large too, so move the code that reduces them into the loop, and add up the parts."
_DEFAULTS = {"count": str(CHUNKS), "what": "it", "more": "", "attention": "", "mapper": VMAP, "f": "f"}


def _chunking(for_jax: str, for_tensorflow: str) -> Remedy:
    words = {
        JAX: for_jax + "{more}{attention}",
        LINEN: for_jax + "{more} Inside a module, give f a layer's weights: calling the layer there raises.{attention}",
        HAIKU: for_jax + "{more} Inside hk.transform, create f's parameters before the loop.{attention}",
        TENSORFLOW: for_tensorflow + "{more}",
    }
    return Remedy(levers.CHUNK, words, defaults=_DEFAULTS)


def _replacing(code: str) -> Remedy:
    words = f"Replace the {{mapper}} with {code} {_ASSUMED}.{{more}}{{attention}}"
    return Remedy(levers.CHUNK, {JAX: words, TENSORFLOW: _CHUNK.words[TENSORFLOW]}, defaults=_DEFAULTS)


_CHUNK = _chunking(
    f"Compute {{what}} a few rows at a time, with lax.map(f, rows, batch_size=...) {_ASSUMED}.",
    f"Compute {{what}} a few rows at a time, with tf.map_fn {_ASSUMED}.",
)
_CHUNK_UNDER_GRAD = _chunking(
    "Compute it, up to the small result such as each row's loss, with lax.map(jax.checkpoint(f), rows, "
    f"batch_size=...) {_ASSUMED}. Without the checkpoint the gradient keeps every chunk.",
    f"{advice.TF_FIRST}Compute it in a Python loop over chunks, each through tf.recompute_grad {_ASSUMED}. Without "
    "that the gradient keeps every chunk.",
)
_IN_MICROBATCHES = "Cut that axis into microbatches, and add up their gradients in a"
_MICROBATCH = Remedy(
    levers.CHUNK,
    {
        JAX: f"{_IN_MICROBATCHES} lax.scan {_ASSUMED}.{{attention}}",
        TENSORFLOW: f"{_IN_MICROBATCHES} tf.while_loop, with the tape inside {_ASSUMED}.",
    },
    defaults=_DEFAULTS,
)
_REPLACE = {
    VMAP: _replacing("lax.map({f}, xs, batch_size=...)"),
    JACREV: _replacing("y, pull = jax.vjp(f, x) and lax.map(pull, jnp.eye(y.size), batch_size=...)"),
    JACFWD: _replacing("lax.map(lambda v: jax.jvp(f, (x,), (v,))[1], jnp.eye(x.size), batch_size=...).T"),
    HESSIAN: _replacing("lax.map(lambda v: jax.jvp(jax.grad(f), (x,), (v,))[1], jnp.eye(x.size), batch_size=...)"),
}
_SHORTEN = Remedy(
    None,
    {
        ANY: "Shorten that axis, use a smaller type, or change the method so that it does not need the whole array: "
        "solve iteratively, or compute the array again in parts wherever it is read. No saving is predicted."
    },
    is_beyond_shrink=True,
)
_MOST_TRIED = 6
"""At most this many of the largest values at the peak are followed, since each may lead through the whole program."""
_MUCH = 0.25
"""Values that are this share of the peak together get a finding, even if each is small or other causes hold more."""
_LOG_SHARE, _LOG_DWARFS = 1 / 4, 2
"""A log shows no data flow, so there a value must be this much of the program, and this many times any argument."""


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    timeline, available = evidence.timeline, set(free)
    # A weight's gradient, its cast copy and the optimizer's values are as large as the model, whatever is cut.
    left = [b for b in free if b in timeline.at_peak and not b.is_workspace and not evidence.roles.is_like_a_weight(b)]
    left.sort(key=lambda buffer: -timeline.at_peak[buffer])
    # Where arguments and results are most of the need, a temporary of their size is nothing to remark on.
    least_bytes = NEARBY * max(b.size_bytes for b in timeline.residents) if timeline.resident_share > MOST else 0
    for _ in range(_MOST_TRIED):
        is_large = evidence.is_notable(left[:1]) or (_is_much(evidence, left) and evidence.is_notable(left))
        if not is_large or left[0].size_bytes < least_bytes:
            return
        seed = left[0]
        suspect = needless_work.suspect(evidence, seed)
        if suspect is None:
            parts = evidence.parts.around(seed)
            suspect = _in_parts(evidence, seed, parts, available) if parts else _needed_whole(evidence, seed, left)
        if suspect:
            yield suspect
            available.difference_update(suspect.buffers)
        left = [b for b in left[1:] if b in available and (suspect or b.value.shape != seed.value.shape)]


def _is_much(evidence: Evidence, buffers: list[Buffer]) -> bool:
    return evidence.bytes_at_peak(buffers) >= _MUCH * evidence.timeline.peak_bytes


def _in_parts(evidence: Evidence, seed: Buffer, parts: Parts, available: set[Buffer]) -> Suspect | None:
    attribution = evidence.attribution
    buffers = [buffer for buffer in parts.buffers if buffer in available]
    # If other causes hold most of what would shrink, these are the working values of the same code. Its own remedy,
    # which is the smaller change, must lead.
    if 2 * evidence.bytes_at_peak(buffers) < evidence.bytes_at_peak(parts.buffers) and not _is_much(evidence, buffers):
        return None
    trail, mapper = parts.trail, parts.mapper
    readers = {trail.program.name(op) for array in filter(trail.is_in_parts, trail.nearby) for op in array.readers}
    leaves_vmap = mapper and any("/" in name and transformations.vmaps_around(name) < mapper.level for name in readers)
    details = {"count": str(parts.count), "attention": _attention_advice(evidence, seed, buffers)}
    # Where one line makes them all, it may be a helper such as a linear layer, so its caller comes next.
    named, at_peak = attribution.named_op(seed), evidence.timeline.at_peak
    lines = {attribution.source(buffer) for buffer in buffers if buffer in at_peak}
    stack = attribution.locator.stack(named) if named and len(lines) == 1 else ()
    lead = [attribution.source(seed), *(frame.source for frame in stack[1:2])]
    if parts.is_microbatch:
        remedy = _MICROBATCH
    elif mapper and not (parts.is_differentiated and leaves_vmap):
        remedy, lead = _REPLACE[mapper.function], [mapper.line]
        details |= {"mapper": str(mapper), "f": "jax.checkpoint(f)" if parts.is_differentiated else "f"}
        details["more"] = _INTO_THE_LOOP if leaves_vmap else ""
    else:
        remedy = _CHUNK_UNDER_GRAD if parts.is_differentiated else _CHUNK
        details["what"] = "all that has this axis" if parts.is_wide else "these values, along this axis,"
    if parts.passes > (2 if parts.is_differentiated else 1):
        details["more"] = f" It takes {parts.passes} such loops, since ops in between need all parts, as a sum does."
    is_second_order = any(map(transformations.is_second_order, trail.nearby_names))
    what = "Values of a second derivative" if is_second_order else "Intermediate values"
    origin = describe_origin(trail, mapper, evidence.roles.arguments)
    return Suspect(
        buffers,
        attribution.producers(buffers),
        lambda held: (
            f"{what} are computed for a whole axis of {parts.length:,} at once ({inventory(held)}). It {origin}."
        ),
        remedy,
        lambda: parts.edit,
        lead=lead,
        details=details,
    )


def _needed_whole(evidence: Evidence, seed: Buffer, left: list[Buffer]) -> Suspect | None:
    """Explains a value that no axis can cut by the inputs' axis or its longest, and by an op that needs it whole."""
    matcher = evidence.parts.matcher
    array, source = matcher.array_of(seed), evidence.attribution.source(seed)
    if array is None or not array.shape.dimensions:
        return None
    trails = [(Trail(matcher.program, array, at), size) for at, size in enumerate(array.shape.dimensions)]
    trail, length = max(trails, key=lambda pair: (evidence.parts.cuts_inputs(pair[0]), pair[1]))
    origin = describe_origin(trail, None, evidence.roles.arguments)
    readers = (op for each in trail.nearby for op in each.readers if op not in trail.axes)
    reason = "the program needs all its parts together too often"
    if (reader := next(readers, None)) and (name := primitive(matcher.program.name(reader))):
        line = matcher.program.line(reader)
        reason = f"the {name}{f' at {line.short}' if line else ''} needs it whole"
    buffers = [b for b in left if b.size_bytes == seed.size_bytes and evidence.attribution.source(b) == source]
    return Suspect(
        buffers,
        evidence.attribution.producers(buffers),
        lambda held: (
            f"Intermediate values have an axis of {length:,} ({inventory(held)}). It {origin}. hloscope finds no way "
            f"to cut it, since {reason}."
        ),
        _SHORTEN,
        list,
    )


def _attention_advice(evidence: Evidence, seed: Buffer, buffers: list[Buffer]) -> str:
    buffers = [buffer for buffer in buffers if NEARBY * buffer.size_bytes > seed.size_bytes]
    ops = list(filter(None, map(evidence.attribution.named_op, buffers)))
    functions = [frame.function for op in ops for frame in evidence.attribution.locator.stack(op)[:1]]
    names = [*(op.op_name for op in ops), *(function.rpartition("<locals>.")[2] for function in functions)]
    # Scores have an axis for the heads or the batch, besides the queries and the keys.
    has_scores = any(len(array.dimensions) > 2 for op in ops for array in op.shape.arrays())
    is_named = evidence.backend == "gpu" and has_scores and any(map(transformations.names_attention, names))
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


def _in_log(listing: Listing) -> list[LogBuffer]:
    sizes = [listing.sizes.get("parameter", 0), listing.sizes.get("output", 0), *(b.bytes for b in listing.arguments)]
    least_bytes = max(_LOG_SHARE * listing.whole_bytes, _LOG_DWARFS * max(sizes))
    return [buffer for buffer in listing.free if buffer.bytes >= least_bytes]


_MANUAL = """\
Large temporaries that no other cause explains: a matrix of all pairs, logits, second derivatives, or the state of a
loop under `vmap`. Compiling is not to blame.

hloscope follows each axis of the largest one through the whole program, and picks one along which the work can be cut.
The finding says where that axis comes from: a `vmap`, a Jacobian or Hessian, an argument, a loop, or a line. Its saving
counts every value that shrinks, with 16 parts, or fewer if the axis is shorter.

Under `grad`, as for logits, checkpoint each chunk too, or the backward pass keeps them all. If the large values lie all
over the backward pass, the remedy is microbatches, unless a layer mixes the examples. The finding also says when only a
product's diagonal is used, and when `ragged_dot` is lowered densely. If no axis can be cut, it names the op in the way.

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
    title="Large intermediates are computed all at once",
    detect=_detect,
    remedies=(_CHUNK, _CHUNK_UNDER_GRAD, _MICROBATCH, *_REPLACE.values(), _SHORTEN, *needless_work.REMEDIES),
    in_log=LogRule(_in_log, "An intermediate is far larger than the program's inputs and outputs"),
    manual=_MANUAL,
)
