"""The manual of the causes: one entry by itself, and docs/problems.md, which has them all.

python -m hloscope.causes.manual > docs/problems.md
"""

from __future__ import annotations

from hloscope.causes.catalog import CAUSES
from hloscope.causes.record import Cause

_INTRODUCTION = """\
# Known problems

Each section has the symptom, a program that shows it, and the fix: `fixed=True` in the same program. The tests run
every example, and check that hloscope names the cause, that the fix lowers the allocated bytes,
and that results and gradients stay the same. Those that need a GPU are planned for one. For a TPU's they check only
the results. On CPU they keep barriers, with the flag below.
[Measured figures](method.md#remedies) are with the method.
`hloscope help CAUSE` prints one section, with its preamble.
"""
_TO_TRY = "To try one, run the preamble and the example, then `hloscope.analyze(*example(fixed=False))`.\n"
_FOR_JAX = """\
```python
# JAX preamble
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def data(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32") / 16


def heavy(x, w):
    for _ in range(3):
        x = jnp.sin(x @ w)
    return x
```

On CPU, JAX up to 0.10 drops optimization barriers, also those of `jax.checkpoint` outside a loop or a branch, unless
`XLA_FLAGS` has `--xla_disable_hlo_passes=cse_barrier_expander`.
"""
_FOR_TENSORFLOW = """\
```python
# TensorFlow preamble
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import optimization_barrier


def data(*shape):
    return tf.constant(np.random.default_rng(sum(shape)).normal(size=shape).astype("float32") / 16)


def heavy(x, w):
    for _ in range(3):
        x = tf.sin(x @ w)
    return x


def grad(loss):
    def step(ws, *rest):
        with tf.GradientTape() as tape:
            tape.watch(ws)
            value = loss(ws, *rest)
        return tape.gradient(value, ws)

    return step
```

**In TensorFlow, never checkpoint a random op.** `tf.recompute_grad` and `keras.remat` draw new numbers in the backward
pass, so around `Dropout` the loss is right and the gradients are silently wrong. Draw the seed outside, and use
`tf.nn.experimental.stateless_dropout` inside. Leave `BatchNormalization` outside, or it updates its statistics twice.
A remedy starts with these steps where its code needs them. For a Keras 3 layer it names `hloscope.recompute` instead,
which is exact as it is. So is `shrink`.
"""
_PREAMBLES = {"```python\n# JAX": _FOR_JAX, "```python\n# TensorFlow": _FOR_TENSORFLOW}
"""The keys are how an example for each framework starts."""


def entry(cause: Cause) -> str:
    """Gives Markdown that stands alone: the cause's section, and the preambles that its examples need."""
    preambles = [preamble for start, preamble in _PREAMBLES.items() if start in cause.manual]
    if not preambles:
        return cause.manual
    return "\n".join([cause.manual, f"In each example, `fixed=True` applies the remedy.\n{_TO_TRY}", *preambles])


def problems_page() -> str:
    sections = (f"## {cause.id}\n\n{cause.manual}" for cause in CAUSES.values())
    return "\n".join([_INTRODUCTION, _TO_TRY, _FOR_JAX, _FOR_TENSORFLOW, *sections])


if __name__ == "__main__":
    print(problems_page(), end="")
