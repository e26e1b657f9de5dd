"""Say why an allocation failed, from the error text. The log may be pasted, wrapped, prefixed, UTF-16 or gzipped.

example: python train.py 2>&1 | hloscope oom - --dump /tmp/xla_dump
"""

from __future__ import annotations

import argparse
import pathlib
import sys

from hloscope.api.logs import LogDiagnosis, read_log
from hloscope.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="a file, or - for standard input")
    parser.add_argument("--dump", metavar="DIR", help="also explain the module that failed")
    common.add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.log == "-":
        diagnosis = LogDiagnosis(sys.stdin.buffer, "standard input", arguments.dump)
    else:
        diagnosis = read_log(pathlib.Path(arguments.log), dump=arguments.dump)
    if arguments.json:
        common.print_json(diagnosis.to_dict())
    else:
        from hloscope.render.terminal.explanation import show

        show(diagnosis._parts())
    return 0
