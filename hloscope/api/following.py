"""`shrinking`, and what `hloscope run` starts inside a script's process for --shrink, --plan and --dry-run."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any, Protocol

from hloscope.api.analysis import Path
from hloscope.api.shrinking import budget_in_bytes
from hloscope.api.targets import current_target
from hloscope.dumps.output import write_atomically
from hloscope.dumps.source_text import SourceText
from hloscope.fixes.account import Account
from hloscope.fixes.plan import Plan, add_plans, plans_text, read_plans
from hloscope.fixes.scripts.frameworks import FRAMEWORKS, dry_running, shrinking_in
from hloscope.fixes.scripts.session import Session
from hloscope.fixes.search import Change, Outcome
from hloscope.model.errors import HloscopeError
from hloscope.model.script import PLAN_NAME, ScriptOptions, ScriptProgram
from hloscope.model.targets import Target
from hloscope.render.terminal.progress import progress_bar
from hloscope.render.terminal.shrink import short_account
from hloscope.render.words import printable
from hloscope.runtime.agent.patching import once_imported
from hloscope.runtime.dry.course import Course
from hloscope.runtime.targets.names import target_named


class ShrunkSteps:
    """What `shrinking` yields. `plans` has one entry for each large step that the block has compiled so far."""

    def __init__(self) -> None:
        self.plans: list[Plan] = []

    def save(self, path: Path) -> None:
        """Write the edits of all steps as one plan, for `shrinking(plan=)` or `hloscope run --plan`."""
        write_atomically(path, plans_text(self.plans))


@contextlib.contextmanager
def shrinking(budget: int | float | str | None = None, plan: Plan | Path | None = None) -> Iterator[ShrunkSteps]:
    """Inside the block, a step that would not fit is rewritten before it first runs, in any thread.

    `budget` (bytes, or text such as "16GiB") is for one step's allocated bytes. By default it is what the pool has
    left beside the other live arrays. With a `plan`, its edits are made and nothing is searched. JAX's in-memory
    caches are cleared on entry, and again on exit if a step was rewritten, so that outside the block it is as it was.

    >>> import jax, jax.numpy as jnp
    >>> with shrinking(budget="512KiB") as steps:
    ...     nearest = jax.jit(lambda x: jnp.sort(x @ x.T)[:, -2])(jnp.ones((512, 8)))
    >>> [edit.kind for plan in steps.plans for edit in plan.edits]
    ['chunk']
    """
    if current_target():
        raise HloscopeError("shrinking() runs the steps, and nothing can run on a target. Use shrink() there.")
    options = ScriptOptions(searches=plan is None, budget_bytes=budget_in_bytes(budget))
    steps = ShrunkSteps()
    listener = _Listener(lambda _, own: steps.plans.append(own))
    session = Session(options, listener, None if plan is None else read_plans(plan))
    with contextlib.ExitStack() as stack:

        def enter(package: str) -> None:
            stack.enter_context(shrinking_in(package, session))

        for package in FRAMEWORKS:
            stack.enter_context(once_imported(package, functools.partial(enter, package)))
        yield steps


class Agent(Protocol):
    """This is what the agent of `hloscope run` offers in the script's process."""

    @property
    def folder(self) -> str: ...

    def report(self, key: str, value: object) -> None: ...

    def stop(self) -> None: ...


def follower(settings: Mapping[str, Any], agent: Agent) -> Callable[[str], AbstractContextManager[None]]:
    """Gives the function that follows one framework, which is called once that has been imported."""
    script = settings["script"]
    options, plans, programs = ScriptOptions(**script["options"]), list[Plan](), list[object]()

    def store(program: ScriptProgram, plan: Plan) -> None:
        plans.append(plan)
        programs.append(asdict(program))
        agent.report("programs", programs)
        if options.searches and any(each.edits for each in plans):
            add_plans(os.path.join(settings["folder"], PLAN_NAME), plans)

    def end(reason: str, is_early: bool) -> None:
        agent.report("dry_ending", {"reason": reason, "is_early": is_early})
        agent.stop()

    def target() -> Target | None:
        return target_named(script["target"]) if script["target"] else None

    given = read_plans(options.plan_path) if options.plan_path else None
    session = Session(
        options, _Listener(store), given, lambda: agent.folder, script["scratch"], settings["limit_bytes"]
    )
    if not options.is_dry:
        return functools.partial(shrinking_in, session=session)
    is_planning = settings["mode"] == "dump"  # otherwise eager mode is measured, and the agent counts the steps
    course = Course(script["started_ns"], settings["steps"] if is_planning else None, end)
    agent.report("written", course.guard.written)
    return functools.partial(dry_running, session=session if is_planning else None, course=course, target=target)


class _Listener:
    def __init__(self, settled: Callable[[ScriptProgram, Plan], None]) -> None:
        self._settled = settled

    def say(self, message: str) -> None:
        print(f"hloscope: {printable(message)}", file=sys.stderr, flush=True)

    def searching(self, budget_bytes: int) -> AbstractContextManager[Callable[[Sequence[Change], Outcome], None]]:
        return progress_bar(budget_bytes)

    def edited(self, name: str, account: Account) -> None:
        source_text = SourceText(os.curdir, None, account.before.record.quotes)
        print(f"hloscope: {printable(name)}: {short_account(account, source_text)}\n", file=sys.stderr, flush=True)

    def settled(self, program: ScriptProgram, plan: Plan) -> None:
        self._settled(program, plan)
