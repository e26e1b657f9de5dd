"""HLO text that XLA can compile again. hloscope's own print of a proto leaves attributes out, so XLA prints it."""

from __future__ import annotations

import subprocess
import sys

from hloscope.dumps.files import DumpFile
from hloscope.dumps.protos import proto_bytes, reading
from hloscope.dumps.text import read_text
from hloscope.model.errors import HloscopeError
from hloscope.parse.hlo import parse_module
from hloscope.parse.protos.module import split_proto

# It runs in a process of its own, since a damaged proto can crash XLA.
_PRINT = """
import sys
from jaxlib import _hlo
options = _hlo.HloPrintOptions()
options.print_large_constants = False
module = _hlo.HloModule.from_serialized_hlo_module_proto(sys.stdin.buffer.read())
sys.stdout.buffer.write(module.to_string(options).encode())
"""
_DEVICE_COUNTS = ("replica_count", "num_partitions")


def compilable_text(file: DumpFile) -> str:
    text = read_text(file)
    if not file.part:
        return text
    with reading(file):
        module, _ = split_proto(proto_bytes(file))
    done = subprocess.run([sys.executable, "-c", _PRINT], input=module, capture_output=True, check=False)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it crashed"
        raise HloscopeError(f"{file}: compiling a proto needs JAX 0.10 or later to read it, which failed: {reason}")
    # XLA keeps the counts of devices in a module's configuration, which a proto does not have.
    header, _, rest = done.stdout.decode().partition("\n")
    pairs = parse_module(text, str(file)).attributes.pairs
    counts = "".join(f", {key}={value}" for key, value in pairs if key in _DEVICE_COUNTS and key not in header)
    return f"{header}{counts}\n{rest}"
