"""The device that a module was compiled for, from the GPU's target config or the TPU's target arguments."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

from hloscope.model.devices import Device, find_device
from hloscope.model.units import GIB

#   name: "NVIDIA H100 80GB HBM3"
_GPU_NAME = re.compile(r'^ *(?:name|device_description_str): "([^"]+)"', re.M)
#   device_memory_size: 85017493504
_GPU_MEMORY = re.compile(r"device_memory_size: (\d{1,19})")
#   version: TPU_VERSION_VIPERFISH
_TPU_VERSION = re.compile(r"version: TPU_VERSION_(\w+)")
#   core_count: 132
_NUMBER = re.compile(r"\b(\w{1,40}): (\d{1,19}(?:\.\d{1,19})?)(?!\S)")
#   cuda_compute_capability { major: 8 minor: 6 }
_CAPABILITY = re.compile(r"cuda_compute_capability \{([^{}]*)\}")
#   rate_infos { key: 11 value { clock_rate_ghz: 1.83 units_per_core: 4 ops_per_clock: 256 } }
_RATE = re.compile(r"key: (\d{1,3})\s+value \{([^{}]*)\}")
_MATRIX_UNITS = re.compile(r"matrix_unit_description \{((?:\s*rate_infos \{[^{}]*\{[^{}]*\}\s*\})*)")
_F16, _F32, _F64 = 10, 11, 12  # XLA's PrimitiveType
_TPU_NAMES = {
    ("PUFFERFISH", False): "v4",
    ("VIPERFISH", True): "v5e",
    ("VIPERFISH", False): "v5p",
    ("GHOSTLITE", False): "v6e",
    ("6acc60406", False): "7x",
}


def parse_target(text: str) -> tuple[str | None, int | None]:
    """Returns the device's name and its memory in bytes."""
    if version := _TPU_VERSION.search(text):
        return "TPU " + _TPU_NAMES.get((version[1], 'variant: "lite"' in text), version[1]), None
    name, memory = _GPU_NAME.search(text), _GPU_MEMORY.search(text)
    return name[1] if name else None, int(memory[1]) if memory else None


def parse_device(text: str) -> Device | None:
    """Returns the table's entry, with each figure that the spec gives in its place.

    It is None if the two leave a rate unknown.
    """
    name, memory_bytes = parse_target(text)
    listed, fields = find_device(name or ""), _numbers(text)
    rates = _matrix_teraflops(text, fields.get("core_count", 0))
    own: dict[str, Any] = {
        "memory_gib": (memory_bytes or 0) / GIB,
        "single_teraflops": rates.get(_F32),
        "half_teraflops": rates.get(_F16),
        "double_teraflops": rates.get(_F64),
        "memory_gb_per_second": fields.get("memory_bandwidth", 0) / 1e9,
    }
    if listed:  # Its link to the host stays, since a spec knows only of PCIe.
        return replace(listed, **{figure: value for figure, value in own.items() if value})
    own |= {"name": name, "host_gb_per_second": fields.get("pcie_bandwidth", 0) / 1e9}
    needed = own.keys() - {"double_teraflops"}
    return Device(**own) if all(map(own.get, needed)) else None


def _matrix_teraflops(text: str, cores: float) -> dict[int, float]:
    """Returns the matrix units' rate for each element type. The spec's op is a multiplication and an addition."""
    units = _MATRIX_UNITS.search(text)
    rates = {int(key): _numbers(body) for key, body in _RATE.findall(units[1] if units else "")}
    factors = ("clock_rate_ghz", "units_per_core", "ops_per_clock")
    return {key: 2 * cores * math.prod(rate.get(name, 0) for name in factors) / 1000 for key, rate in rates.items()}


def gpu_spec_fields(text: str) -> dict[str, float]:
    """Returns the numbers of a GPU's spec by their names. `major` and `minor` are those of its compute capability."""
    fields = {name: value for name, value in _numbers(text).items() if name not in ("major", "minor")}
    capability = _CAPABILITY.search(text)
    return fields | _numbers(capability[1] if capability else "")


def _numbers(text: str) -> dict[str, float]:
    """Where a name comes again, in a nested message, the first counts."""
    return {name: float(value) if "." in value else int(value) for name, value in reversed(_NUMBER.findall(text))}
