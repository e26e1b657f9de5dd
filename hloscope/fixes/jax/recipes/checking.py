"""Tries each guess on the user's own functions, and words the one that saves what the edit saves.

A guess is traced with its code in place of the user's. If the forecast for that trace is promising, it is compiled.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy

from hloscope.fixes.jax.ir.program import Block, Value
from hloscope.fixes.jax.recipes.guesses import Guess
from hloscope.fixes.jax.recipes.source import Splice, in_force
from hloscope.model.units import format_bytes

_TOLERANCE = 0.25
"""A recipe's compiled saving differs from the edit's by no more than this share."""
_LEAST_FORECAST = 0.5
"""A guess is compiled only if it is forecast to save this share of what the edit is forecast to."""
_MOST_GUESSES = 6
_MOST_COMPILATIONS = 2


@dataclass(frozen=True)
class Aim:
    """What some edits of a plan achieve, on top of those before them."""

    saving_bytes: int
    forecast_saving_bytes: int
    options: Mapping[str, object]


@dataclass
class Checker:
    """Takes a plan's edits in order. Each recipe is checked with the earlier ones in force."""

    trace: Callable[[], Block]
    forecast: Callable[[Block], int]
    compile: Callable[[Mapping[str, object]], int]
    block: Block
    allocated_bytes: int
    """This and `block` are of the step with the recipes so far."""
    accepted: list[Splice] = field(default_factory=list)

    def accept_one(self, guesses: Iterable[Guess], aim: Aim) -> Sequence[Splice] | None:
        for splices, block in itertools.islice(self._promising(guesses, aim), _MOST_COMPILATIONS):
            with contextlib.suppress(Exception), in_force([*self.accepted, *splices]):
                size_bytes = self.compile(aim.options)
                if abs(self.allocated_bytes - size_bytes - aim.saving_bytes) <= _TOLERANCE * aim.saving_bytes:
                    self.accepted, self.block, self.allocated_bytes = [*self.accepted, *splices], block, size_bytes
                    return splices
        return None

    def _promising(self, guesses: Iterable[Guess], aim: Aim) -> Iterator[tuple[Sequence[Splice], Block]]:
        limit_bytes = self.forecast(self.block) - _LEAST_FORECAST * aim.forecast_saving_bytes
        changed = {(each.file, line) for each in self.accepted for line in each.lines}
        free = (g for g in guesses if changed.isdisjoint((s.file, line) for s in g.splices for line in s.lines))
        for guess in itertools.islice(free, _MOST_GUESSES):
            if not guess.splices:  # only the options change
                yield (), self.block
                continue
            block = self._traced(guess.splices)
            if block is None or self.forecast(block) > limit_bytes:
                continue
            neater = self._traced(guess.neater) if guess.neater and guess.neater != guess.splices else None
            if neater and _forward_work(neater) == _forward_work(block):
                yield guess.neater, neater
            else:
                yield guess.splices, block

    def _traced(self, splices: Sequence[Splice]) -> Block | None:
        """The user's code and their library may raise anything at a wrong guess."""
        with contextlib.suppress(Exception), in_force([*self.accepted, *splices]):
            return self.trace()
        return None


def _forward_work(block: Block, *, is_nested: bool = False) -> set[int]:
    """Numbers each forward op by what it computes from what, so that two traces of one computation give one set.

    JAX may order a nested block's inputs otherwise, so they are known only by their shapes.
    """
    numbers = {value: hash(value.shape) if is_nested else at for at, value in enumerate(block.inputs)}

    def number_of(value: Value) -> int:
        if not value.is_constant:
            return numbers[value]
        is_scalar = not value.shape and isinstance(value.aval.dtype, numpy.dtype)
        return hash(numpy.asarray(value.constant).tobytes()) if is_scalar else id(value.constant)

    work: set[int] = set()
    for op in block.ops:
        plain = sorted((name, repr(own)) for name, own in getattr(op, "params", {}).items() if _is_plain(own))
        inside = [frozenset(_forward_work(body, is_nested=True)) for body in op.bodies]
        inputs = list(map(number_of, op.inputs))
        number = hash((op.name, *plain, *inside, *(sorted(inputs) if inside else inputs)))
        numbers.update((value, hash((number, at))) for at, value in enumerate(op.outputs))
        if not op.site.is_backward:
            work.add(number)
    return work


def _is_plain(parameter: object) -> bool:
    return all(map(_is_plain, parameter)) if isinstance(parameter, tuple) else isinstance(parameter, (int, float, str))


def option_lines(options: Mapping[str, object], *, has_own_jit_options: bool) -> list[str]:
    if has_own_jit_options:
        return ["# Give the step's jit this argument:", f"compiler_options={dict(options)!r}"]
    flags = " ".join(f"--{name}={str(own).lower() if isinstance(own, bool) else own}" for name, own in options.items())
    return ["# nnx.jit takes no compiler options, so set this in the environment:", f"XLA_FLAGS='{flags}'"]


def size_line(size_bytes: int, budget_bytes: int | None, basis: str) -> str:
    verdict = ", which is over the budget" if budget_bytes is not None and size_bytes > budget_bytes else ""
    return f"# Written so, the step needs {format_bytes(size_bytes)} ({basis}){verdict}."
