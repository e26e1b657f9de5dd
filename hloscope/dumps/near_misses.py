"""Says what a path holds instead, where it holds no dump."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hloscope.dumps.files import PROFILE_NAME, DumpFile, module_number
from hloscope.dumps.grouping import head_of

HOW_TO_DUMP = "To make a dump, run the program with XLA_FLAGS=--xla_dump_to=DIR."
_AS_TEXT = "Dump again with --xla_dump_hlo_as_text beside --xla_dump_to=DIR in XLA_FLAGS."
_MLIR = (
    "StableHLO (MLIR), which is the compiler's input and has no memory plan. Compile the program with "
    'XLA_FLAGS=--xla_dump_to=DIR, or pass the Lowered to hloscope.analyze. as_text("hlo") gives unoptimised HLO.'
)
_BY_NAME = {
    PROFILE_NAME.pattern: (
        "a profile with no module in it. Record it with jax.profiler.trace around a compiled call, and leave "
        "enable_hlo_proto on."
    ),
    r"(?:hlo|module_\d+.*)\.(?:pbtxt|proto)(?:\.gz)?$": f"protos in a form other than *.hlo.pb. {_AS_TEXT}",
    r"module_\d+.*\.(?:html|dot)$": f"HLO graphs, which hloscope does not read. {_AS_TEXT}",
    r"\.(?:mlir|mlirbc|stablehlo)$": _MLIR,
    r"\.(?:7z|rar)$": "an archive of a kind that hloscope cannot open. Unpack it, or pack it as zip or tar.",
}
# module @jit_step attributes {mhlo.num_partitions = 1 : i32} {
_MLIR_TEXT = re.compile(r"^[ >]*(?:module (?:@|attributes |\{)|func\.func )|\AML.R", re.M)
_MOST_OPENED = 100
"""This many files tell what a folder holds, and one that was given by mistake may have very many."""


def held_instead(files: Sequence[DumpFile], left_out: Sequence[str]) -> str | None:
    """Returns the words that follow "holds" in the error.

    `left_out` has the names of files that were not unpacked or downloaded.
    """
    names = [re.split(r"[/\\]", path)[-1] for path in (*(file.path for file in files), *left_out)]
    for pattern, description in _BY_NAME.items():
        if any(re.search(pattern, name) for name in names):
            return description
    if any(_MLIR_TEXT.search(head_of(file)) for file in files[:_MOST_OPENED]):
        return _MLIR
    if any(module_number(name) is not None for name in names):
        return (
            "only other files of a dump, such as single passes. hloscope needs *.before_optimizations.txt or "
            "*after_optimizations*.txt, under XLA's names."
        )
    return None
