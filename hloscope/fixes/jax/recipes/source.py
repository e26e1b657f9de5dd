"""The user's source: the calls that made an op, and changes to them, which can be tried without writing a file."""

from __future__ import annotations

import ast
import contextlib
import gc
import importlib
import itertools
import linecache
import os
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from hloscope.fixes.jax.ir.program import Op
from hloscope.frameworks.layer_names import is_layer_call
from hloscope.frameworks.locator import is_library, is_own_call

_IMPORTS = {
    "jax": ("jax", "import jax"),
    "flax.linen": ("nn", "from flax import linen as nn"),
    "flax.nnx": ("nnx", "from flax import nnx"),
    "equinox": ("eqx", "import equinox as eqx"),
}
"""For a file that lacks a module, this has the usual name and the line that imports it."""


class File:
    def __init__(self, path: str) -> None:
        self.path, self.text = path, "".join(linecache.getlines(path))
        self.calls = {
            (node.end_lineno, node.end_col_offset): node
            for node in ast.walk(ast.parse(self.text))
            if isinstance(node, ast.Call)
        }
        self.scope: dict[str, Any] = next((function.__globals__ for function in self._functions()), {})

    def _functions(self) -> list[FunctionType]:
        """A closure or a decorated method has no name by which to reach it, so the collector's list is searched."""
        return [
            each for each in gc.get_objects() if type(each) is FunctionType and each.__code__.co_filename == self.path
        ]

    def text_of(self, node: ast.AST) -> str:
        return ast.get_source_segment(self.text, node) or ""

    def value_of(self, node: ast.AST) -> Any:
        """Looks up a global name such as `lax.scan`. Anything else gives None."""
        if isinstance(node, ast.Attribute):
            owner = self.value_of(node.value)
            return getattr(owner, node.attr, None) if isinstance(owner, type(ast)) else None
        return self.scope.get(node.id) if isinstance(node, ast.Name) else None

    def name_of(self, module: str) -> str:
        wanted = importlib.import_module(module)
        return next((name for name, value in self.scope.items() if value is wanted), _IMPORTS[module][0])

    def span_of(self, node: ast.expr) -> tuple[int, int]:
        """Gives positions in the encoded text, since a node's columns count bytes."""
        starts = [0, *itertools.accumulate(map(len, self.text.encode().splitlines(keepends=True)))]
        return starts[node.lineno - 1] + node.col_offset, starts[(node.end_lineno or 1) - 1] + (
            node.end_col_offset or 0
        )

    @contextlib.contextmanager
    def running_as(self, text: str, modules: Sequence[str]) -> Iterator[None]:
        """Inside the block the file's functions have the code of `text`, in which each must start on the same line."""
        old, new = (_functions_in(compile(each, self.path, "exec", dont_inherit=True)) for each in (self.text, text))
        with contextlib.ExitStack() as undo:
            for module in modules:
                self.scope[name := _IMPORTS[module][0]] = importlib.import_module(module)
                undo.callback(self.scope.pop, name)
            for function in self._functions():
                key = _key_of(function.__code__)
                if key in old and key in new and old[key] != new[key]:
                    if old[key].co_names != function.__code__.co_names:
                        raise ValueError(f"{self.path} has changed since it was run")
                    undo.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = new[key]
            yield


def _key_of(code: CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno


def _functions_in(module: CodeType) -> dict[tuple[str, int], CodeType]:
    """Two lambdas on one line cannot be told apart, and are left out."""
    codes = [module]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    counts = Counter(map(_key_of, codes))
    return {_key_of(code): code for code in codes if counts[_key_of(code)] == 1}


class Call(NamedTuple):
    file: File
    node: ast.Call
    caller: CodeType
    is_of_a_block: bool
    """True if it leads to a function of the user's or to a layer, and not only to JAX's own."""


class Calls:
    """Finds the user's calls in the stacks of ops. It reads each file once."""

    def __init__(self) -> None:
        self._files: dict[str, File | None] = {}
        self._nodes: dict[tuple[File, CodeType, int], ast.Call | None] = {}

    def of(self, op: Op) -> Iterator[Call]:
        """Yields the innermost call first."""
        traceback, is_of_a_block = op.site.info.traceback, False
        for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
            if is_own_call(code.co_filename):
                return
            is_users = not is_library(code.co_filename)
            if is_users and (file := self._file(code.co_filename)) and (node := self._node(file, code, offset)):
                yield Call(file, node, code, is_of_a_block)
            is_of_a_block = is_of_a_block or is_users or is_layer_call(code.co_qualname)

    def _file(self, path: str) -> File | None:
        if path not in self._files:
            self._files[path] = None
            with contextlib.suppress(SyntaxError):  # the file has changed since it was run
                self._files[path] = File(path)
        return self._files[path]

    def _node(self, file: File, code: CodeType, offset: int) -> ast.Call | None:
        if (file, code, offset) not in self._nodes:  # an instruction has two bytes
            _, line, _, column = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
            self._nodes[file, code, offset] = file.calls.get((line, column))
        return self._nodes[file, code, offset]


@dataclass(frozen=True)
class Splice:
    """Puts `text` in place of one expression. It has no more lines than the expression."""

    file: File
    node: ast.expr
    text: str

    @property
    def lines(self) -> range:
        return range(self.node.lineno, (self.node.end_lineno or 0) + 1)


def _by_file(splices: Sequence[Splice]) -> dict[File, list[Splice]]:
    return {first.file: [each for each in splices if each.file is first.file] for first in splices}


def _missing_modules(file: File, splices: Sequence[Splice]) -> list[str]:
    def names(tree: ast.AST) -> set[str]:
        return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}

    added = {name for each in splices for name in names(ast.parse(f"({each.text})")) - names(each.node)}
    return [module for module, (name, _) in _IMPORTS.items() if name in added and name not in file.scope]


def _spliced(file: File, splices: Sequence[Splice], *, keeps_lines: bool) -> str:
    text = file.text.encode()
    for splice in sorted(splices, key=lambda each: file.span_of(each.node), reverse=True):
        (start, end), lost = file.span_of(splice.node), len(splice.lines) - 1 - splice.text.count("\n")
        new = "(" + splice.text + "\n" * lost + ")" if keeps_lines and lost else splice.text
        text = text[:start] + new.encode() + text[end:]
    return text.decode()


@contextlib.contextmanager
def in_force(splices: Sequence[Splice]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for file, own in _by_file(splices).items():
            stack.enter_context(file.running_as(_spliced(file, own, keeps_lines=True), _missing_modules(file, own)))
        yield


def diff_of(splices: Sequence[Splice]) -> Iterator[str]:
    """Yields whole lines before and after, without their common indent, under the place where they stand."""
    for file, own in _by_file(splices).items():
        name, before = os.path.basename(file.path), file.text.split("\n")
        for module in _missing_modules(file, own):
            yield from (f"# {name}, among the imports", f"+ {_IMPORTS[module][1]}")
        runs: list[list[Splice]] = []
        for splice in sorted(own, key=lambda each: file.span_of(each.node)):
            if runs and splice.lines[0] <= runs[-1][-1].lines[-1] + 1:
                runs[-1].append(splice)
            else:
                runs.append([splice])
        for run in runs:
            first, last = run[0].lines[0], run[-1].lines[-1]
            after = _spliced(file, run, keeps_lines=False).split("\n")
            old, new = before[first - 1 : last], after[first - 1 : last + len(after) - len(before)]
            yield f"# {name}:{first}"
            for at, line in enumerate(textwrap.dedent("\n".join([*old, *new])).split("\n")):
                yield f"{'-' if at < len(old) else '+'} {line}"
