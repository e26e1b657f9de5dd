"""Describes each edit in words. Written by hand, each needs a new body for the loop or branch, so none has code."""

from __future__ import annotations

from collections.abc import Sequence

from hloscope.fixes.search import Change
from hloscope.fixes.tensorflow.sites import Site

_SUMMARIES = {
    "recompute_cond": "Recompute {} in the backward pass",
    "read_once": "Read variables once, before {}",
    "recompute_loop": "Recompute each trip of {} in the backward pass",
    "recompute_loop_groups": "Keep the state of {} once for each group of trips, and recompute the group",
}


def change_for(kind: str, sites: Sequence[Site]) -> Change:
    what = f"the {sites[0]}" if len(sites) == 1 else f"the {sites[0].kind.value}s on {len(sites)} lines"
    sources = tuple(site.source for site in sites if site.source)
    return Change(kind, _SUMMARIES[kind].format(what), sources, edit_count=len(sites))
