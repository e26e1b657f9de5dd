"""Runs the small JAX programs of a script. The large ones are planned, and give stand-ins for their results."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from hloscope.fixes.scripts.jax_shrinking import MOST_TIMES_ITS_VALUES, handled_by
from hloscope.fixes.scripts.jax_step import JaxStep, with_results_placed
from hloscope.fixes.scripts.session import Session
from hloscope.model.targets import Target
from hloscope.model.units import MIB
from hloscope.runtime.dry.course import Course
from hloscope.runtime.dry.platform import answering_as
from hloscope.runtime.dry.stand_ins import LARGE_ARRAY_BYTES, StandIns
from hloscope.runtime.jax.outline import Outline, outline_of
from hloscope.runtime.jax.private.functions import zeros_of
from hloscope.runtime.jax.private.programs import Compiled, Diverted, Lowered, Program, is_committed
from hloscope.runtime.jax.target import lowering_for, platform_in_force, tracing_for
from hloscope.runtime.threads import outside_blocks

_LARGE_PROGRAM_BYTES = 256 * MIB
"""A program whose values add up to more than this is never run."""


class DryRun:
    def __init__(self, session: Session | None, course: Course, target: Callable[[], Target | None]) -> None:
        """Without a session, nothing is planned. `target` is asked late, since the script may set the pool's size."""
        self._session, self._course, self._target = session, course, functools.cache(target)
        self._stand_ins = StandIns(course.note_made_up, course.before_read)
        self._outlines: weakref.WeakKeyDictionary[Any, Outline] = weakref.WeakKeyDictionary()
        self._lowered: dict[Program, tuple[Lowered, bool]] = {}
        self._largest_bytes = LARGE_ARRAY_BYTES

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            self._stand_ins.watching(),
            handled_by(self),
            tracing_for(self._target, also_op_by_op=True),
            answering_as(self._target),
        ):
            yield

    def lower(self, program: Program) -> Lowered:
        return self._lower(program)[0]

    def _lower(self, program: Program) -> tuple[Lowered, bool]:
        """The flag says whether the program may run. Otherwise it is lowered for the target alone."""
        if program not in self._lowered:
            self._lowered[program] = self._lower_anew(program)
        return self._lowered[program]

    def _lower_anew(self, program: Program) -> tuple[Lowered, bool]:
        opened, target = self._opened(program), self._target()
        if opened is program and not _is_large(self._outline(program)):
            try:
                return program.lower(), True
            except NotImplementedError:  # the CPU lacks one of its ops
                if target is None:
                    raise
        with lowering_for(target) if target else contextlib.nullcontext():
            return opened.lower(platform_in_force()), False

    def _opened(self, program: Program) -> Program:
        """XLA would fold a constant of zeros away, so a stand-in that the program captures is made an argument."""
        return program.with_constants_as_arguments(self._stand_ins.__contains__)

    def _outline(self, program: Program) -> Outline:
        if program.jaxpr not in self._outlines:
            self._outlines[program.jaxpr] = outline_of(program)
        return self._outlines[program.jaxpr]

    def compile(self, program: Program, lowered: Lowered) -> Compiled:
        outline, may_run = self._outline(program), self._lower(program)[1]
        is_listed = self._plan(self._opened(program), outline)
        self._course.note_new_program(has_gradient=outline.has_gradient)
        real = self._compiled_here(lowered) if may_run else None
        run = real.executable.unsafe_call if real else None
        shell = real or _shell(program, lowered)
        first = len(shell.constants)

        def call(*arguments: Any) -> Sequence[Any]:
            if outline.has_gradient and not real:
                self._course.before_step(program.name)
            elif is_listed:
                self._course.before_repeat()
            results = program.jaxpr.out_avals
            if run and not any(each in self._stand_ins for each in arguments) and self._stand_ins.has_room_for(results):
                return list(run(*arguments))
            _consume_donated(program, arguments[first:])
            pairs = zip(results, shell.result_shardings, strict=False)
            return [self._stand_ins.made_up(aval, sharding, is_committed(lowered)) for aval, sharding in pairs]

        answers = {} if real else {"cost_analysis": lowered.cost_analysis}
        return Compiled(Diverted(shell.executable, call, answers), shell.constants)

    def _compiled_here(self, lowered: Lowered) -> Compiled | None:
        """An op with its own partitioning is lowered only now, so only now may the CPU turn out to lack it."""
        try:
            return lowered.compile({})  # with options, JAX gives an executable that is ours alone
        except jax.errors.JaxRuntimeError as error:
            if self._target() and NotImplementedError.__name__ in str(error):
                return None
            raise

    def _plan(self, program: Program, outline: Outline) -> bool:
        """A program is planned if it is large, might not fit, or is the largest so far. It says whether it was."""
        if self._session is None:
            return False
        target = self._target()
        step = JaxStep(program, outline, jax.local_devices()[0], target, lambda: target.pool_bytes if target else None)
        budget_bytes = self._session.options.budget_bytes or MOST_TIMES_ITS_VALUES * _LARGE_PROGRAM_BYTES
        least_bytes = min(self._largest_bytes, _LARGE_PROGRAM_BYTES, budget_bytes // MOST_TIMES_ITS_VALUES)
        if not outline.has_gradient and outline.value_bytes <= least_bytes:
            return False
        self._largest_bytes = max(self._largest_bytes, outline.value_bytes)
        self._session.edits_for(step)
        return True


def _is_large(outline: Outline) -> bool:
    """Training may take hours in little memory, so a gradient is computed only if it is tiny."""
    return outline.value_bytes > (LARGE_ARRAY_BYTES if outline.has_gradient else _LARGE_PROGRAM_BYTES)


def _shell(program: Program, lowered: Lowered) -> Compiled:
    """Compiles a program that is called like the given one and only makes zeros. JAX checks calls against it."""

    def zeros(*arguments: Any) -> list[Any]:
        return [_zeros(aval) for aval in program.jaxpr.out_avals]

    with outside_blocks():
        placed = with_results_placed(program, lowered).computing(zeros)
        return (
            replace(placed, donated=(False,) * len(program.donated), keeps_unused=True, options=()).lower().compile({})
        )


def _zeros(aval: Any) -> Any:
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return zeros_of(aval)


def _consume_donated(program: Program, arguments: Sequence[Any]) -> None:
    """A donated array is deleted only if a result can take its place."""
    results = {(aval.shape, aval.dtype) for aval in program.jaxpr.out_avals}
    for argument, is_donated in zip(arguments, program.donated, strict=True):
        if is_donated and isinstance(argument, jax.Array) and (argument.shape, argument.dtype) in results:
            argument.delete()
