"""An array that the function captured is baked into the program."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.causes.evidence import Evidence, inventory
from hloscope.causes.record import Cause, Remedy, Suspect
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.memory.flow import Buffer

_PASS_IN = Remedy(
    None,
    {
        JAX: "Pass the array as an argument instead of closing over it.",
        TENSORFLOW: "Pass the tensor as an argument, or keep it in a tf.Variable, instead of closing over it.",
    },
)


def _detect(evidence: Evidence, free: list[Buffer]) -> Iterator[Suspect]:
    constants = [b for b in evidence.timeline.residents if b.allocation.kind == "constant" and b.value.shape.dimensions]
    if estimate := evidence.eager.estimate:  # XLA also folds constants of its own, which the user cannot pass in
        constants = [b for b in constants if b.value.shape.logical_bytes in estimate.constant_sizes]
    if constants:
        yield Suspect(
            constants,
            evidence.attribution.producers(constants),
            lambda held: (
                f"An array that the function captured is baked into the program ({inventory(held)}). Each compilation "
                "holds a copy, beside the original. As an argument it takes the same bytes here, but only once."
            ),
            _PASS_IN,
            list,
        )


_MANUAL = """\
An array that the function closes over is baked into the program, and held again for each compilation. Passing it in
moves its bytes from constants to arguments; one program's total stays the same.

```python
# JAX, up to 0.11
def example(fixed):
    table = data(8192, 256)
    if fixed:
        return lambda ids, table: table[ids].sum(1), np.arange(64), table
    return lambda ids: jnp.asarray(table)[ids].sum(1), np.arange(64)
```

```python
# TensorFlow
def example(fixed):
    table = data(8192, 256).numpy()
    if fixed:
        return lambda ids, table: tf.gather(table, ids), tf.range(64), table
    return lambda ids: tf.gather(table, ids), tf.range(64)
```
"""

CAUSE = Cause(
    id="large_constant",
    title="A captured array is baked in",
    detect=_detect,
    remedies=(_PASS_IN,),
    manual=_MANUAL,
    reads_eager=True,
)
