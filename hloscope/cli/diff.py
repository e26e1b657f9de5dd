"""Show what changed from dump A to dump B, by cause and source line.

example: hloscope diff before/ after/ --max-growth 5%
"""

from __future__ import annotations

import argparse
import re

from hloscope.analysis.diff import Growth, grown_past
from hloscope.api.diffing import diff
from hloscope.cli import common
from hloscope.dumps.output import output_format, write_atomically
from hloscope.model.units import format_bytes, read_as


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    common.add_module_option(parser)
    common.add_target_option(parser)
    parser.add_argument("--max-growth", type=_growth, metavar="5%|SIZE", help="exit 1 if a module grew by more")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="also write a report (.html), or both timelines (.png, .svg, .pdf)"
    )
    common.add_no_source_option(parser)
    common.add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    file_format = arguments.output and output_format(arguments.output, ("html", "png", "svg", "pdf"))
    result = diff(arguments.a, arguments.b, module=arguments.module)
    if file_format == "html":
        result.report(arguments.output, source=not arguments.no_source)
    elif file_format:
        from hloscope.render.plots.timeline import figure_bytes

        write_atomically(arguments.output, figure_bytes(result.plot(), file_format))
    if file_format:
        common.warn(f"wrote {arguments.output}")
    if arguments.json:
        common.print_json(result.to_dict())
    else:
        from hloscope.render.terminal.diff import diff_parts
        from hloscope.render.terminal.explanation import show

        show(diff_parts(result._difference, result.modules))
    allowed = arguments.max_growth
    grown = grown_past(result.modules, allowed) if allowed else []
    for pair in grown:
        limit = read_as(allowed.size_bytes) if allowed.size_bytes else f"{100 * allowed.share:g}%"
        common.warn(f"{pair.module} has grown to {format_bytes(pair.after_bytes or 0)}, by more than {limit}")
    if allowed and not grown and (doubt := result._difference.after.doubt_about_run):
        common.warn(f"B cannot be held to --max-growth. {doubt}")
        return 1
    return 1 if grown else 0


def _growth(text: str) -> Growth:
    if found := re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) ?%|0", text.strip()):
        return Growth(share=float(found[1] or 0) / 100)
    if re.fullmatch(r"\d{0,3}(?:\.\d*)?", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} could be a share or a size. Write it like 5% or 100MiB.")
    return Growth(size_bytes=common.size(text))
