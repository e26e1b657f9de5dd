"""What the driver (NVML, through nvidia-smi) and the framework's pool say about this process's first GPU."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

_MIB = 1 << 20
_QUERY_SECONDS = 20  # nvidia-smi takes seconds to wake an idle driver, and hangs on a broken one


def _query(option: str) -> list[list[str]]:
    try:
        command = ["nvidia-smi", option, "--format=csv,noheader,nounits"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [[cell.strip() for cell in line.split(",")] for line in done.stdout.splitlines()]


def card() -> dict[str, Any] | None:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    for row in _query("--query-gpu=index,uuid,memory.total,memory.used,name"):
        if first and len(row) >= 5 and (first == row[0] or row[1].startswith(first)) and (row[2] + row[3]).isdigit():
            return {"uuid": row[1], "name": row[4], "total_bytes": int(row[2]) * _MIB, "used_bytes": int(row[3]) * _MIB}
    return None


def _pool(framework: str) -> tuple[Any, Any, Any]:
    """Returns the bytes in use, the pool's size and its limit. Each is None if unknown."""
    if framework == "jax":
        device = sys.modules["jax"].local_devices()[0]
        statistics = (device.memory_stats() or {}) if device.platform == "gpu" else {}
        return statistics.get("bytes_in_use"), statistics.get("pool_bytes"), statistics.get("bytes_limit")
    config = sys.modules["tensorflow"].config
    in_use = config.experimental.get_memory_info("GPU:0")["current"] if config.list_logical_devices("GPU") else None
    return in_use, None, None  # TensorFlow does not tell the others


def reading(framework: str) -> dict[str, Any] | None:
    """Reads the GPU's figures, or returns None without one.

    Asking starts the framework, so call it only once that has started.
    """
    in_use, pool, limit = _pool(framework)
    found = None if in_use is None else card()
    if found is None:
        return None
    own = [
        row
        for row in _query("--query-compute-apps=pid,gpu_uuid,used_memory")
        if row[:2] == [str(os.getpid()), found["uuid"]]
    ]
    is_own = bool(own) and own[0][2].isdigit()  # in a container the driver knows the process by another id
    return {
        "card": found["name"],
        "total_bytes": found["total_bytes"],
        "driver_bytes": int(own[0][2]) * _MIB if is_own else found["used_bytes"],
        "is_whole_card": not is_own,
        "pool_bytes": pool,
        "limit_bytes": limit,
        "in_use_bytes": in_use,
    }
