"""The public function `scan`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hloscope.analysis.scanning.modules import run_survey
from hloscope.analysis.scanning.survey import recompiled
from hloscope.api.analysis import Path

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import pandas


def scan(
    paths: Path | Iterable[Path], *, workers: int | None = None, executor: Executor | None = None
) -> pandas.DataFrame:
    """Returns one row for each module under the paths (directories, archives or URLs), in path order; sizes are bytes.

    It runs on a pool of `workers` processes (default: one for each core), or on any `concurrent.futures` executor,
    such as `distributed.Client(...).get_executor()`. A module that cannot be read has its reason in `error`. After
    Ctrl-C the rows so far are returned, with `attrs["interrupted"]` set.

    >>> scan("sample_dumps").nlargest(1, "allocated_bytes").cause.item()
    'replicated'
    """
    from hloscope.render.tables import scan_frame

    survey = run_survey([paths] if isinstance(paths, (str, os.PathLike)) else list(paths), workers, executor)
    frame = scan_frame(survey.rows, recompiled(survey.rows))
    frame.attrs["interrupted"] = survey.was_interrupted
    return frame
