"""Finds the layer of the model that each buffer belongs to.

Flax linen and Keras open a name scope for each layer. NNX and Equinox do not, so there an op belongs to the layer whose
weight it reads, or else to that of its latest operand, as far as the call stack shows that it is still inside it. In
`gelu(block.up(x))`, the product reads `block.up.kernel` and belongs to `block/up`. The `gelu` runs after that layer's
call has returned, so it belongs to `block`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from hloscope.attribution.origins import Attribution
from hloscope.attribution.roles import Roles
from hloscope.frameworks.layer_names import is_layer_call, weight_keys
from hloscope.frameworks.libraries import KERAS, library_of
from hloscope.frameworks.names import op_family
from hloscope.frameworks.scope_counters import prefixes, scopes_show_counters, variables_show_counters, without_counter
from hloscope.memory.flow import Buffer
from hloscope.model.hlo import Frame, Instruction
from hloscope.model.roles import Layer, LayerPath, Role

_LEAST_SCOPES_PER_LAYER = 0.5
"""With fewer distinct scopes than this for each layer that the weights' paths show, scopes name only classes."""


class _Place(NamedTuple):
    path: LayerPath
    stack: list[Frame]
    """This is the stack of the op that read the layer's weight, or of the last op that left a layer."""
    is_weight: bool = False
    """This is true if the value is the weight itself, cast, sliced or transposed."""


