"""The variables from which a search for arrays starts: globals, locals, a notebook's outputs and a kept traceback."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..patching import is_ours, is_users

# IPython keeps each result under several names. They are all reported as Out[n].
_NOTEBOOK_NAMES = re.compile(r"_{1,3}|_\d+|_oh|Out|_ih|In|_i+\d*")
_FRAMEWORK = re.compile(r"[/\\](?:jax[/\\]_src|tensorflow[/\\]python)[/\\]")
_is_users = functools.lru_cache(maxsize=None)(is_users)


class Root(NamedTuple):
    name: str
    scope: str
    """This is the function that has the variable, or empty for a global."""
    kind: str
    """This is "variable", "output" for Out[n], "traceback", or "library" for a local of a library's function."""
    value: Any


def roots(failure: Any) -> list[list[Root]]:
    """Lists the variables in groups. An array belongs to the first group that reaches it.

    `failure` is the traceback of the error that has just ended the code, or None. Its frames count as running.
    """
    # No variable here may hold this function's own frame: the cycle would keep its callers' arrays alive.
    frames = [frame for stack in map(_stack_of, sys._current_frames().values()) for frame in stack]
    frames += _from_first_users(_frames_of(failure))
    own = [frame for frame in frames if _is_users(frame.f_code.co_filename)]
    spaces = [getattr(sys.modules.get("__main__"), "__dict__", {}), *(frame.f_globals for frame in own)]
    spaces = list({id(space): space for space in spaces}.values())
    variables = [root for space in spaces for root in _globals(space, "")]
    variables += [root for frame in own for root in _locals(frame, "variable")]
    imported = [
        root
        for name in _users_modules(len(sys.modules))
        for root in _globals(getattr(sys.modules.get(name), "__dict__", {}), f"{name}.")
    ]
    outputs = [
        Root(f"Out[{number}]", "", "output", value)
        for space in spaces
        if isinstance(space.get("_oh"), dict)
        for number, value in list(space["_oh"].items())
    ]
    kept = _from_first_users(_frames_of(getattr(sys, "last_traceback", None)))
    # A framework's own functions only pass the step's arguments along.
    libraries = [each for each in frames if each not in own and not _FRAMEWORK.search(each.f_code.co_filename)]
    return [
        variables,
        imported + outputs,
        [root for frame in kept for root in _locals(frame, "traceback")],
        [root for frame in libraries for root in _locals(frame, "library")],
    ]


def locals_of(frame: Any) -> dict[str, Any]:
    """Copies a function's variables, and leaves the frame as it was.

    Before Python 3.13, reading `f_locals` stores a snapshot in the frame, which would keep its arrays alive. So the
    snapshot is emptied. A debugger or `locals()` shares that snapshot, and a frame that may do so is not read.
    """
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if inspect.isroutine(frame.f_trace) or _sees_its_locals(frame.f_code):
        return {}
    snapshot = frame.f_locals
    copy = dict(snapshot)
    snapshot.clear()
    return copy


@functools.lru_cache(maxsize=1024)
def _sees_its_locals(code: Any) -> bool:
    """Tells whether the code calls `locals`, `exec`, or `vars` with no argument."""
    if not {"locals", "exec", "vars"}.intersection(code.co_names):
        return False
    ops = list(dis.get_instructions(code))
    return any(
        op.opname == "LOAD_GLOBAL"
        and (op.argval in ("locals", "exec") or (op.argval == "vars" and "CALL" in then.opname))
        for op, then in zip(ops, ops[1:])  # noqa: B905, RUF007 - Python 3.8 has neither `strict` nor `pairwise`
    )


def _stack_of(top: Any) -> list[Any]:
    return _from_first_users([frame for frame, _ in traceback.walk_stack(top)][::-1])


def _frames_of(trace: Any) -> list[Any]:
    return [frame for frame, _ in traceback.walk_tb(trace)]


def _from_first_users(stack: list[Any]) -> list[Any]:
    """Whatever launched the user's code, such as a test runner or a notebook's kernel, holds none of its arrays."""
    first = next((at for at, frame in enumerate(stack) if _is_users(frame.f_code.co_filename)), len(stack))
    return [frame for frame in stack[first:] if not is_ours(frame.f_code.co_filename)]


def _locals(frame: Any, kind: str) -> Iterator[Root]:
    return (Root(name, frame.f_code.co_name, kind, value) for name, value in locals_of(frame).items())


def _globals(space: dict[str, Any], prefix: str) -> Iterator[Root]:
    is_notebook = "_oh" in space
    for name, value in list(space.items()):
        if (
            isinstance(name, str)
            and not name.startswith("__")
            and not (is_notebook and _NOTEBOOK_NAMES.fullmatch(name))
        ):
            yield Root(prefix + name, "", "variable", value)


@functools.lru_cache(maxsize=1)
def _users_modules(module_count: int) -> list[str]:
    """The count is the cache's key, so that thousands of modules are looked through only after an import."""
    names = []
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), type(sys)) and name != "__main__":
            file = object.__getattribute__(module, "__dict__").get("__file__")  # a lazy module must stay unloaded
            if isinstance(file, str) and _is_users(file):
                names.append(name)
    return names


def is_users_module(name: object) -> bool:
    return name == "__main__" or name in _users_modules(len(sys.modules))
