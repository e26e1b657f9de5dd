"""This is the one table of which edits of `shrink` answer which cause. Searches and advice both read it."""

from __future__ import annotations

from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.libraries import KERAS

_CAUSES_OF_KIND = {
    JAX: {
        "recompute_branches": ("cond_residuals",),
        "recompute_scan": ("loop_residuals", "stacked_weights"),
        "recompute_blocks": ("saved_activations",),
        "recompute_values": ("saved_activations",),
        "fused_attention": ("saved_activations", "large_intermediate"),
        "chunk": ("large_intermediate", "cond_reserved_branch", "cond_as_select", "stacked_output", "workspace"),
        "microbatch": ("large_intermediate",),
        "fence": ("fusion_fan_in", "fusion_fan_out", "early_schedule", "merged_recompute"),
    },
    KERAS: {
        "read_once": ("stacked_weights",),
        "recompute_steps": ("loop_residuals", "stacked_weights"),
        "recompute": ("saved_activations", "cond_residuals", "loop_residuals"),
    },
    TENSORFLOW: {
        "read_once": ("stacked_weights", "loop_residuals"),
        "recompute_cond": ("cond_residuals",),
        "recompute_loop": ("loop_residuals", "stacked_weights"),
        "recompute_loop_groups": ("loop_residuals", "stacked_weights"),
    },
}
PROGRAM_KINDS = frozenset((*_CAUSES_OF_KIND[JAX], "compiler_option"))
"""These edit the differentiated program, so Keras and TensorFlow get them too, after their own."""


def kinds_against(cause: str, subject: str) -> list[str]:
    """Gives the kinds of edit for a cause, where `subject` is "jax", "keras" or "tensorflow"."""
    return [kind for kind, causes in _CAUSES_OF_KIND.get(subject, {}).items() if cause in causes]
