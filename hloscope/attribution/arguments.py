"""Tells a step's weights from its optimizer state and its inputs, by data flow. Names only break ties.

A weight is an argument that the model reads and that has an update or a gradient among the results. Optimizer state is
read by the update alone. A frozen weight, as under LoRA, has no gradient, and is known by the tree that it lies in.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from hloscope.attribution.dependence import FROM_BACKWARD, Dependence, bit_of, parameters_in, trace_dependence
from hloscope.frameworks.base import Framework, Kind
from hloscope.frameworks.layer_names import role_suggested_by, tree_name
from hloscope.model.hlo import Instruction, Module
from hloscope.model.roles import Role


@dataclass(frozen=True)
class Arguments:
    """This is what is known of a step's arguments. Each mapping's keys are parameter numbers."""

    roles: Mapping[int, Role] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)
    first_readers: Mapping[int, str] = field(default_factory=dict)
    """This names the first op that combines each argument with another argument's values."""
    weight_of_state: Mapping[int, int] = field(default_factory=dict)
    """This gives the weight that each piece of optimizer state is kept for."""


def classify_arguments(module: Module, framework: Framework, captured_names: Mapping[int, str]) -> Arguments:
    """`captured_names` are what the process knew better than the dump, such as TensorFlow's variables."""
    parameters = module.parameters
    names = {n: i.op_name for n, i in parameters.items() if framework.kind(i.op_name) is not Kind.BOUNDARY}
    names |= captured_names
    dependence = trace_dependence(module, framework)
    roles = _outside_the_model(parameters, dependence)
    roles |= dict.fromkeys(_trained(parameters, dependence, roles, names), Role.WEIGHTS)
    frozen = _frozen(parameters, dependence, roles, names)
    for number in parameters.keys() - roles.keys():
        roles[number] = role_suggested_by(names.get(number, "")) or (Role.WEIGHTS if number in frozen else Role.INPUTS)
    return Arguments(roles, names, dependence.first_readers, _weight_of_state(parameters, dependence, roles))


def _outside_the_model(parameters: Mapping[int, Instruction], dependence: Dependence) -> dict[int, Role]:
    """What the update reads is optimizer state. What is updated without a gradient is a moving statistic."""
    read_by_update, carried = 0, Counter[str]()
    for shape, bits in dependence.results:
        if bits & FROM_BACKWARD:
            read_by_update |= bits
        else:
            carried[shape.text] |= bits
    roles = {}
    for number, parameter in parameters.items() if read_by_update else ():
        if bit_of(number) & read_by_update & ~dependence.read_by_model:
            roles[number] = Role.OPTIMIZER_STATE
        elif bit_of(number) & carried[parameter.shape.text] & ~dependence.read_by_model:
            roles[number] = Role.WEIGHTS
    return roles


def _trained(
    parameters: Mapping[int, Instruction], dependence: Dependence, known: dict[int, Role], names: dict[int, str]
) -> list[int]:
    """Picks as many arguments of each shape as there are results for, once the optimizer state has had its own."""
    spare = Counter(shape.text for shape, bits in dependence.results if bits & FROM_BACKWARD)
    spare.subtract(parameters[number].shape.text for number, role in known.items() if role is Role.OPTIMIZER_STATE)
    trained = []
    for number in sorted(parameters.keys() - known.keys(), key=lambda n: _likelihood(n, names)):
        shape = parameters[number].shape.text
        if spare[shape] > 0:
            spare[shape] -= 1
            trained.append(number)
    return trained


def _frozen(
    parameters: Mapping[int, Instruction], dependence: Dependence, known: dict[int, Role], names: dict[int, str]
) -> set[int]:
    """Finds the arrays that lie in one tree with trained weights, and that the model reads but nothing changes."""
    trees = {tree_name(names.get(number, "")) for number, role in known.items() if role is Role.WEIGHTS} - {""}
    changed = Counter[str]()
    for shape, bits in dependence.results:
        if not bits & FROM_BACKWARD and bits.bit_count() > 1:
            changed[shape.text] |= bits
    return {
        number
        for number, parameter in parameters.items()
        if tree_name(names.get(number, "")) in trees and parameter.shape.dimensions
        if bit_of(number) & dependence.read_by_model & ~changed[parameter.shape.text]
    }


def _likelihood(number: int, names: dict[int, str]) -> tuple[int, int]:
    """Sorts the likeliest weights first. People pass weights before the batch, and TensorFlow appends its variables."""
    if not names.get(number):
        return 1, -number
    return {Role.WEIGHTS: 0, None: 1}.get(role_suggested_by(names[number]), 2), number


def _weight_of_state(
    parameters: Mapping[int, Instruction], dependence: Dependence, roles: dict[int, Role]
) -> dict[int, int]:
    """Trees of weights and of their state have their leaves in the same order, and results keep that order."""
    weights: dict[str, list[int]] = {}
    for number in sorted(n for n, role in roles.items() if role is Role.WEIGHTS and n in dependence.first_readers):
        weights.setdefault(parameters[number].shape.text, []).append(number)
    state_bits = sum(bit_of(number) for number, role in roles.items() if role is Role.OPTIMIZER_STATE)
    found: dict[int, int] = {}
    for shape, updates in _new_weights(dependence, state_bits).items():
        for weight, bits in zip(weights.get(shape, ()), updates, strict=False):
            found |= {n: weight for n in parameters_in(bits) if parameters[n].shape.dimensions}
    return found


def _new_weights(dependence: Dependence, state_bits: int) -> dict[str, list[int]]:
    """Gives the state that each new weight reads, by shape. A weight reads all its own, and a new state only a part."""
    read: dict[str, list[int]] = {}
    for shape, bits in dependence.results:
        if bits & FROM_BACKWARD:
            read.setdefault(shape.text, []).append(bits & state_bits)
    most = {shape: max(map(int.bit_count, sets)) for shape, sets in read.items()}
    return {shape: list(dict.fromkeys(s for s in sets if s.bit_count() == most[shape])) for shape, sets in read.items()}
