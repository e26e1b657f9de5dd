"""One JAX program of a script, as a session and the search see it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from hloscope.analysis.explanation import Explanation
from hloscope.fixes.jax import drafts
from hloscope.fixes.jax.jitted import Change
from hloscope.fixes.jax.placement import WITHOUT_AUTOTUNING
from hloscope.fixes.jax.problem import JaxProblem, changing, options_for
from hloscope.fixes.plan import Edits
from hloscope.fixes.scripts.session import host_memory_bytes
from hloscope.fixes.search import Candidate
from hloscope.fixes.task import Task
from hloscope.frameworks.base import JAX
from hloscope.model.targets import Target
from hloscope.runtime.jax.function import JaxSubject
from hloscope.runtime.jax.outline import Outline, other_live_bytes
from hloscope.runtime.jax.private.programs import Compiled, Lowered, Program
from hloscope.runtime.jax.propagation import propagated_shardings
from hloscope.runtime.jax.target import lowering_for, platform_in_force
from hloscope.runtime.subject import Options
from hloscope.runtime.trials import DISABLED_PASSES, listed_in_flags

NO_DUMP = {"xla_dump_hlo_module_re": "^$"}


@dataclass
class _Subject(JaxSubject):
    """Its function is a `Program`. What it compiles for this process is kept, under the dump's folder."""

    kept: dict[str, Compiled] = field(default_factory=dict)

    def lower(self) -> Lowered:
        program: Program = self.function
        return program.lower(platform_in_force())

    def dump(self, directory: str, options: Options) -> None:
        self.kept[os.path.abspath(directory)] = self.compiled_into(directory, options)


class JaxStep:
    subject = JAX

    def __init__(
        self, program: Program, outline: Outline, device: Any, target: Target | None, pool: Callable[[], int | None]
    ) -> None:
        """`device` is the first local device of the program, and `pool` gives the memory that it is judged by."""
        self.name, self.structure, self.has_gradient = program.name, outline.structure, outline.has_gradient
        self.is_in_several_processes = jax.process_count() > 1
        self.pool_bytes = pool
        self._program, self._device, self._target = program, device, target
        self._compiled: dict[str, Compiled] = {}
        self._chosen: dict[Edits, Compiled] = {}
        self._edited: dict[Edits, Program] = {(): program}

    def other_bytes(self) -> int:
        return other_live_bytes(self._program, self._device)

    def started(self, directory: str, budget_bytes: int | None) -> tuple[JaxProblem, Candidate]:
        task, subject = Task(self._program, (), {}, self._target, directory), self._subject(self._program)
        if drafts.wants_drafts(task):
            files, before, _ = drafts.compile_original(task, subject, budget_bytes)
        else:
            files, before = task.explain(subject)
        return _Problem(task, before, self), Candidate((), (), files, before)

    def check(self, edits: Edits) -> None:
        self._program_with(edits)

    def keep(self, chosen: Candidate) -> bool:
        if compiled := self._compiled.get(os.path.abspath(chosen.files.directory)):
            self._chosen[chosen.edits] = compiled
        self._compiled.clear()
        return compiled is not None

    def compiled_with(self, edits: Edits) -> Compiled:
        return self._chosen.get(edits) or self._program_with(edits).lower().compile()

    def subject_with(self, change: Change, xla: Mapping[str, object]) -> JaxSubject:
        return self._subject(self._placed.computing(change(self._program.call)).with_options(xla))

    def _program_with(self, edits: Edits) -> Program:
        if edits not in self._edited:
            backend = self._target.backend if self._target else self._device.platform
            own = dict(self._program.options).get(DISABLED_PASSES)
            options = options_for(edits, backend, own.split(",") if own else listed_in_flags(DISABLED_PASSES))
            self._edited[edits] = self.subject_with(changing(edits), options).function
        return self._edited[edits]

    def _subject(self, program: Program) -> _Subject:
        return _Subject(program, (), {}, kept=self._compiled)

    @functools.cached_property
    def _placed(self) -> Program:
        """The results of an edited program must be sharded as the compiler would shard the original's."""
        if self._target:
            with lowering_for(self._target):
                return with_results_placed(self._program, self._program.lower(platform_in_force()))
        lowered = self._program.lower()
        if not _has_results_to_place(self._program, lowered):
            return self._program
        original = next(iter(self._compiled.values()), None) or lowered.compile(WITHOUT_AUTOTUNING | NO_DUMP)
        return replace(
            self._program, out_shardings=tuple(original.result_shardings[: len(self._program.out_shardings)])
        )


def with_results_placed(program: Program, lowered: Lowered) -> Program:
    """States the sharding of every result, without compiling."""
    if not _has_results_to_place(program, lowered) or lowered.mesh is None:
        return program
    found = propagated_shardings(lowered.compiler_ir(), lowered.result_avals, lowered.mesh)
    pairs = zip(program.out_shardings, found, strict=False)
    return replace(program, out_shardings=tuple(own if _is_stated(own) else inferred for own, inferred in pairs))


def _has_results_to_place(program: Program, lowered: Lowered) -> bool:
    return len(lowered.devices) > 1 and not all(map(_is_stated, program.out_shardings))


def _is_stated(sharding: Any) -> bool:
    return isinstance(sharding, jax.sharding.Sharding)


def pool_of(device: Any) -> int | None:
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory_bytes()


class _Problem(JaxProblem):
    def __init__(self, task: Task, before: Explanation, step: JaxStep) -> None:
        super().__init__(task, before, step.name)
        self._step = step

    def trace(self, change: Change) -> None:
        program: Program = self._task.function
        program.computing(change(program.call))

    def subject_with(self, change: Change, xla: Mapping[str, object]) -> JaxSubject:
        return self._step.subject_with(change, xla)
