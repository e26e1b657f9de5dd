"""The coloured bands of the report's timeline, by finding and by role."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise

from hloscope.analysis import peak
from hloscope.analysis.explanation import Explanation
from hloscope.render import words
from hloscope.render.palette import KIND_COLORS, ROLE_COLORS, finding_color
from hloscope.render.report.tables import Json

_Band = tuple[Json, list[int]]
"""How it looks and what it holds, and its live bytes at each step."""


def bands_data(explanation: Explanation) -> Json:
    return {"cause": _stacked(_by_cause(explanation)), "role": _stacked(_by_role(explanation))}


def _by_cause(explanation: Explanation) -> Iterator[_Band]:
    causes = [finding.cause for finding in explanation.findings]
    for name, live in peak.bands(explanation).items():
        if name in causes:
            at = causes.index(name)
            yield {"label": f"{at + 1}. {name}", "color": finding_color(at), "finding": at}, live
        else:
            label = ("other " if causes and name == "temporary" else "") + words.KIND_TITLES[name]
            yield {"label": label, "color": KIND_COLORS[name], "kind": name}, live


def _by_role(explanation: Explanation) -> Iterator[_Band]:
    bands = peak.role_bands(explanation.timeline, explanation.roles) if explanation.roles else {}
    # What changes least goes to the bottom, where it does not ride on the others' slopes.
    for role, live in sorted(bands.items(), key=lambda band: max(band[1]) - min(band[1])):
        title = words.ROLE_TITLES[role]
        yield {"label": title, "color": ROLE_COLORS[role], "role": title}, live


def _stacked(bands: Iterable[_Band]) -> list[Json]:
    """From the bottom up. Most steps change nothing in a band, so its changes take far less room than its bytes."""
    return [band | {"changes": [after - before for before, after in pairwise([0, *live])]} for band, live in bands]
