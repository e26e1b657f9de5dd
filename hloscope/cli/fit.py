"""Say whether a program fits a budget, and what would make it. Exits 1 if it does not fit.

Give dumps at two or more batch sizes to find the largest batch.

example: hloscope fit batch2/ batch4/ --budget 16GiB
"""

from __future__ import annotations

import argparse

from hloscope.api.fitting import fit
from hloscope.cli import common
from hloscope.model.devices import DEVICES
from hloscope.model.errors import HloscopeError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH")
    parser.add_argument(
        "--budget",
        type=common.size,
        metavar="SIZE",
        help="such as 16GiB, '16 GB' or 1.5e9 (default with --target: that device's pool)",
    )
    common.add_target_option(parser)
    names = ", ".join(device.name for device in DEVICES)
    parser.add_argument("--device", metavar="NAME", help=f"for times: {names} (default: the dump's own)")
    common.add_module_option(parser)
    common.add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.budget is None and arguments.target is None:
        raise HloscopeError("fit needs --budget, such as --budget 16GiB, or a --target whose pool is the budget.")
    result = fit(*arguments.paths, budget=arguments.budget, device=arguments.device, module=arguments.module)
    if arguments.json:
        common.print_json(result.to_dict())
    else:
        from hloscope.render.terminal.explanation import show
        from hloscope.render.terminal.fit import fit_parts

        show(fit_parts(result._answer))
    return 0 if result.fits else 1
