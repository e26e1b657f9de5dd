"""Lists every cause in the order in which they claim buffers: the user's construct before the compiler's mechanism.

To add a cause:

1. Write `known/ID.py`, ending in a `Cause`: title, detector, remedies and manual entry. `fit`'s levers, the rows of
   `trials` and every output follow from it. `edits.py` says which edits of `shrink` answer it, and `reads_eager` that
   the detector asks about the eager side. `workspace.py` is a short example.
2. List it here, before the causes that it should take buffers from.
3. Add a case and a near miss to `tests/causes/test_causes.py`. The tests run the manual entry's example too.
4. Write the manual's page again: `python -m hloscope.causes.manual > docs/problems.md`.
"""

from __future__ import annotations

from collections.abc import Mapping

from hloscope.causes.known import (
    donation_defeated,
    dynamic_bound,
    early_schedule,
    fragmentation,
    fusion_fan_in,
    fusion_fan_out,
    gathered,
    large_constant,
    large_intermediate,
    merged_recompute,
    missing_donation,
    padding,
    recompiled,
    replicated,
    saved_activations,
    workspace,
)
from hloscope.causes.known.conditionals import cond_as_select, cond_passthrough, cond_reserved_branch, cond_residuals
from hloscope.causes.known.loops import loop_copy, loop_residuals, sequential_loop, stacked_output, stacked_weights
from hloscope.causes.record import Cause, Trial

_IN_ORDER = (
    cond_residuals.CAUSE,
    cond_as_select.CAUSE,
    cond_passthrough.CAUSE,
    cond_reserved_branch.CAUSE,
    stacked_weights.CAUSE,
    loop_residuals.CAUSE,
    loop_copy.CAUSE,
    donation_defeated.CAUSE,
    dynamic_bound.CAUSE,
    padding.CAUSE,
    gathered.CAUSE,
    replicated.CAUSE,
    workspace.CAUSE,
    merged_recompute.CAUSE,
    saved_activations.CAUSE,
    fusion_fan_in.CAUSE,
    fusion_fan_out.CAUSE,
    early_schedule.CAUSE,
    stacked_output.CAUSE,
    missing_donation.CAUSE,
    large_intermediate.CAUSE,
    large_constant.CAUSE,
    fragmentation.CAUSE,
    sequential_loop.CAUSE,
    recompiled.CAUSE,
)
CAUSES: Mapping[str, Cause] = {cause.id: cause for cause in _IN_ORDER}


def causes_helped_by(trial: Trial) -> tuple[str, ...]:
    return tuple(cause.id for cause in _IN_ORDER if trial in cause.trials)
