"""Cuts the layer tree into the few groups that a diagram has room for."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hloscope.memory.flow import Buffer
from hloscope.model.roles import LayerPath

_MOSTLY = 0.5
"""A group with more than this share of the bytes says little, so it is split.

With less in layers, nothing is grouped.
"""


def layer_groups(paths: Mapping[Buffer, LayerPath], sizes: Mapping[Buffer, int]) -> dict[Buffer, str]:
    """Returns the title of each buffer's group.

    Layers that differ only in their numbers, as a model's blocks do, share one.

    The tree is cut from the top, and a group is split again while it holds most of the bytes. So "GPT" is split into
    "GPT/layer_*" and "GPT/head", and the first of these into "GPT/layer_*/attention" and "GPT/layer_*/mlp".
    """
    layered = [buffer for buffer, path in paths.items() if path]
    most_bytes = _MOSTLY * sum(sizes.values())
    if sum(sizes[buffer] for buffer in layered) < most_bytes:
        return {}
    titles: dict[Buffer, str] = {}
    waiting = [(layered, 0)]
    while waiting:
        buffers, depth = waiting.pop()
        whole_bytes = sum(sizes[buffer] for buffer in buffers)
        deeper_bytes = sum(sizes[buffer] for buffer in buffers if paths[buffer][depth:])
        if depth and (whole_bytes <= most_bytes or deeper_bytes <= _MOSTLY * whole_bytes):
            titles |= dict.fromkeys(buffers, _title({paths[buffer][:depth] for buffer in buffers}, depth))
        else:
            parts: dict[LayerPath, list[Buffer]] = {}
            for buffer in buffers:
                parts.setdefault(tuple(map(_unnumbered, paths[buffer][depth : depth + 1])), []).append(buffer)
            waiting += [(part, depth + 1) for part in parts.values()]
    return titles


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _title(members: set[LayerPath], depth: int) -> str:
    """Makes a title such as "GPT/layer_*/attention (8 layers)".

    What a split group holds outside its parts is its "own".
    """
    levels = [set(names) for names in zip(*members, strict=True)]
    path = "/".join(_unnumbered(min(names)) if len(names) > 1 else min(names) for names in levels)
    title = f"{path} ({len(members)} layers)" if len(members) > 1 else path
    return f"{title}, own" if len(levels) < depth else title
