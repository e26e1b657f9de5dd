"""The offline page of `shrink`'s result. It has no script, and serves as the notebook's output too."""

from __future__ import annotations

import base64

from hloscope.causes.catalog import CAUSES
from hloscope.dumps.source_text import SourceText
from hloscope.fixes.account import Account
from hloscope.model.units import format_bytes
from hloscope.render import palette, sentences, shrink_words, words
from hloscope.render.plots.shrink import plot_before_and_after, plot_frontier
from hloscope.render.plots.timeline import Plot, figure_bytes
from hloscope.render.templates import fill


def shrink_page(account: Account, source_text: SourceText | None) -> str:
    return fill(
        "shrink.html",
        account=account,
        source_text=source_text,
        says=shrink_words,
        sentences=sentences,
        places_of_finding=words.places,
        causes=CAUSES,
        size=format_bytes,
        colors=palette.SIDE_COLORS,
        frontier_plot=_encoded(plot_frontier(account)) if len(account.frontier) > 1 else None,
        timeline_plot=_encoded(plot_before_and_after(account)) if account.edits else None,
    )


def _encoded(figure: Plot) -> str:
    return base64.b64encode(figure_bytes(figure, "svg")).decode()
