"""The one table of devices, for targets and for estimates of time. docs/devices.md says where the figures come from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hloscope.model.errors import HloscopeError
from hloscope.model.units import GIB


class Chip(NamedTuple):
    """What XLA's compiler needs to know of an NVIDIA GPU, beside its memory."""

    description: str
    """This is the name that the driver gives the card."""
    capability: tuple[int, int]
    cores: int
    """A core is a streaming multiprocessor."""
    clock_ghz: float
    l2_cache_mib: float


@dataclass(frozen=True)
class Device:
    name: str
    memory_gib: float | None
    """This is what the driver offers, which is less than the figure on the box."""
    single_teraflops: float
    """The rate is for dense products of f32 at the frameworks' default precision (TF32, or bf16 passes on a TPU)."""
    half_teraflops: float
    memory_gb_per_second: float
    host_gb_per_second: float | None
    """This is one direction of the link to the host, and None where the host is the device."""
    double_teraflops: float | None = None
    """This is None where no figure is known, as for a TPU, which has no f64 unit."""
    chip: Chip | None = None

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu" and not self.name.startswith("tpu")

    @property
    def memory_bytes(self) -> int | None:
        return int(self.memory_gib * GIB) if self.memory_gib else None


_RTX_PRO = "NVIDIA RTX PRO 6000 Blackwell Workstation Edition"
DEVICES = (
    Device("gb300", 276.62, 1204, 2407, 7928, 450, 1.4, Chip("NVIDIA GB300", (10, 3), 152, 2.07, 129.25)),
    Device("b300", 267.67, 1151, 2301, 7672, 64, 1.2, Chip("NVIDIA B300", (10, 3), 148, 2.032, 126.5)),
    Device("gb200", 184.3, 1199, 2398, 7928, 450, 40, Chip("NVIDIA GB200", (10, 0), 152, 2.062, 129.25)),
    Device("b200", 178.35, 1113, 2225, 7672, 64, 37, Chip("NVIDIA B200", (10, 0), 148, 1.965, 126.5)),
    Device("gh200", 95, 495, 989, 4023, 450, 67, Chip("NVIDIA GH200 480GB", (9, 0), 132, 1.98, 60)),
    Device("h200", 139.8, 495, 989, 4800, 64, 67, Chip("NVIDIA H200", (9, 0), 132, 1.98, 60)),
    Device("h100-pcie", 79.1, 378, 756, 2039, 64, 51, Chip("NVIDIA H100 PCIe", (9, 0), 114, 1.755, 50)),
    Device("h100", 79.179, 495, 989, 3350, 64, 67, Chip("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98, 50)),
    Device("a100-80gb", 79.25, 156, 312, 2039, 32, 19.5, Chip("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41, 40)),
    Device("a100", 39.39, 156, 312, 1555, 32, 19.5, Chip("NVIDIA A100-SXM4-40GB", (8, 0), 108, 1.41, 40)),
    Device("l40s", 44.4, 183, 362, 864, 32, 1.4, Chip("NVIDIA L40S", (8, 9), 142, 2.52, 96)),
    Device("l4", 22, 60, 121, 300, 32, 0.47, Chip("NVIDIA L4", (8, 9), 58, 2.04, 48)),
    Device("a10g", 22.06, 35, 70, 600, 32, 0.55, Chip("NVIDIA A10G", (8, 6), 80, 1.71, 6)),
    Device("v100-32gb", 31.7, 15.7, 125, 900, 16, 7.8, Chip("Tesla V100-SXM2-32GB", (7, 0), 80, 1.53, 6)),
    Device("v100", 15.77, 15.7, 125, 900, 16, 7.8, Chip("Tesla V100-SXM2-16GB", (7, 0), 80, 1.53, 6)),
    Device("t4", 14.56, 8.1, 65, 320, 16, 0.25, Chip("Tesla T4", (7, 5), 40, 1.59, 4)),
    Device("rtx-pro-6000", 94.97, 252, 504, 1792, 64, 2, Chip(_RTX_PRO, (12, 0), 188, 2.6, 128)),
    Device("a6000", 47.53, 77, 155, 768, 32, 0.6, Chip("NVIDIA RTX A6000", (8, 6), 84, 1.8, 6)),
    Device("rtx-4090", 23.5, 83, 165, 1008, 32, 1.3, Chip("NVIDIA GeForce RTX 4090", (8, 9), 128, 2.52, 72)),
    Device("tpu-v4", 30.75, 275, 275, 1200, 16),
    Device("tpu-v5e", 15.75, 197, 197, 819, 16),
    Device("tpu-v5p", 95.74, 459, 459, 2765, 16),
    Device("tpu-v6e", 31.25, 918, 918, 1640, 32),
    Device("tpu-7x", 94.75, 1155, 1155, 3700, 32),  # one of a chip's two devices
    Device("cpu", None, 0.2, 0.2, 20, None, 0.1),
)
PERCENT_THAT_XLA_USES = 80
"""XLA plans for this share of a GPU's memory unless it is told the pool's size, as JAX tells it on a real card."""
OTHER_NAMES = {
    "h100-sxm": "h100",
    "h100-80gb": "h100",
    "a100-40gb": "a100",
    "v100-16gb": "v100",
    "rtx-a6000": "a6000",
    "tpu7x": "tpu-7x",
}
_MAKERS_WORDS = {"nvidia", "tesla", "geforce", "rtx", "tpu"}


def find_device(description: str) -> Device | None:
    """Finds a device in the table by the words of a name such as "NVIDIA A100-SXM4-80GB".

    A word that the listed card does not have, such as NVL, MIG or Laptop, makes it another device, with other memory.
    """
    words = _words(description) | _MAKERS_WORDS
    return next((device for device in DEVICES if _words(device.name) <= words <= _every_word(device)), None)


def _every_word(device: Device) -> set[str]:
    others = [other for other, plain in OTHER_NAMES.items() if plain == device.name]
    return _words(" ".join([device.name, *others, device.chip.description if device.chip else ""])) | _MAKERS_WORDS


def _words(name: str) -> set[str]:
    return set(re.findall(r"tpu|[a-z0-9]+", name.lower()))


def device_named(name: str) -> Device:
    device = find_device(name)
    if device is None:
        raise HloscopeError(f"{name!r} is not in the table of devices. {choices(name, [d.name for d in DEVICES])}")
    return device


def choices(unknown: str, names: Sequence[str]) -> str:
    import difflib

    nearest = difflib.get_close_matches(unknown.lower(), names, n=1)
    return (f"Did you mean {nearest[0]}? " if nearest else "") + f"Use one of: {', '.join(names)}."
