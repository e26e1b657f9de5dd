"""Finds the repeated blocks of a model, from the layer tree and the call stacks of its saved values.

Where name scopes exist, blocks are sibling layers whose names differ only in a number, such as `Block_0` and `Block_1`.
Call stacks carry no count of calls, so a function is known to repeat by the order of its saved values: if `block` saves
values on lines 4, 5, 4, 5, it was called twice or it loops. The source text tells which. A function that loops by
itself is the whole model, and its loop is reported in place of a call.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from hloscope.causes.evidence import Evidence
from hloscope.memory.flow import Buffer
from hloscope.model.hlo import Frame, Source
from hloscope.model.roles import LayerPath

_COUNTER = re.compile(r"_?\d+")
_LEAST_COVER = 0.5
"""Blocks that hold less than this share of the saved bytes are not what the model is made of."""
_LEAST_NAMED_SHARE = 0.15
"""A function that holds less of the saved bytes is not worth naming beside the others."""


class Function(NamedTuple):
    file: str
    name: str


class Call(NamedTuple):
    """A function that is called once for each block."""

    function: Function
    lines: list[Source]
    """These are the lines that call the function."""
    values: list[Buffer]
    may_be_whole_model: bool
    """This is true if the function's source is not at hand, so what repeats may be a loop inside it."""


class Loop(NamedTuple):
    """A Python loop whose body holds the layers, with no function for a block."""

    line: Source
    trips: int


class Blocks(NamedTuple):
    calls: list[Call]
    """The call that holds most comes first. The list is empty where the stacks show no repeated function."""
    layers: list[str]
    """These are the blocks' names in the layer tree, if it shows any."""
    starts: list[int]
    """The list has one step in each block, in order, and is empty where no blocks were found."""
    outside: set[Buffer]
    """These saved values are known to be made between the blocks."""
    loop: Loop | None


def find_blocks(evidence: Evidence, saved: list[Buffer]) -> Blocks:
    saved = sorted(saved, key=lambda buffer: buffer.start)
    in_layer = _repeated_layers(evidence, saved)
    stacks = {buffer: _stack(evidence, buffer) for buffer in saved}
    repeating = _repeating_functions(stacks, in_layer)
    own_loops = {function: _own_loop(evidence, function, values, stacks) for function, values in repeating.items()}
    whole = {
        f for f, loop in own_loops.items() if loop or (loop is None and _is_root_module(evidence, f, repeating[f]))
    }
    calls = _repeated_calls(stacks, {f: loop is None for f, loop in own_loops.items() if f not in whole})
    inside = {buffer for call in calls for buffer in call.values}
    outside = {buffer for buffer, stack in stacks.items() if calls and stack and buffer not in inside}
    if in_layer:
        starts = _layer_starts({buffer: path for buffer, path in in_layer.items() if buffer not in outside})
    else:
        starts = sorted(step for call in calls for step in _call_starts(call.function, call.values, stacks))
    named = [call for call in calls if total_bytes(call.values) >= _LEAST_NAMED_SHARE * total_bytes(saved)]
    layers = list(dict.fromkeys(evidence.layers.real_path(path)[-1] for path in in_layer.values()))
    loops = [
        Loop(Source(function.file, line), len(_call_starts(function, repeating[function], stacks)))
        for function, line in own_loops.items()
        if line and total_bytes(repeating[function]) >= _LEAST_COVER * total_bytes(saved)
    ]
    return Blocks(named, layers, starts, outside, loops[0] if loops and not calls and not layers else None)


def _own_loop(
    evidence: Evidence, function: Function, values: list[Buffer], stacks: dict[Buffer, tuple[Frame, ...]]
) -> int | None:
    """Gives the line of a loop by which the function repeats its ops, 0 if it has none, and None if that is unknown.

    Such a function may be the whole model. A checkpoint around that saves nothing, since its backward pass starts at
    once, and needs every value again.
    """
    ends = (Source(function.file, _site(function, stacks[buffer])[0]) for buffer in (values[0], values[-1]))
    first, last = map(evidence.loop_around, ends)
    return last and first


def _is_root_module(evidence: Evidence, function: Function, values: list[Buffer]) -> bool:
    """Flax linen names the outermost scope after the model's class."""
    roots = {evidence.layers.call_of(buffer)[:1] for buffer in values} - {()}
    return roots == {tuple(function.name.split(".")[-2:-1])}


def total_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size_bytes for buffer in buffers)


