"""Describes each edit in words, and as the user would write it with TensorFlow's public functions."""

from __future__ import annotations

from collections.abc import Sequence

from hloscope.causes.edits import kinds_against
from hloscope.causes.record import Suspect
from hloscope.fixes.search import Change
from hloscope.fixes.tensorflow.sites import Site
from hloscope.fixes.two_levels import KEEP_THE_PLAN
from hloscope.frameworks.base import TENSORFLOW
from hloscope.frameworks.libraries import KERAS, KERAS_2

_READ = """\
# Read before the loop, and use `weights` in its body.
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
_READ_IN_KERAS = "hloscope.recompute(layer, runs=[])  # the layer that holds the loop only reads its weights once\n"
_CELL = _READ_IN_KERAS + "hloscope.recompute(layer.cell)\n"
_FOR_LIBRARY = {
    KERAS: {
        "recompute_cond": "hloscope.recompute(layer)  # the layer that holds the conditional, or each that it calls",
        "read_once": _READ_IN_KERAS,
        "recompute_loop": _CELL,
        "recompute_loop_groups": _CELL + "# Only shrink runs a layer's own loop in groups.",
    },
    KERAS_2: dict.fromkeys(("read_once", "recompute_loop", "recompute_loop_groups"), KEEP_THE_PLAN),
}


def change_for(kind: str, sites: Sequence[Site], suspects: Sequence[Suspect] = ()) -> Change:
    """The code is for the same library as the remedy of the first suspect that this kind of edit answers."""
    summary, code = _WORDS[kind]
    if suspect := next((s for s in suspects if kind in kinds_against(s.cause, TENSORFLOW)), None):
        key = suspect.remedy.key_for(TENSORFLOW, suspect.library) or ""
        code = _FOR_LIBRARY.get(key.partition("/")[0], {}).get(kind, code)
    what = f"the {sites[0]}" if len(sites) == 1 else f"the {sites[0].kind.value}s on {len(sites)} lines"
    sources = tuple(site.source for site in sites if site.source)
    return Change(kind, summary.format(what), sources, code.rstrip(), edit_count=len(sites))
