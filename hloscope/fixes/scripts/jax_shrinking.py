"""Compiles each JAX program of a script with the edits that its session settles on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import jax

from hloscope.fixes.scripts.jax_step import JaxStep, pool_of
from hloscope.fixes.scripts.session import Session
from hloscope.frameworks.base import JAX
from hloscope.model.units import MIB
from hloscope.runtime.jax.outline import Outline, outline_of
from hloscope.runtime.jax.private.programs import Compiled, Handler, Lowered, Program, handling_programs
from hloscope.runtime.threads import shared

MOST_TIMES_ITS_VALUES = 4
"""Compiling adds copies and workspace, but a program was never seen to need this many times all its values."""
_NEGLIGIBLE_BYTES = MIB
"""The pool is not even looked at for a smaller program."""
_handlers: list[Handler] = []


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Holds for every thread. Of several blocks, the one that was entered last applies."""
    _handlers.append(handler)
    try:
        with _handling():
            yield
    finally:
        _handlers.remove(handler)


@shared
def _handling() -> AbstractContextManager[None]:
    return handling_programs(lambda: _handlers[-1])


@contextlib.contextmanager
def shrinking(session: Session) -> Iterator[None]:
    jax.clear_caches()  # a step that has run before would not be compiled again
    try:
        with handled_by(_Shrinking(session)):
            yield
    finally:
        if session.has_edited:
            jax.clear_caches()


class _Shrinking:
    def __init__(self, session: Session) -> None:
        self._session = session

    def lower(self, program: Program) -> Lowered:
        return program.lower()

    def compile(self, program: Program, lowered: Lowered) -> Compiled:
        device = next((each for each in lowered.devices if each.process_index == jax.process_index()), None)
        if device is None or device.platform != jax.default_backend():  # work on the host is not the card's concern
            return lowered.compile()
        outline = outline_of(program)
        step = JaxStep(program, outline, device, None, lambda: pool_of(device))
        if not self._concerns(step, outline):
            return lowered.compile()
        edits = self._session.edits_for(step)
        try:
            return step.compiled_with(edits)
        except Exception as error:
            if not edits or self._session.plans is not None:  # the other processes of a job follow the plan
                raise
            self._session.listener.say(f"{step.name} runs unchanged, since its edits failed ({error!r:.300}).")
            return lowered.compile()

    def _concerns(self, step: JaxStep, outline: Outline) -> bool:
        if self._session.plans is not None:
            return self._session.has_plan_for(JAX, step.name)
        if self._session.options.budget_bytes is None and outline.value_bytes < _NEGLIGIBLE_BYTES:
            return False
        budget_bytes = self._session.budget_for(step)[0]
        return budget_bytes is not None and MOST_TIMES_ITS_VALUES * outline.value_bytes > budget_bytes
