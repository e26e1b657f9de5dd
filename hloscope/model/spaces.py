"""What an allocation's colour means. That depends on the backend: colour 1 is on a GPU's card, and a TPU's VMEM."""

from __future__ import annotations

DEVICE, HOST = "device memory", "host memory"

_ON_EVERY_BACKEND = {0: DEVICE, 5: HOST, 6: HOST}
_BY_BACKEND: dict[str | None, dict[int, str]] = {
    # Collective memory (1, and 7 in newer XLA) and the separate temp space (2) are pools on the same card.
    "gpu": {1: DEVICE, 2: DEVICE, 7: DEVICE},
    "tpu": {1: "VMEM", 2: "synchronisation flags", 6: "SMEM"},
}


def memory_space(color: int, backend: str | None) -> str | None:
    """Says what a colour means. It returns None for one that may or may not be device memory."""
    return _BY_BACKEND.get(backend, {}).get(color) or _ON_EVERY_BACKEND.get(color)
