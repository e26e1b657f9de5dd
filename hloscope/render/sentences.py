"""Every kind of output uses these words for an explanation, a finding or a diff."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import TYPE_CHECKING

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.footprint import Footprint
from hloscope.model.findings import Finding
from hloscope.model.units import counted, format_bytes, format_change
from hloscope.render.words import KIND_TITLES, listed, printable, space_name, times_shape

if TYPE_CHECKING:
    from hloscope.analysis.diff import Change, Difference

_STEPS_SHOWN = 5  # more would push the findings off the first screen
_BRANCHES_SHOWN = 4  # what fits on a line


def basis(explanation: Explanation) -> str:
    """Says where the compiled figures come from."""
    target = explanation.record.target
    return f"planned for {printable(target)}" if target else "read from the dump"


def eager_basis(explanation: Explanation) -> str:
    """Says where the eager figures come from."""
    kind = explanation.eager.kind if explanation.eager else ""
    return f"{kind}, without padding" if explanation.unestimated_padding_bytes else kind


def side_path(side: Explanation) -> str:
    """Gives the path that tells one side of a diff from the other."""
    return printable(os.path.dirname(side.dump.path) or side.dump.path)


def moved(change: Change) -> str:
    """Says why a cause's change is not the difference between its two findings."""
    size_bytes = change.relabelled_bytes
    if not size_bytes:
        return ""
    where = "were at A's peak already" if size_bytes > 0 else "are still at B's peak"
    return f"{format_bytes(abs(size_bytes))} of it {where}, outside this finding."


def diff_headline(difference: Difference) -> str:
    sides = {"A": difference.before, "B": difference.after}
    planned = [f" {name} is {basis(side)}." for name, side in sides.items() if side.record.target]
    doubts = [f" {name}: {doubt}" for name, side in sides.items() if (doubt := side.doubt_about_run)]
    old, new = (side.timeline.allocated_bytes for side in sides.values())
    if old == new:
        total = f"{'No change in total' if difference.changes else 'No change'}: both allocate {format_bytes(old)}."
    else:
        change = format_change(new - old) + (f", {new / old - 1:+.0%}" if old else "")
        total = f"B allocates {format_bytes(new)} where A allocates {format_bytes(old)} ({change})."
    return "".join([total, *planned, *doubts])


def measured_steps(explanation: Explanation) -> list[str]:
    """Lists the first few distinct measured steps, each with the branches that ran in it."""
    lines: Counter[str] = Counter()
    for step in explanation.eager.steps if explanation.eager else ():
        taken = Counter(re.sub(r" at .*[/\\]", " at ", branch) for branch in step.branches)
        branches = [times_shape(count, printable(branch, 80)) for branch, count in taken.most_common()]
        text = format_bytes(step.peak_bytes)
        if step.out_of_memory:
            text = f"out of memory after {text}"
        if branches:
            text += f" ({listed(branches, _BRANCHES_SHOWN)})"
        lines[text] += 1
    return [f"{counted(count, 'step')}: {text}" for text, count in lines.items()][:_STEPS_SHOWN]


def footprint_rows(footprint: Footprint) -> list[tuple[int, str]]:
    """Gives rows of bytes and words that add up to the driver's figure."""
    others = " (and any other process on the card)" if footprint.is_whole_card else ""
    unused = "the pool's unused part" if footprint.unused_bytes >= 0 else "what the pool lacks, or must still grow by"
    if footprint.context_bytes is None:
        rows = [(footprint.unused_bytes, f"context, libraries and {unused}{others}")]
    else:
        rows = [(footprint.context_bytes, f"context and libraries{others}"), (footprint.unused_bytes, unused)]
    plan = f"this program's plan, of which {format_bytes(footprint.workspace_bytes)} is library workspace"
    return [*rows, (footprint.other_arrays_bytes, "other live arrays"), (footprint.plan_bytes, plan)]


def footprint_advice(footprint: Footprint) -> str:
    if footprint.unused_bytes < 0:
        return f"To give the job enough: {footprint.setting}"
    advice = f"To leave the rest of the card to others: {footprint.setting}"
    if footprint.is_preallocated:
        return f"Preallocation explains most of it: the pool is taken at start-up, whatever the program needs. {advice}"
    return advice


def excess(finding: Finding) -> str:
    if finding.excess_bytes is None:
        return ""
    return f"+{format_bytes(finding.excess_bytes)} over eager" if finding.excess_bytes else "no excess over eager"


def figures(finding: Finding) -> str:
    if not finding.bytes:
        return ""
    saves = f"the remedy saves about {format_bytes(finding.saving_bytes)} (predicted)"
    saves = saves if finding.saving_bytes else "the remedy alone does not lower this program's peak"
    return ", ".join(filter(None, [f"holds {format_bytes(finding.bytes)}", excess(finding), saves]))


def module_line(explanation: Explanation) -> str:
    setting = ", ".join(filter(None, [explanation.framework.name, explanation.dump.backend]))
    return explanation.title + (f" ({setting})" if setting else "")


def split(explanation: Explanation) -> str:
    assignment, peak_bytes = explanation.dump.assignment, explanation.peak_bytes
    kinds = assignment.bytes_by_kind() if assignment else {}
    parts = " + ".join(f"{KIND_TITLES[kind]} {format_bytes(size)}" for kind, size in kinds.items() if size)
    return (parts or "nothing") + (f"; live at the peak {format_bytes(peak_bytes)}" if peak_bytes is not None else "")


def not_counted(explanation: Explanation) -> str:
    spaces = explanation.dump.assignment.other_spaces() if explanation.dump.assignment else {}
    apart = ", ".join(
        f"{space_name(color, explanation.dump.backend)} ({format_bytes(size)})" for color, size in spaces.items()
    )
    return apart and f"not counted: {apart}"
