"""Options and output that several commands share."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from hloscope.analysis.opening.background import start_study
from hloscope.analysis.opening.paths import choose_module
from hloscope.dumps.record import read_record
from hloscope.model.errors import HloscopeError
from hloscope.model.units import parse_size

if TYPE_CHECKING:
    from hloscope.api.analysis import Analysis


def add_dump_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a dump directory, archive or URL, or any one file of a module")
    add_module_option(parser)
    add_target_option(parser)


def add_target_option(parser: argparse.ArgumentParser) -> None:
    """Adds --target, for which `main` runs the command inside `hloscope.target`."""
    parser.add_argument(
        "--target", metavar="NAME", help="plan for a device that is not at hand, such as h100, a100-40gb or h100x8"
    )


def add_module_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--module", metavar="ID|NAME", help="which module (default: the one that allocates most)")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead")


def add_source_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source-dir", metavar="DIR", help="where the source files are, if the dump was made elsewhere"
    )


def add_no_source_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-source", action="store_true", help="leave the text of your code out of HTML")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except HloscopeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def load_from(arguments: argparse.Namespace) -> Analysis:
    choice = choose_module(arguments.path, arguments.module)
    record = read_record(choice.files.directory, choice.files.number)
    elsewhere = start_study(choice.files, record) if arguments.target is None else None
    # Half of all that is imported comes with this, and the second process need not wait for it.
    from hloscope.api.analysis import open_choice

    return open_choice(choice, getattr(arguments, "source_dir", None), record=record, elsewhere=elsewhere)


def print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, indent=2 if sys.stdout.isatty() else None, check_circular=False))


def warn(message: str) -> None:
    from hloscope.render.words import printable

    print(f"hloscope: {printable(message)}", file=sys.stderr)


def announce(analysis: Analysis, path: str) -> None:
    for note in analysis.notes:
        warn(note)
    warn(f"wrote {path}")
