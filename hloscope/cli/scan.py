"""Find the few modules that matter in many dump directories, archives or URLs.

example: hloscope scan dumps/ --budget 16GiB -o modules.csv
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import sys
from collections.abc import Callable, Iterator

from hloscope.analysis.scanning.modules import Survey, run_survey
from hloscope.analysis.scanning.survey import Recompiled, distinct, recompiled
from hloscope.analysis.scanning.workers import SCAN_GC_THRESHOLDS, dask_executor
from hloscope.api.analysis import open_module
from hloscope.cli import common
from hloscope.cli.main import BAD_INPUT, INTERRUPTED
from hloscope.dumps.output import output_format, write_atomically
from hloscope.model.errors import HloscopeError
from hloscope.model.units import counted, read_as
from hloscope.render import tables
from hloscope.render.json import scan_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help=".csv, .parquet, .json, or .html with reports of the largest"
    )
    parser.add_argument("--budget", type=common.size, metavar="SIZE", help="exit 1 if a module allocates more")
    parser.add_argument(
        "--top", type=common.positive, default=10, metavar="N", help="rows shown, and reports (default: 10)"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "-j", "--workers", type=common.positive, metavar="N", help="processes (default: one for each core)"
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    parser.add_argument(
        "--wait", type=common.positive, default=20, metavar="SECONDS", help="for a cluster's workers (default: 20)"
    )
    common.add_no_source_option(parser)
    common.add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    file_format = arguments.output and output_format(arguments.output, ("csv", "parquet", "json", "html"))
    if file_format == "parquet":
        tables.require_parquet()
    gc.set_threshold(*SCAN_GC_THRESHOLDS)
    with (
        dask_executor(arguments.scheduler) if arguments.scheduler else contextlib.nullcontext() as executor,
        _progress() as progress,
    ):
        survey = run_survey(
            arguments.paths, arguments.workers, executor, progress, tell=common.warn, patience_seconds=arguments.wait
        )
    rows, repeats = survey.rows, recompiled(survey.rows)
    if arguments.json:
        common.print_json(scan_json(rows, repeats, survey.was_interrupted))
    else:
        from hloscope.render.survey import scan_parts
        from hloscope.render.terminal.explanation import show

        show(scan_parts(rows, repeats, arguments.top))
    if file_format:
        write_atomically(arguments.output, _content(file_format, survey, repeats, arguments))
        common.warn(f"wrote {arguments.output}")
    if survey.was_interrupted:
        common.warn(f"interrupted: these are {len(rows):,} of {counted(len(survey.modules), 'module')}")
        return INTERRUPTED
    if all(row.error for row in rows):
        common.warn(f"no module could be read. {rows[0].error}")
        return BAD_INPUT
    if not arguments.budget:
        return 0
    over = [row for row in rows if (row.allocated_bytes or 0) > arguments.budget]
    unchecked = len([row for row in rows if row.error or row.allocated_bytes is None])
    caveat = f"; {unchecked:,} could not be checked" if unchecked else ""
    common.warn(f"{counted(len(over), 'module')} above the budget of {read_as(arguments.budget)}{caveat}")
    return 1 if over else 0


def _content(file_format: str, survey: Survey, repeats: list[Recompiled], arguments: argparse.Namespace) -> str | bytes:
    if file_format == "json":
        return json.dumps(scan_json(survey.rows, repeats, survey.was_interrupted))
    if file_format != "html":
        frame = tables.scan_frame(survey.rows, repeats)
        return tables.csv_text(frame) if file_format == "csv" else frame.to_parquet(index=False)
    from hloscope.render.report.pages import report_page
    from hloscope.render.survey import index_page

    folder, links = f"{os.path.splitext(arguments.output)[0]}_reports", {}
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise HloscopeError(f"{folder}: cannot be written ({error.strerror}). Choose another place.") from None
    for at, (row, _) in enumerate(distinct(survey.rows)[: arguments.top]):
        analysis = open_module(survey.modules[row.path])
        source_text = None if arguments.no_source else analysis._source_text
        page = report_page(analysis._explanation, source_text, index=f"../{os.path.basename(arguments.output)}")
        write_atomically(os.path.join(folder, f"{at + 1}.html"), page)
        links[at] = f"{os.path.basename(folder)}/{at + 1}.html"
    return index_page(survey.rows, repeats, links)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns, is_unseen = (*Progress.get_default_columns(), MofNCompleteColumn()), not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True, quiet=is_unseen), transient=True, disable=is_unseen) as bar:
        task = bar.add_task("modules", total=None)
        yield lambda done, whole: bar.update(task, completed=done, total=whole)