class Layers:
    def __init__(self, attribution: Attribution, roles: Roles) -> None:
        self._attribution, self._roles, self._arguments = attribution, roles, roles.arguments
        self._timeline = attribution.timeline
        self._schedule = attribution.timeline.schedule
        self._real_paths: dict[LayerPath, LayerPath] = {}

    def of(self, buffer: Buffer) -> LayerPath:
        return self.real_path(self.call_of(buffer))

    def call_of(self, buffer: Buffer) -> LayerPath:
        """Gives the scopes as the dump has them. In TensorFlow, each call of a shared layer has its own."""
        if buffer.allocation.parameter is not None and buffer.start == 0:
            number = buffer.allocation.parameter
            of_weights = self._by_scope if self._has_scopes else self._by_path
            return of_weights.get(self._arguments.weight_of_state.get(number, number), ())
        if self._has_scopes:
            return self._schedule.framework.layers(self._attribution.op_name(buffer))
        place = self._places.get(self._attribution.maker(buffer))
        return place.path if place else ()

    def real_path(self, scopes: LayerPath) -> LayerPath:
        """Gives the layers' own names, without the counters that TensorFlow adds to make each scope unique."""
        if not scopes or not self._schedule.framework.has_unique_op_names:
            return scopes
        if self._counts_every_scope:
            return tuple(map(without_counter, scopes))
        if scopes not in self._real_paths:
            parent = self.real_path(scopes[:-1])
            own, earlier = (*parent, scopes[-1]), (*parent, without_counter(scopes[-1]))
            is_repeat = own != earlier and own not in self._reading_first and self._does_the_work_of(scopes, earlier)
            self._real_paths[scopes] = earlier if is_repeat else own
        return self._real_paths[scopes]

    def _does_the_work_of(self, scopes: LayerPath, layer: LayerPath) -> bool:
        """A layer's second call has the ops that read its weights, although it is the first to read none."""
        return any(
            ((*scopes, *path[len(layer) :]), op_family(self._arguments.first_readers[number])) in self._ops
            for number, path in self._by_scope.items()
            if path[: len(layer)] == layer
        )

    def with_real_names(self, op_name: str) -> str:
        """Puts each layer's own name in place of its scope in an op's name. A variable's name has them already."""
        if not self._schedule.framework.has_unique_op_names or op_name in self._argument_names:
            return op_name
        scopes, parts, at = self._schedule.framework.layers(op_name), op_name.split("/"), 0
        for scope, name in zip(scopes, self.real_path(scopes), strict=True):
            if scope in parts[at:]:
                at = parts.index(scope, at) + 1
                parts[at - 1] = name
        return "/".join(parts)

    @cached_property
    def _argument_names(self) -> set[str]:
        return set(self._arguments.names.values())

    @cached_property
    def _counts_every_scope(self) -> bool:
        names = self._arguments.names
        weights = [(scopes, weight_keys(names.get(number, ""))[:-1]) for number, scopes in self._by_scope.items()]
        if (shown := variables_show_counters(weights)) is not None:
            return shown
        return scopes_show_counters(self._by_scope.values()) and library_of(self._schedule.module) == KERAS

    @cached_property
    def _ops(self) -> set[tuple[LayerPath, str]]:
        module = self._attribution.locator.unoptimised or self._schedule.module
        names = {instruction.op_name for instruction in module.instructions()} if module else set()
        return {(self._schedule.framework.layers(name), op_family(name)) for name in names}

    @cached_property
    def _reading_first(self) -> set[LayerPath]:
        return prefixes(list(map(self._schedule.framework.layers, self._arguments.first_readers.values())))

    def tree(self, name: str) -> Layer:
        """Builds the tree of the bytes that each layer holds at the peak."""
        return _node(name, self.at_peak)

    @cached_property
    def at_peak(self) -> Mapping[LayerPath, int]:
        sizes: Counter[LayerPath] = Counter()
        for buffer, size_bytes in self._timeline.at_peak.items():
            sizes[self.of(buffer)] += size_bytes
        return sizes

    @cached_property
    def _weights(self) -> list[int]:
        return [number for number, role in self._arguments.roles.items() if role is Role.WEIGHTS]

    @cached_property
    def _by_scope(self) -> dict[int, LayerPath]:
        framework, readers = self._schedule.framework, self._arguments.first_readers
        return {number: framework.layers(readers.get(number, "")) for number in self._weights}

    @cached_property
    def _by_path(self) -> dict[int, LayerPath]:
        """Gives each weight's path without the leaf's own key, and without a common start such as "params"."""
        keys = {number: weight_keys(self._arguments.names.get(number, "")) for number in self._weights}
        paths = {number: path if path[-1:] and path[-1].endswith("]") else path[:-1] for number, path in keys.items()}
        if len(set(paths.values())) == 1:  # a flat tree, whose leaves are the layers
            paths = keys
        shared = len(commonprefix([path for path in paths.values() if path]))
        return {number: path[shared:] for number, path in paths.items()}

    @cached_property
    def _has_scopes(self) -> bool:
        scopes, paths = (set(found.values()) - {()} for found in (self._by_scope, self._by_path))
        return self._schedule.framework.has_unique_op_names or len(scopes) >= _LEAST_SCOPES_PER_LAYER * len(paths)

    @cached_property
    def _places(self) -> dict[Buffer, _Place]:
        flow = self._timeline.flow
        places = {
            buffer: _Place(self._by_path[buffer.allocation.parameter], [], is_weight=True)
            for buffer in self._timeline.residents
            if buffer.allocation.parameter in self._by_path and buffer.allocation.parameter is not None
        }
        for step, read in flow.inputs.items():
            instruction = self._schedule.steps[step]
            makers = [self._attribution.maker(buffer) for buffer in read]
            if instruction and (place := self._place(instruction, makers, places)):
                places.update(dict.fromkeys(flow.results.get(instruction.name, {}).values(), place))
        return places

    def _place(self, instruction: Instruction, read: list[Buffer], places: dict[Buffer, _Place]) -> _Place | None:
        known = [buffer for buffer in read if buffer in places]
        if not known:
            return None
        # A backward op belongs with the weight or the activation that it reads, not with the next layer's cotangent.
        chosen = max(known, key=lambda b: (places[b].is_weight and b.size_bytes, not b.after_forward, b.start))
        place, stack = places[chosen], self._stack(instruction)
        if not place.is_weight:
            return _after_returns(place, stack)
        is_weight = all(
            buffer in places and places[buffer].is_weight for buffer in read if buffer.value.shape.dimensions
        )
        return _Place(place.path, stack, is_weight)

    def _stack(self, instruction: Instruction) -> list[Frame]:
        located, module = self._attribution.located_op(instruction), self._schedule.module
        return module.stack(located.location) if module and located else []


def _after_returns(place: _Place, stack: list[Frame]) -> _Place:
    """Moves a place one level up for each layer's call that has returned since, but not out of the outermost one."""
    if not stack:
        return place
    shared = len(commonprefix([[f"{f.source} {f.function}" for f in each] for each in (place.stack, stack)]))
    # Where the stacks part, both are still in one function.
    returned = sum(1 for frame in place.stack[shared + 1 :] if is_layer_call(frame.function))
    return _Place(place.path[: max(len(place.path) - returned, 1)], stack[: shared + 1]) if returned else place


def _node(name: str, sizes: Mapping[LayerPath, int]) -> Layer:
    below: dict[str, dict[LayerPath, int]] = {}
    for path, size_bytes in sizes.items():
        if path:
            below.setdefault(path[0], {})[path[1:]] = size_bytes
    children = sorted((_node(*item) for item in below.items()), key=lambda child: (-child.bytes, child.name))
    return Layer(name, sum(sizes.values()), tuple(children))
