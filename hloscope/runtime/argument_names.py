"""Names a module's parameters where the dump does not: TensorFlow's variables, and the leaves of flattened models.

A wrong name is worse than none, so every name is checked against its parameter's shape.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hloscope.model.dump import Dump
from hloscope.model.hlo import Instruction

Traced = tuple[str, Sequence[Sequence[Any]]]
"""A traced TensorFlow function is given by its name, and the name and dimensions of each of its inputs."""
_MOST_TRACED = 256  # more than a captured block compiles
RECENTLY_TRACED: deque[Traced] = deque(maxlen=_MOST_TRACED)
"""These are the functions that this process has dumped. TensorFlow numbers its functions, so no two have one name."""


class Leaf(NamedTuple):
    path: str
    dimensions: tuple[int, ...]


def leaf_names(dump: Dump, leaves: Mapping[str, Leaf]) -> dict[int, str]:
    """Names the parameters after a model's leaves, which are keyed by the name that JAX gives the parameter."""
    lists = {name.rpartition("[")[0] for name in leaves}
    own = [parameter for parameter in _parameters(dump) if parameter.op_name.rpartition("[")[0] in lists]
    agree = all(p.op_name in leaves and leaves[p.op_name].dimensions == p.shape.dimensions for p in own)
    return {parameter.parameter_number: leaves[parameter.op_name].path for parameter in own} if agree else {}


def variable_names(dump: Dump, functions: Iterable[Traced]) -> dict[int, str]:
    """Names the parameters after a TensorFlow function's variables, where their shapes leave no doubt.

    XLA leaves out the inputs that it needs as constants, so the parameters are a subsequence of the inputs. They are
    matched from the front and from the back, and named where both agree. With inputs of the shapes A, B, B, C and
    parameters A, B, C, the first and the last get a name, and the second could be either B.
    """
    # The function __inference_step_12 becomes the module a_inference_step_12__.34.
    own = (inputs for name, inputs in functions if re.match(rf"a?_*{re.escape(name.lstrip('_'))}(?!_?\d)", dump.name))
    if not (inputs := next(own, ())):
        return {}
    wanted, offered = [p.shape.dimensions for p in _parameters(dump)], [tuple(shape) for _, shape in inputs]
    earliest, from_the_end = _positions(wanted, offered), _positions(wanted[::-1], offered[::-1])
    if earliest is None or from_the_end is None:
        return {}
    latest = [len(offered) - 1 - at for at in reversed(from_the_end)]
    return {number: str(inputs[at][0]) for number, at in enumerate(earliest) if at == latest[number] and inputs[at][0]}


def _positions(wanted: list[tuple[int, ...]], offered: list[tuple[int, ...]]) -> list[int] | None:
    """Returns the first place of each shape after that of the one before. It is None if one has no place."""
    rest = enumerate(offered)
    found = [next((at for at, shape in rest if shape == each), -1) for each in wanted]
    return None if -1 in found else found


def _parameters(dump: Dump) -> list[Instruction]:
    module = dump.unoptimised or dump.optimised
    return [module.parameters[number] for number in sorted(module.parameters)] if module else []
