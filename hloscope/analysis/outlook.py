"""Sums up the findings: whether a remedy is worth the trouble, and what they leave unexplained."""

from __future__ import annotations

from collections.abc import Iterable

from hloscope.analysis.explanation import Explanation
from hloscope.causes.record import Suspect
from hloscope.memory.flow import Buffer
from hloscope.memory.replay import saving
from hloscope.model.roles import Role

MODEL_STATE = (Role.WEIGHTS, Role.OPTIMIZER_STATE, Role.GRADIENTS)
_MUCH = 0.1
"""A saving below this share of the allocated bytes is within the error of predicting it."""
_MOSTLY = 0.6
"""If something is this share of the need, even removing all the rest would not halve it."""
_MUCH_EXCESS = 0.5
"""Findings are matched to eager values only roughly, so less than this share of the gap may always be left."""


def has_a_good_remedy(explanation: Explanation) -> bool:
    return any(finding.saving_bytes >= _MUCH * (explanation.allocated_bytes or 0) for finding in explanation.findings)


def joint_saving_bytes(explanation: Explanation, suspects: Iterable[Suspect]) -> int:
    """Predicts what these remedies save together, or gives 0 if that is little. Each may free another step's memory."""
    saved_bytes = saving(explanation.timeline, [span for suspect in suspects for span in suspect.edit()])
    return saved_bytes if saved_bytes >= _MUCH * explanation.timeline.allocated_bytes else 0


def unexplained(explanation: Explanation) -> dict[Buffer, int]:
    """Gives the temporaries at the peak that no finding holds, apart from gradients and library workspace."""
    owners, roles = explanation.diagnosis.owners, explanation.roles
    return {
        buffer: size_bytes
        for buffer, size_bytes in explanation.timeline.at_peak.items()
        if buffer.is_temporary and buffer not in owners and not buffer.is_workspace
        if roles and roles.of(buffer) is not Role.GRADIENTS
    }


def share_if_mostly(explanation: Explanation, roles: Iterable[Role]) -> float | None:
    """Gives the roles' share of the allocated bytes, if that is most of them."""
    if explanation.roles is None or not explanation.allocated_bytes:
        return None
    share = sum(explanation.roles.at_peak[role] for role in roles) / explanation.allocated_bytes
    return share if share >= _MOSTLY else None


def unexplained_excess_bytes(explanation: Explanation) -> int:
    """Gives the excess over eager mode that no finding accounts for, if compiling is to blame and it is large."""
    if not explanation.is_inflated or explanation.eager is None or explanation.unestimated_padding_bytes:
        return 0
    eager = explanation.eager.summary
    compared_bytes = eager.worst_peak_bytes if explanation.verdict == "inflated" else eager.peak_bytes
    gap_bytes = (explanation.allocated_bytes or 0) - compared_bytes
    unexplained_bytes = gap_bytes - sum(finding.excess_bytes or 0 for finding in explanation.findings)
    return unexplained_bytes if unexplained_bytes >= _MUCH_EXCESS * gap_bytes else 0
