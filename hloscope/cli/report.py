"""Write one interactive HTML page that needs no server and makes no network request.

example: hloscope report /tmp/xla_dump -o report.html
"""

from __future__ import annotations

import argparse

from hloscope.cli import common
from hloscope.dumps.output import output_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_dump_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE.html")
    common.add_source_option(parser)
    common.add_no_source_option(parser)


def run(arguments: argparse.Namespace) -> int:
    output_format(arguments.output, ("html", "htm"))
    analysis = common.load_from(arguments)
    analysis.report(arguments.output, source=not arguments.no_source)
    common.announce(analysis, arguments.output)
    return 0