def _stack(evidence: Evidence, buffer: Buffer) -> tuple[Frame, ...]:
    """Gives the user's frames around the op that made the buffer, outermost first."""
    op = evidence.attribution.named_op(buffer)
    return evidence.attribution.locator.stack(op)[::-1] if op else ()


def _repeated_layers(evidence: Evidence, saved: list[Buffer]) -> dict[Buffer, LayerPath]:
    """Finds each value's block: the outermost layer with sublayers and a sibling that differs only in a number."""
    paths = {buffer: evidence.layers.call_of(buffer) for buffer in saved}
    composite = {path[:depth] for path in set(paths.values()) for depth in range(1, len(path))}
    kinds = {path: (path[:-1], _COUNTER.sub("", path[-1])) for path in composite}
    counts = Counter(kinds.values())
    repeated = {path for path, kind in kinds.items() if counts[kind] > 1}
    found = {}
    for buffer, path in paths.items():
        if block := next((path[:end] for end in range(1, len(path) + 1) if path[:end] in repeated), None):
            found[buffer] = block
    return found if total_bytes(found) >= _LEAST_COVER * total_bytes(saved) else {}


def _layer_starts(in_layer: dict[Buffer, LayerPath]) -> list[int]:
    """Gives the step at which each application of a layer makes the last of its largest values."""
    largest: Counter[LayerPath] = Counter()
    for buffer, path in in_layer.items():
        largest[path] = max(largest[path], buffer.size_bytes)
    anchors = [buffer for buffer, path in in_layer.items() if buffer.size_bytes == largest[path]]
    return [list(run)[-1].start for _, run in groupby(anchors, in_layer.__getitem__)]


def _repeated_calls(stacks: dict[Buffer, tuple[Frame, ...]], repeated: dict[Function, bool]) -> list[Call]:
    """Each value goes to the outermost repeated function around it. `repeated` says which may be the whole model."""
    calls: dict[Function, Call] = {}
    for buffer, stack in stacks.items():
        # The outermost frame is what was compiled, or its caller.
        if depth := next((at for at, frame in enumerate(stack) if at and _function(frame) in repeated), None):
            function = _function(stack[depth])
            call = calls.setdefault(function, Call(function, [], [], repeated[function]))
            call.values.append(buffer)
            if stack[depth - 1].source not in call.lines:
                call.lines.append(stack[depth - 1].source)
    if sum(total_bytes(call.values) for call in calls.values()) < _LEAST_COVER * total_bytes(stacks):
        return []
    return sorted(calls.values(), key=lambda call: -total_bytes(call.values))


def _repeating_functions(
    stacks: dict[Buffer, tuple[Frame, ...]], in_layer: dict[Buffer, LayerPath]
) -> dict[Function, list[Buffer]]:
    beneath: dict[Function, list[Buffer]] = {}
    for buffer, stack in stacks.items():
        for function in dict.fromkeys(map(_function, stack)):
            beneath.setdefault(function, []).append(buffer)
    return {function: values for function, values in beneath.items() if _repeats(function, values, stacks, in_layer)}


def _repeats(
    function: Function, values: list[Buffer], stacks: dict[Buffer, tuple[Frame, ...]], in_layer: dict[Buffer, LayerPath]
) -> bool:
    """A stack has no count of calls. But a function comes back to its first and last op only by a call or a loop."""
    sites = [site for site, _ in groupby(_site(function, stacks[buffer]) for buffer in values)]
    # The last block may save one value more, for what follows it.
    if sites.count(sites[0]) < 2 or (sites.count(sites[-1]) < 2 and values[-1] not in in_layer):
        return False
    layers = {in_layer[buffer] for buffer in values if buffer in in_layer}
    return len(layers) < 2 * len(_call_starts(function, values, stacks))  # else each call spans several blocks


def _call_starts(function: Function, values: list[Buffer], stacks: dict[Buffer, tuple[Frame, ...]]) -> list[int]:
    """Gives a step for each time that the function comes to the place in it that saves most."""
    sites = {buffer: _site(function, stacks[buffer]) for buffer in values}
    sizes: Counter[tuple[int, int]] = Counter()
    for buffer, site in sites.items():
        sizes[site] += buffer.size_bytes
    heaviest = sizes.most_common(1)[0][0]
    return [next(run).start for site, run in groupby(values, sites.__getitem__) if site == heaviest]


@lru_cache(maxsize=1 << 12)
def _function(frame: Frame) -> Function:
    return Function(frame.source.file, frame.function)


def _site(function: Function, stack: tuple[Frame, ...]) -> tuple[int, int]:
    frame = next(frame for frame in stack if frame.function == function.name and frame.source.file == function.file)
    return frame.source.line, frame.column
