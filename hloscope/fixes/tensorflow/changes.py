"""Describes each edit in words, and as the user would write it with TensorFlow's public functions."""

from __future__ import annotations

from collections.abc import Sequence

from hloscope.fixes.search import Change
from hloscope.fixes.tensorflow.sites import Site

_READ = """\
# Read before the loop, and use `weights` in its body. A Keras layer takes them through `layer.stateless_call`.
weights = [tf.convert_to_tensor(variable) for variable in variables]
"""
_CONDITIONAL = """\
@tf.recompute_grad
def block(x):  # pass every tensor that needs a gradient, and compute `pred` outside
    return tf.cond(pred, lambda: true_fn(x), lambda: false_fn(x))  # or the `if`


x = block(x)
"""
_BODY = """\
trip = tf.recompute_grad(body)  # body(x, *weights) -> x, with no variable inside
_, x = tf.while_loop(cond, lambda i, x: (i + 1, trip(x, *weights)), (0, x), maximum_iterations=bound)
"""
_GROUPS = """\
trip = tf.recompute_grad(body)  # body(x, *weights) -> x, with no variable inside
size = int(bound**0.5) + 1


def run_group(i, x):
    @tf.recompute_grad
    def group(x, *weights):
        more = lambda j, x: (j < bound) & cond(j, x)
        j, x = tf.while_loop(more, lambda j, x: (j + 1, trip(x, *weights)), (i, x), maximum_iterations=size)
        return tf.cast(j, tf.float32), x  # tf.recompute_grad returns only floats

    j, x = group(x, *weights)
    return tf.cast(j, tf.int32), x


_, x = tf.while_loop(cond, run_group, (0, x), maximum_iterations=size)
"""
# Each kind of edit has a summary, and code.
_WORDS = {
    "recompute_cond": ("Recompute {} in the backward pass", _CONDITIONAL),
    "read_once": ("Read variables once, before {}", _READ),
    "recompute_loop": ("Recompute each trip of {} in the backward pass", _READ + _BODY),
    "recompute_loop_groups": (
        "Keep the state of {} once for each group of trips, and recompute the group",
        _READ + _GROUPS,
    ),
}


def change_for(kind: str, sites: Sequence[Site]) -> Change:
    summary, code = _WORDS[kind]
    what = f"the {sites[0]}" if len(sites) == 1 else f"the {sites[0].kind.value}s on {len(sites)} lines"
    sources = tuple(site.source for site in sites if site.source)
    return Change(kind, summary.format(what), sources, code.rstrip(), edit_count=len(sites))
