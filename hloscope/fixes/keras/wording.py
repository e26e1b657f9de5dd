"""Describes the edits of a Keras plan in sentences, and as lines of Python that the user can keep."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from hloscope.causes.edits import kinds_against
from hloscope.fixes.keras import internals
from hloscope.fixes.keras.edits import READ_ONCE, RECOMPUTE, RECOMPUTE_STEPS, Sites
from hloscope.fixes.keras.hooks import Hook
from hloscope.fixes.keras.survey import Call
from hloscope.fixes.plan import Edits, PlannedEdit
from hloscope.fixes.search import Change
from hloscope.frameworks.libraries import KERAS
from hloscope.model.findings import Finding
from hloscope.model.units import counted

_MOST_NAMES = 4
_SUMMARIES = {
    READ_ONCE: "Read the weights of {} once, before the loop.",
    RECOMPUTE_STEPS: "Recompute each time step of {} in the backward pass.",
    RECOMPUTE: "Recompute {} in the backward pass.",
}
_NESTED = "Inside what is recomputed, recompute {} once more."


def changes(edits: Edits, sites: Sites, findings: Sequence[Finding]) -> Iterator[Change]:
    """Joins like edits that follow one another. Those that lie inside earlier ones make a change of their own."""
    recomputed: set[Call] = set()

    def likeness(edit: PlannedEdit) -> tuple[str, str]:
        if edit.kind != RECOMPUTE:
            return edit.kind, _SUMMARIES[edit.kind]
        is_nested = recomputed.issuperset(calls := sites.covered(edit))
        recomputed.update(calls)
        return edit.kind, _NESTED if is_nested else _SUMMARIES[edit.kind]

    done: Edits = ()
    for (kind, summary), alike in groupby(edits, likeness):
        batch, earlier = tuple(alike), sites.hooks(done)
        done += batch
        code = "\n".join(_line(sites.paths[id(hook.layer)], hook) for hook in sites.hooks(done) if hook not in earlier)
        sources = next((finding.sources for finding in findings if kind in kinds_against(finding.cause, KERAS)), ())
        yield Change(kind, summary.format(_described(batch, sites)), sources, code, edit_count=len(batch))


def objections(root: Call) -> list[str]:
    """Gives one note for each reason that some layers have not to be recomputed."""
    layers: dict[str, list[Any]] = {}
    for call in root.walk():
        if call.objection:
            layers.setdefault(call.objection, []).append(call.layer)
    return [f"Nothing that holds {_listed(each)} is recomputed: {why}." for why, each in layers.items()]


def _described(edits: Edits, sites: Sites) -> str:
    found = list(map(sites.site_of, edits))
    whole = [layer for layer, run in found if run is None]
    runs = [internals.nodes_of(internals.graph_of(layer))[slice(*run)] for layer, run in found if run]
    phrases = [_listed(whole)] if whole else []
    if runs:
        ends = f'from "{runs[0][0].operation.name}" to "{runs[-1][-1].operation.name}"'
        phrases.append(f"{counted(len(runs), 'run')} of layers {ends}")
    return ", and ".join(phrases)


def _listed(layers: Iterable[Any]) -> str:
    names = [f'"{layer.name}"' for layer in dict.fromkeys(layers)]
    if len(names) > _MOST_NAMES:
        return f"{len(names)} layers from {names[0]} to {names[-1]}"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _line(path: str, hook: Hook) -> str:
    if hook.steps_by_cell:
        return f"{path}.use_cudnn = False  # {hook.layer.name!r} calls its cell"
    if hook.runs is None:
        return f"hloscope.recompute({path})  # {hook.layer.name!r}"
    remark = "" if hook.runs else " only reads its weights once"
    return f"hloscope.recompute({path}, runs={list(hook.runs)})  # {hook.layer.name!r}{remark}"
