"""Thins a long timeline for drawing."""

from __future__ import annotations

from collections.abc import Sequence

_MAX_POINTS = 1500  # about one for each pixel of a wide chart


def thinned(live_bytes: Sequence[int], most: int = _MAX_POINTS) -> list[int]:
    """Returns the fullest step of each stretch, so that no peak is lost."""
    stride = -(-len(live_bytes) // most) or 1
    stretches = (range(at, min(at + stride, len(live_bytes))) for at in range(0, len(live_bytes), stride))
    return [max(stretch, key=live_bytes.__getitem__) for stretch in stretches]
