"""The coloured bands of the report's timeline, by finding and by role."""

from __future__ import annotations

from itertools import pairwise

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.model.roles import Role
from hloscope.render import words
from hloscope.render.palette import KIND_COLORS, ROLE_COLORS, finding_color
from hloscope.render.report.tables import Json


def bands_data(explanation: Explanation) -> Json:
    causes = [finding.cause for finding in explanation.findings]
    by_cause, by_role = [], []
    for name, live in peak.bands(explanation).items():
        if name in causes:
            at = causes.index(name)
            by_cause.append(_band(live, label=f"{at + 1}. {name}", color=finding_color(at), finding=at))
        else:
            label = ("other " if causes and name == "temporary" else "") + words.KIND_TITLES[name]
            by_cause.append(_band(live, label=label, color=KIND_COLORS[name], kind=name))
    roles = peak.split_timeline(explanation.timeline, Role, explanation.roles.of) if explanation.roles else {}
    # What changes least goes to the bottom, where it does not ride on the others' slopes.
    for role, live in sorted(roles.items(), key=lambda band: max(band[1]) - min(band[1])):
        by_role.append(
            _band(live, label=words.ROLE_TITLES[role], color=ROLE_COLORS[role], role=words.ROLE_TITLES[role])
        )
    return {"cause": by_cause, "role": by_role}


def _band(live: list[int], **look: object) -> Json:
    """Most steps change nothing in a band, so its changes take far less room than its bytes."""
    return look | {"changes": [after - before for before, after in pairwise([0, *live])]}
