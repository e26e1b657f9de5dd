"""The remedy for each cause, by framework. Each is run by the examples in docs/problems.md."""

from __future__ import annotations

from hloscope.model.names import JAX, TENSORFLOW

_TF_RANDOM = (
    "Checkpointing a random op such as Dropout silently corrupts the gradients: draw the seed outside, and use a "
    "stateless op (tf.nn.experimental.stateless_dropout) inside."
)
_TF_BARRIER = "tensorflow.compiler.tf2xla.python.xla.optimization_barrier"
_JAX_CPU_BARRIER = (
    " On CPU, JAX up to 0.10 removes barriers early unless XLA_FLAGS has --xla_disable_hlo_passes=cse_barrier_expander."
)

# cause or cause/variant: (JAX, TensorFlow)
_REMEDIES: dict[str, tuple[str, str]] = {
    "cond_residuals": (
        "Checkpoint the heavy branch: lax.cond(pred, jax.checkpoint(heavy), light, ...). The backward pass then "
        "recomputes these values, for one conditional at a time.",
        "Put tf.recompute_grad (or keras.remat) around the whole tf.cond, and draw the predicate outside it. Inside a "
        "branch it fails as soon as the branch reads a variable. " + _TF_RANDOM,
    ),
    "cond_reserved_branch": (
        "Work through that branch in chunks with lax.map (the saving assumes 16). Or decide in Python and jit each "
        "branch apart, so that only the calls that take it pay for it.",
        "Work through that branch in chunks with tf.map_fn (the saving assumes 16). Or decide in Python and compile "
        "each branch as its own tf.function, so that only the calls that take it pay for it.",
    ),
    "cond_passthrough": (
        "Select instead of branching: jax.tree.map(lambda a, b: jnp.where(pred, a, b), updated, unchanged). Both sides "
        "are then computed, so this suits cheap updates.",
        "Select instead of branching: tf.where(pred, updated, unchanged) for each tensor. Both sides are then "
        "computed, so this suits cheap updates.",
    ),
    "cond_as_select": (
        "Replace vmap with lax.map, which keeps the conditional and runs one example at a time. If the predicate is "
        "the same for all examples, pass it unbatched (in_axes=None) instead.",
        "Run one example at a time with tf.map_fn, which keeps the conditional.",
    ),
    "fusion_fan_in": (
        "After each term, pass the running result and the shared input through a barrier: total, x = "
        "lax.optimization_barrier((total, x)). Or lax.scan over stacked weights; in training, checkpoint its body, "
        "or it can need more.",
        "Accumulate in a tf.while_loop over stacked weights. In training, give it maximum_iterations and wrap its body "
        "in tf.recompute_grad, with the weights passed as tensors. Without gradients, on TF 2.22, a barrier after each "
        f"term works too: total, x = {_TF_BARRIER}(total, x).",
    ),
    "fusion_fan_out": (
        "After each use, pass its result and the shared input through a barrier: results, x = "
        "lax.optimization_barrier((results, x)). Or turn the pass off: "
        "XLA_FLAGS=--xla_disable_hlo_passes=multi_output_fusion.",
        "Turn off the pass that merges them: XLA_FLAGS=--xla_disable_hlo_passes=multi_output_fusion. (This was tried "
        "on the same GPU compiler through JAX, not through TensorFlow.)",
    ),
}


def remedy_for(cause: str, framework: str | None, *, variant: str = "", backend: str | None = None) -> str:
    for_jax, for_tensorflow = _REMEDIES.get(f"{cause}/{variant}") or _REMEDIES[cause]
    if backend == "cpu" and "optimization_barrier" in for_jax:
        for_jax += _JAX_CPU_BARRIER
    if variant == "random":
        for_tensorflow = for_tensorflow.replace(_TF_RANDOM, f"WARNING: this code draws random numbers. {_TF_RANDOM}")
    if framework == JAX or for_jax == for_tensorflow:
        return for_jax
    return for_tensorflow if framework == TENSORFLOW else f"In JAX: {for_jax} In TensorFlow: {for_tensorflow}"
