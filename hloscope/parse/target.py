"""The device that a module was compiled for, from the GPU's target config or the TPU's target arguments."""

from __future__ import annotations

import re

#   name: "NVIDIA H100 80GB HBM3"
_GPU_NAME = re.compile(r'^ *(?:name|device_description_str): "([^"]+)"', re.M)
#   device_memory_size: 85017493504
_GPU_MEMORY = re.compile(r"device_memory_size: (\d{1,19})")
#   version: TPU_VERSION_VIPERFISH
_TPU_VERSION = re.compile(r"version: TPU_VERSION_(\w+)")
_TPU_NAMES = {
    ("PUFFERFISH", False): "v4",
    ("VIPERFISH", True): "v5e",
    ("VIPERFISH", False): "v5p",
    ("GHOSTLITE", False): "v6e",
}


def parse_target(text: str) -> tuple[str | None, int | None]:
    """The device's name and its memory in bytes."""
    if version := _TPU_VERSION.search(text):
        return "TPU " + _TPU_NAMES.get((version[1], 'variant: "lite"' in text), version[1]), None
    name, memory = _GPU_NAME.search(text), _GPU_MEMORY.search(text)
    return name[1] if name else None, int(memory[1]) if memory else None
