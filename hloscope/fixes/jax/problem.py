"""The JAX side of the search: which rewrites a program's findings propose, and how a candidate is compiled."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from hloscope.analysis.explanation import Explanation
from hloscope.dumps.files import ModuleFiles
from hloscope.fixes import search
from hloscope.fixes.jax.catalog import REWRITES
from hloscope.fixes.jax.edited import EditedFunction
from hloscope.fixes.jax.jitted import step_of
from hloscope.fixes.jax.program import Block
from hloscope.fixes.jax.replay import Choice, first_line, replayed, rewriting
from hloscope.fixes.jax.rewrite import Context, Rewrite, Rewritten
from hloscope.fixes.jax.rewrites import chunks
from hloscope.fixes.task import Task
from hloscope.frameworks.libraries import library_of
from hloscope.model.errors import HloscopeError
from hloscope.model.findings import Finding
from hloscope.runtime.jax_function import JaxSubject
from hloscope.runtime.jax_lowering import Call
from hloscope.runtime.trials import DISABLED_PASSES, listed_in

_KEEPS_BARRIERS_ON_CPU = (0, 11)
_OTHER_JIT = (
    "Nothing was changed, since the function is compiled by something other than jax.jit, nnx.jit or filter_jit."
)


@dataclass(frozen=True)
class State:
    block: Block | None = None
    """None for the user's function as it is."""
    choices: tuple[Choice, ...] = ()
    xla: Mapping[str, bool | int | str] = field(default_factory=dict)
    failure: str | None = None
    """Why the last edit could not be made."""

    def changed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return rewriting(function, lambda block: replayed(block, self.choices)) if self.choices else function


class JaxProblem:
    def __init__(self, task: Task) -> None:
        self._task, self._step = task, step_of(Call(task.function, task.args, task.kwargs))
        self._original: Block | None = None
        self.unedited = State()
        self.notes: list[str] = []

    def edited(self, state: State) -> EditedFunction:
        return EditedFunction(self._step, state.changed, state.xla)

    def compile(self, state: State) -> tuple[ModuleFiles, Explanation]:
        if state.failure:
            raise HloscopeError(state.failure)
        try:
            return self._task.explain(self._subject(self._step.placed_with(state.changed, state.xla)))
        except HloscopeError as error:
            raise HloscopeError(_cause_of(error)) from error

    def ladders(self, state: State, explanation: Explanation) -> Iterator[search.Ladder[State]]:
        block = state.block or self._traced()
        if block is None:
            return
        library, used = library_of(explanation.dump.optimised), [choice.rewrite for choice in state.choices]
        for rewrite, finding in _proposals(explanation):
            if rewrite.is_repeatable or rewrite not in used:
                yield _or_failure(self._ladder(state, block, rewrite, Context(explanation, finding, library)), rewrite)
        if self._original and not {chunks.REWRITE, chunks.THROUGHOUT}.issuperset(used[:1]):
            # The barriers of an earlier edit split the region that chunks could have taken in.
            anew = self._ladder(State(), self._original, chunks.THROUGHOUT, state.choices[0].context)
            yield _or_failure((replace(step, starts_over=True) for step in anew), chunks.REWRITE)

    def _ladder(self, state: State, block: Block, rewrite: Rewrite, context: Context) -> Iterator[search.Step[State]]:
        for rung, form in enumerate(rewrite.ladder(block, context)):
            choices = (*state.choices, Choice(rewrite, context, rung))
            xla = {**state.xla, **_options_for(form, context.explanation)}
            edited = replace(state, block=form.block, choices=choices, xla=xla)
            change = form.change if xla == state.xla else _with_options_shown(form.change, xla)
            yield search.Step(change, edited, is_refinement=form.is_refinement)

    def _traced(self) -> Block | None:
        """Through the user's own jit, so that static arguments, shardings and the target are as in a compilation."""

        def keep(block: Block) -> Block:
            self._original = block
            return block

        if not self._step.can_be_changed:
            self.notes.append(_OTHER_JIT)
        elif self._original is None:
            keeping = self._step.jitted_with(lambda pure: rewriting(pure, keep), {})
            try:
                self._subject(keeping).lower_for(self._task.target)
            except HloscopeError as error:
                self.notes.append(
                    f"Nothing was changed, since the function's trace cannot be rebuilt: {_cause_of(error)}"
                )
                self._original = None
        return self._original

    def _subject(self, jitted: Any) -> JaxSubject:
        return JaxSubject(jitted, *self._step.completed(self._task.args, self._task.kwargs))


def _with_options_shown(change: search.Change, xla: Mapping[str, object]) -> search.Change:
    """Whoever writes the edit by hand needs the same options to get the same saving."""
    code = f"jax.jit(step, compiler_options={dict(xla)!r})"
    return replace(change, code=f"{change.code}\n{code}  # which the saving needs" if change.code else code)


def _or_failure(ladder: search.Ladder[State], rewrite: Rewrite) -> Iterator[search.Step[State]]:
    """A rewrite that raises ends its own ladder, with a step that fails to compile, and the search goes on."""
    try:
        yield from ladder
    except Exception as error:
        name = rewrite.ladder.__module__.rpartition(".")[2]
        change = search.Change(name, f"Rewrite the program's {name}.", (), "")
        yield search.Step(change, State(failure=f"the edit could not be made ({first_line(error)})"))


def _cause_of(error: BaseException) -> str:
    """The user's function did compile, so the usual advice to check it would mislead."""
    while isinstance(error, HloscopeError) and error.__cause__:
        error = error.__cause__
    return str(error) if isinstance(error, HloscopeError) else first_line(error)


def _proposals(explanation: Explanation) -> list[tuple[Rewrite, Finding | None]]:
    """By the saving that the timeline's replay predicts for each finding, and then the guesses."""
    proposed: dict[Rewrite, Finding | None] = {}
    for finding in explanation.findings:
        for rewrite in REWRITES:
            if finding.cause in rewrite.causes:
                proposed.setdefault(rewrite, finding)
    guesses = [(rewrite, None) for rewrite in REWRITES if rewrite.is_worth_a_guess and rewrite not in proposed]
    return [*proposed.items(), *guesses]


def _options_for(form: Rewritten, explanation: Explanation) -> dict[str, bool | int | str]:
    """A list of disabled passes replaces the one before it, so it repeats those that the program was compiled with."""
    options = dict(form.xla)
    passes = [str(options[DISABLED_PASSES])] if DISABLED_PASSES in options else []
    if form.needs_barriers and explanation.dump.backend == "cpu" and jax.__version_info__ < _KEEPS_BARRIERS_ON_CPU:
        passes.append("cse_barrier_expander")
    if passes:
        earlier = listed_in(os.path.dirname(explanation.dump.path), DISABLED_PASSES)
        options[DISABLED_PASSES] = ",".join(dict.fromkeys([*earlier, *passes]))
    return options
