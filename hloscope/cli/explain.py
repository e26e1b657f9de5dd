"""Say how much memory a dumped program needs, how that compares with eager mode, why, and what to change.

example: hloscope explain /tmp/xla_dump --module train_step
"""

from __future__ import annotations

import argparse

from hloscope.cli import common
from hloscope.model.errors import HloscopeError
from hloscope.model.roles import BREAKDOWNS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_dump_arguments(parser)
    parser.add_argument("--top", type=common.positive, default=6, metavar="N", help="rows of buffers (default: 6)")
    parser.add_argument(
        "--by", choices=BREAKDOWNS, help="break the peak down by line, name scope, branch and loop, role or layer"
    )
    parser.add_argument(
        "--depth", type=common.positive, metavar="N", help="levels of layers for --by layer (default: 1)"
    )
    common.add_source_option(parser)
    common.add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.depth and arguments.by != "layer":
        raise HloscopeError("--depth is for --by layer.")
    analysis = common.load_from(arguments)
    if arguments.json:
        data = analysis.to_dict()
        if arguments.by:
            from hloscope.analysis.peak import breakdown

            rows = breakdown(analysis._explanation, arguments.by, arguments.depth)
            data["breakdown"] = [{"label": label, "buffers": count, "bytes": size} for label, count, size in rows]
        common.print_json(data)
    else:
        from hloscope.render.terminal.explanation import explanation_parts, show

        show(
            explanation_parts(
                analysis._explanation, analysis._source_text, top=arguments.top, by=arguments.by, depth=arguments.depth
            )
        )
    return 0
