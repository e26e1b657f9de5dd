"""The text of a GpuTargetConfigProto, in the short form that every supported JAX reads."""

from __future__ import annotations

from collections.abc import Mapping

from hloscope.model.devices import PERCENT_THAT_XLA_USES, Chip, Device
from hloscope.model.units import MIB

CUDNN_VERSION = 9, 19
_KIB = 1024
_ON_EVERY_GPU = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "shared_memory_per_block": 48 * _KIB,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
}
_BY_CAPABILITY = {  # KiB of shared memory for a core and for a block, threads and f32 units for a core
    (7, 0): (96, 96, 2048, 64),
    (7, 5): (64, 64, 1024, 64),
    (8, 0): (164, 163, 2048, 64),
    (8, 6): (100, 99, 1536, 128),
    (8, 9): (100, 99, 1536, 128),
    (9, 0): (228, 227, 2048, 128),
    (10, 0): (228, 227, 2048, 128),
    (10, 3): (228, 227, 2048, 128),
    (12, 0): (128, 99, 1536, 128),
}
_OF_ONE_GPU = (
    "shared_memory_per_core",
    "shared_memory_per_block_optin",
    "threads_per_core_limit",
    "fpus_per_core",
    "core_count",
    "memory_bandwidth",
    "l2_cache_size",
    "clock_rate_ghz",
)
_VOLTA, _TURING = (7, 0), (7, 5)
"""CUDA 13 cannot assemble for Volta, so Turing stands in for it: neither has bf16 or TF32."""
_HOPPER = 9
"""From this capability on, a real run compiles for the chip's own extensions, such as sm_90a."""


def fields_of(device: Device, chip: Chip) -> dict[str, float]:
    core_kib, block_kib, threads, units = _BY_CAPABILITY[chip.capability]
    return {
        "shared_memory_per_core": core_kib * _KIB,
        "shared_memory_per_block_optin": block_kib * _KIB,
        "threads_per_core_limit": threads,
        "fpus_per_core": units,
        "core_count": chip.cores,
        "memory_bandwidth": int(device.memory_gb_per_second * 1e9),
        "l2_cache_size": int(chip.l2_cache_mib * MIB),
        "clock_rate_ghz": chip.clock_ghz,
        "major": chip.capability[0],
        "minor": chip.capability[1],
    }


def spec_text(fields: Mapping[str, float], description: str, pool_bytes: int) -> str:
    """Writes a GPU's spec, without the fields that only newer versions of XLA know.

    The memory's size is overstated, so that the share which XLA takes of it is the pool.
    """
    capability = fields["major"], fields.get("minor", 0)
    major, minor = _TURING if capability == _VOLTA else capability
    kept = _ON_EVERY_GPU | {name: fields[name] for name in (*_ON_EVERY_GPU, *_OF_ONE_GPU) if name in fields}
    extension = " feature_extension: ACCELERATED_FEATURES" if major >= _HOPPER else ""
    lines = [
        "gpu_device_info {",
        *(f"  {name}: {value}" for name, value in kept.items()),
        f"  device_memory_size: {pool_bytes * 100 // PERCENT_THAT_XLA_USES}",
        f"  cuda_compute_capability {{ major: {major} minor: {minor}{extension} }}",
        "}",
        'platform_name: "CUDA"',
        f"dnn_version_info {{ major: {CUDNN_VERSION[0]} minor: {CUDNN_VERSION[1]} }}",
        f'device_description_str: "{description}"',
        "runtime_version { major: 13 }",
    ]
    return "\n".join(lines) + "\n"
