"""Plot live bytes step by step beside eager mode, or export the figures.

example: hloscope timeline /tmp/xla_dump -o timeline.png
"""

from __future__ import annotations

import argparse
import json

from hloscope.cli import common
from hloscope.dumps.output import output_format, write_atomically
from hloscope.render.perfetto import chrome_trace
from hloscope.render.tables import csv_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_dump_arguments(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help=".png, .svg, .pdf, .csv, or .json for Perfetto"
    )


def run(arguments: argparse.Namespace) -> int:
    file_format = output_format(arguments.output, ("png", "svg", "pdf", "csv", "json"))
    analysis = common.load_from(arguments)
    if file_format == "csv":
        write_atomically(arguments.output, csv_text(analysis.timeline))
    elif file_format == "json":
        write_atomically(arguments.output, json.dumps(chrome_trace(analysis._explanation)))
    else:
        from hloscope.render.plots.timeline import figure_bytes

        write_atomically(arguments.output, figure_bytes(analysis.plot(), file_format))
    common.announce(analysis, arguments.output)
    return 0
