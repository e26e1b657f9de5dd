"""One fusion needs many operands at once, which eager code would consume one by one."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes import advice, levers
from hloscope.causes.constructs import Group, buffers_of, comparable
from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect, Trial
from hloscope.frameworks.base import JAX, TENSORFLOW, Kind
from hloscope.frameworks.names import plain_op_name
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import release
from hloscope.memory.spans import Span
from hloscope.model.hlo import Instruction, Source

_BARRIER = Remedy(
    levers.BARRIER,
    {
        JAX: "After each term, pass the running result and the shared input through a barrier: total, x = "
        "lax.optimization_barrier((total, x)). Or lax.scan over stacked weights; in training, checkpoint its body, "
        "or it can need more.",
        TENSORFLOW: "Accumulate in a tf.while_loop over stacked weights. Without gradients, on TF 2.22, a barrier "
        f"after each term works too: total, x = {advice.TF_BARRIER}(total, x). {advice.TF_FIRST}In training, give the "
        "loop maximum_iterations and wrap its body in tf.recompute_grad, with the weights passed as tensors.",
    },
    needs_barriers=True,
)
_MANY_OPERANDS = 4
"""Op by op, a running result needs three values at a time: the old one, the term and the new one."""
_COMBINING = frozenset({"add", "subtract", "multiply", "divide", "maximum", "minimum", "and", "or", "xor", "select"})


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    if not evidence.is_notable(free):
        return
    available = set(free)
    groups: dict[Source | None, Group] = {}
    # On a GPU one operand may hold many terms, as a merged matmul's result does.
    least_operands = 1 if evidence.backend == "gpu" else _MANY_OPERANDS
    for step, read in evidence.flow.inputs.items():
        fusion = evidence.schedule.steps[step]
        if len(read) < least_operands or fusion is None or fusion.opcode not in ("fusion", "custom-call"):
            continue
        terms = _terms(evidence, fusion, available)
        if combining := _combining_ops(evidence, fusion, terms):
            source = evidence.attribution.common_source(combining) or evidence.attribution.source_of(fusion)
            groups.setdefault(source, []).append((fusion, terms))
    for source, group in groups.items():
        yield _suspect(evidence, source, group)


def _terms(evidence: Evidence, fusion: Instruction, available: set[Buffer]) -> list[Buffer]:
    """Gives the computed operands that the fusion is the last to read. One may lie in the buffer of a later output."""
    step = evidence.schedule.step(fusion)
    dying = [buffer for buffer in evidence.flow.inputs[step] if _is_computed_for(buffer, step)]
    terms = comparable(buffer for buffer in dying if buffer in available or not buffer.is_temporary)
    own = available.intersection(terms)
    # Looking inside a fusion is slow, so one with few operands is opened only if they matter at the peak.
    return terms if own and (len(terms) >= _MANY_OPERANDS or evidence.is_notable(own)) else []


def _is_computed_for(buffer: Buffer, step: int) -> bool:
    if buffer.uses[-1] != step or buffer.end > step + 1:
        return False
    return buffer.instruction is not None and buffer.instruction.opcode not in ("parameter", "constant")


def _parts(evidence: Evidence, fusion: Instruction, term: Buffer) -> int:
    return max(evidence.merged_parts(term, fusion), 1)


def _term_count(evidence: Evidence, fusion: Instruction, terms: list[Buffer]) -> int:
    return sum(_parts(evidence, fusion, term) for term in terms)


def _combining_ops(evidence: Evidence, fusion: Instruction, terms: list[Buffer]) -> list[Instruction]:
    """Gives the two-operand ops that fold many terms together, or none if eager code needs the terms at once too."""
    count = _term_count(evidence, fusion, terms)
    are_made_at_once = count == len(terms) and len({term.start for term in terms}) == 1
    if count < _MANY_OPERANDS or are_made_at_once:
        return []
    if fusion.opcode == "custom-call":
        # oneDNN folds elementwise ops into a matmul, and the call takes the name of the last of them.
        return [fusion] if evidence.framework.kind(fusion.op_name) is Kind.COMBINE else []
    ops = evidence.schedule.fused(fusion)
    combining = [op for op in ops if op.opcode in _COMBINING]
    names = {plain_op_name(op.op_name) for op in combining}
    are_one_sum = len(combining) > 1 and len(names) == 1 and evidence.framework.kind(names.pop()) is Kind.SUM_OF_MANY
    are_stacked = any(op.opcode == "concatenate" and len(op.operands) > count / 2 for op in ops)
    if not combining or are_stacked or are_one_sum:
        return []
    folding = [op for op in combining if op.opcode == combining[-1].opcode]
    return folding if len(folding) >= count - 1 else combining


def _suspect(evidence: Evidence, source: Source | None, group: Group) -> Suspect:
    def describe(held: dict[Buffer, int]) -> str:
        widest = max(_term_count(evidence, fusion, terms) for fusion, terms in group)
        return (
            f"XLA fused a chain of ops into one kernel that needs {widest} terms at once, so each term waits for "
            f"the last ({inventory(held)}). Op by op, each term is consumed as soon as it is made."
        )

    return Suspect(
        [buffer for buffer in buffers_of(group) if buffer.is_temporary],
        [fusion for fusion, _ in group],
        describe,
        _BARRIER,
        lambda: [span for fusion, terms in group for span in _one_at_a_time(evidence, fusion, terms)],
        [source],
    )


def _one_at_a_time(evidence: Evidence, fusion: Instruction, terms: list[Buffer]) -> list[Span]:
    """Each term lives until the next is made, beside one running result."""
    ordered = sorted(terms, key=lambda term: term.start)
    sizes = {term: term.size_bytes // _parts(evidence, fusion, term) for term in terms}
    edits = [(ordered[min(1, len(ordered) - 1)].start, evidence.schedule.step(fusion), max(sizes.values()))]
    for term, following in zip(ordered, [*ordered[1:], None], strict=True):
        if term.is_temporary:
            edits += release(evidence.timeline, term)
            edits.append((term.start, following.start - 1 if following else term.end, sizes[term]))
    return edits


_MANUAL = """\
A running sum in a Python loop needs all its terms at once, because XLA fuses the additions into one kernel.

A loop fixes it in every version. A barrier after each term, `total, x = lax.optimization_barrier((total, x))`, does on
a GPU and on CPU from JAX 0.12; it must take the shared input too. In training, a loop that is not checkpointed can
need more than before.

```python
# JAX
def example(fixed):
    def step(x, ws):
        if fixed:
            return lax.scan(lambda total, w: (total + jnp.tanh(x @ w), None), jnp.zeros_like(x), jnp.stack(ws))[0]
        total = jnp.zeros_like(x)
        for w in ws:
            total = total + jnp.tanh(x @ w)
        return total

    return step, data(8192, 256), [data(256, 256) * k for k in range(12)]
```

TensorFlow's barrier has no gradient, and TensorFlow 2.13 removes it on CPU. Use `tf.while_loop` there.

```python
# TensorFlow
def example(fixed):
    def step(x, ws):
        total = tf.zeros_like(x)
        for w in ws:
            total = total + tf.tanh(x @ w)
            if fixed:
                total, x = optimization_barrier(total, x)
        return total

    return step, data(8192, 256), [data(256, 256) * k for k in range(12)]
```
"""

CAUSE = Cause(
    id="fusion_fan_in",
    title="A fusion needs all its terms at once",
    detect=_detect,
    remedies=(_BARRIER,),
    trials=(Trial.NO_FUSION,),
    blames_construct=True,
    is_compilers_doing=True,
    manual=_MANUAL,
)
