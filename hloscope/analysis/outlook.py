"""Sums up the findings: whether a remedy is worth the trouble, and what they leave unexplained."""

from __future__ import annotations

from collections.abc import Iterable

from hloscope.analysis.explanation import Explanation
from hloscope.model.findings import Finding
from hloscope.model.roles import Role

MODEL_STATE = (Role.WEIGHTS, Role.OPTIMIZER_STATE, Role.GRADIENTS)
PASSING = (Role.ACTIVATIONS, Role.SCRATCH, Role.COMMUNICATION)
_MUCH = 0.1
"""A saving below this share of the allocated bytes is within the error of predicting it."""
_MOSTLY = 0.6
"""If something is this share of the need, even removing all the rest would not halve it."""
_MUCH_EXCESS = 0.5
"""Findings are matched to eager values only roughly, so less than this share of the gap may always be left."""


def good_findings(explanation: Explanation) -> list[Finding]:
    """Gives the findings whose remedy saves much."""
    return [f for f in explanation.findings if f.saving_bytes >= _MUCH * (explanation.allocated_bytes or 0)]


def has_a_good_remedy(explanation: Explanation) -> bool:
    return bool(good_findings(explanation))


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
