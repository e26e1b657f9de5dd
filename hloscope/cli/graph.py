"""Draw what is live at the peak, with the culprits marked. GraphML gives the whole instruction graph instead.

example: hloscope graph /tmp/xla_dump -o peak.svg
"""

from __future__ import annotations

import argparse

from hloscope.api.diagram import IMAGE_FORMATS
from hloscope.cli import common
from hloscope.dumps.output import output_format, write_atomically
from hloscope.model.errors import HloscopeError
from hloscope.render.tables import graphml_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_dump_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=".svg, .png, .pdf, .dot or .graphml")
    parser.add_argument("--around", metavar="NAME", help="draw the step of this instruction instead of the peak")


def run(arguments: argparse.Namespace) -> int:
    is_graphml = output_format(arguments.output, (*IMAGE_FORMATS, "graphml")) == "graphml"
    if is_graphml and arguments.around:
        raise HloscopeError(
            "GraphML holds the whole graph, so --around does not apply. Leave it out, or write a picture."
        )
    analysis = common.load_from(arguments)
    if is_graphml:
        write_atomically(arguments.output, graphml_bytes(analysis.graph))
    else:
        analysis.diagram(around=arguments.around).save(arguments.output)
    common.announce(analysis, arguments.output)
    return 0
