"""The edits of a TensorFlow plan: how each names its site, and which level it gives that site.

A site is all the loops, or all the conditionals, that start on one line. A plan names it by the function, a digest of
the line's text, and an ordinal among the function's lines that read the same. None of these changes when lines move.
"""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Sequence

from hloscope.fixes.plan import PlanError, PlannedEdit, line_digest
from hloscope.fixes.tensorflow.effects import is_random
from hloscope.fixes.tensorflow.sites import ControlFlow, Kind, Level, Site

EDITS = {
    "read_once": (Kind.LOOP, Level.READ_OUTSIDE),
    "recompute_cond": (Kind.CONDITIONAL, Level.RECOMPUTED),
    "recompute_loop": (Kind.LOOP, Level.RECOMPUTED),
    "recompute_loop_groups": (Kind.LOOP, Level.IN_GROUPS),
}
"""Each kind of edit applies to one kind of site, and raises it to a level."""


class Sites:
    """Translates between the edits of a plan and the lines of one trace."""

    def __init__(self, traced: Sequence[ControlFlow]) -> None:
        self._traced = traced
        self._labels: dict[Site, dict[str, object]] = {}
        counts: Counter[tuple[Kind, str, str]] = Counter()
        for flow in traced:
            if flow.site not in self._labels:
                kind, source = flow.site
                digest = line_digest(linecache.getline(source.file, source.line) if source else "")
                key = kind, flow.function, digest
                self._labels[flow.site] = {"function": flow.function, "line": digest, "ordinal": counts[key]}
                counts[key] += 1

    def open_to(self, kind: str) -> list[Site]:
        """Lists the sites at which an edit of this kind can be made."""
        return [site for site in self._labels if site.kind is EDITS[kind][0] and not self._objection(site, kind)]

    def edit(self, kind: str, site: Site) -> PlannedEdit:
        return PlannedEdit(kind, self._labels[site])

    def site_of(self, edit: PlannedEdit) -> Site:
        """Finds the edit's site. Raises `PlanError` if there is none, or if the edit cannot be made there."""
        if edit.kind not in EDITS:
            raise edit.damaged(f"is unknown, since a TensorFlow function takes only {', '.join(EDITS)}")
        if set(edit.site) != {"function", "line", "ordinal"} or edit.parameters:
            raise edit.damaged("needs a site with the fields function, line and ordinal, and takes no parameters")
        for site in self._labels:
            if site.kind is EDITS[edit.kind][0] and self.edit(edit.kind, site) == edit:
                if objection := self._objection(site, edit.kind):
                    raise PlanError(f"the plan's edit {edit.kind!r} cannot be made. {objection}")
                return site
        raise edit.without_site()

    def levels(self, edits: Sequence[PlannedEdit]) -> dict[Site, Level]:
        """Gives each site the highest level that an edit asks for, since that includes the lower ones."""
        found: dict[Site, Level] = {}
        for edit in edits:
            site = self.site_of(edit)
            found[site] = max(EDITS[edit.kind][1], found.get(site, Level.AS_IT_IS))
        return found

    def _objection(self, site: Site, kind: str) -> str | None:
        level, on_line = EDITS[kind][1], [flow for flow in self._traced if flow.site == site]
        differentiated = [flow for flow in on_line if flow.is_differentiated]
        if not differentiated:
            return f"No gradient is taken through the {site}."
        if level is Level.READ_OUTSIDE:
            is_of_use = any(flow.reads_variables for flow in differentiated)
            return None if is_of_use else f"The {site} has no variable that can be read before it."
        if level is Level.RECOMPUTED:
            return why_not_recomputed(differentiated[0]) if all(flow.side_effects for flow in differentiated) else None
        # Grouping changes every loop of the line before its body is traced, so all of them must allow it.
        if not all(flow.is_bounded for flow in on_line):
            return f"The {site} has no maximum_iterations, which groups need."
        return next((why_not_recomputed(flow) for flow in on_line if flow.side_effects), None)


def why_not_recomputed(flow: ControlFlow) -> str:
    start, effects = f"The {flow.site} is not recomputed", ", ".join(flow.side_effects)
    if any(map(is_random, flow.side_effects)):
        return (
            f"{start}: it draws random numbers ({effects}), and would draw others in the backward pass. Draw a seed "
            "outside it, and use a stateless op inside, such as tf.nn.experimental.stateless_dropout."
        )
    if any("Variable" in effect or effect.startswith(("Resource", "Rng")) for effect in flow.side_effects):
        return (
            f"{start}: it writes a variable ({effects}), and would write it twice. Keras's Dropout does that to its "
            "seed, and BatchNormalization to its statistics. Move the write out of it."
        )
    return f"{start}: it has a side effect ({effects}), which would happen twice. Move that out of it."
