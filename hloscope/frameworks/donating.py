"""Writes the call that donates some of a JAX module's parameters."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from hloscope.frameworks.names import function_name
from hloscope.model.hlo import Module

_FILTER_JIT = "dynamic_nodonate"
"""eqx.filter_jit packs the user's arguments into this one, under the keys 'first' and 'rest'."""
_NNX_JIT = re.compile(r"flax[/\\]nnx[/\\]transforms[/\\]compilation\.py$")
# params['w'], state.step, and for a function of *args or **kwargs, args[0]['w'] and kwargs['cache']
_ARGUMENT = re.compile(r"args\[(?P<position>\d+)\]|kwargs\[\\?'(?P<keyword>\w+)|(?P<name>[^\W\d]\w*)")


def donating_call(module: Module, names: Mapping[int, str], donated: Collection[int]) -> str | None:
    """`names` and `donated` go by parameter number. There is no call if the dump does not name the arguments."""
    if call := _with_filter_jit(module, donated):
        return call
    arguments = {number: _argument(name) for number, name in sorted(names.items())}
    wanted = list(dict.fromkeys(arguments.get(number) for number in sorted(donated)))
    if not wanted or None in wanted:
        return None
    jit = "nnx.jit" if any(_NNX_JIT.search(frame.source.file) for frame in module.frames.values()) else "jax.jit"
    return _with_jit(f"{jit}({_function(module)}", wanted, list(dict.fromkeys(arguments.values())))


def _with_filter_jit(module: Module, donated: Collection[int]) -> str | None:
    """This goes by the module's own argument names, since a capture replaces them with the user's."""
    names = (parameter.op_name for number, parameter in module.parameters.items() if number in donated)
    packed = [name for name in names if name.startswith(_FILTER_JIT)]
    if not packed:
        return None
    mode = "all" if any("first" in name.partition("]")[0] for name in packed) else "all-except-first"
    return f'eqx.filter_jit({_function(module)}, donate="{mode}"), which gives away the batch too'


def _function(module: Module) -> str:
    name = function_name(module.name)
    return name if name.isidentifier() and "lambda" not in name else "step"


def _argument(name: str) -> int | str | None:
    match = _ARGUMENT.match(name)
    if match is None:
        return None
    return int(match["position"]) if match["position"] else match["keyword"] or match["name"]


def _with_jit(call: str, wanted: list[int | str | None], every: list[int | str | None]) -> str | None:
    """Static and unused arguments are not in the dump, so a name is certain and a position is not."""
    if all(isinstance(argument, str) for argument in wanted):
        return (
            f"{call}, donate_argnames={tuple(wanted)}). That is donate_argnums={tuple(map(every.index, wanted))}, "
            "unless a static or unused argument comes before them"
        )
    if isinstance(every[0], int) and all(isinstance(argument, int) for argument in wanted):
        return f"{call}, donate_argnums={tuple(wanted)})"
    return None
