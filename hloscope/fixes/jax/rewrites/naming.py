"""Names the user's function or module that an edit stands for, and its wrapper in the user's library."""

from __future__ import annotations

import ast
import linecache
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hloscope.fixes.jax.ir.program import Op
from hloscope.frameworks.layer_names import is_layer_call
from hloscope.frameworks.libraries import DIFFRAX, EQUINOX, HAIKU, LINEN, NNX, holds_layers
from hloscope.frameworks.locator import is_library

_WRAPPERS = {
    LINEN: "nn.remat",
    NNX: "nnx.remat",
    EQUINOX: "eqx.filter_checkpoint",
    DIFFRAX: "eqx.filter_checkpoint",
    HAIKU: "hk.remat",
}
_MOST_OF_IT = 0.8
"""A function that makes this share of the repeated bytes is the one to wrap, if none inside it does."""


class Callee(NamedTuple):
    name: str
    is_module: bool = False

    def checkpointed(self, library: str | None) -> str:
        """`jax.checkpoint` raises on a module, and a library's own wrapper is not needed for a plain function."""
        wrapper = _WRAPPERS.get(library or "", "jax.checkpoint") if self.is_module else "jax.checkpoint"
        return f"{wrapper}({self.name}.__call__)" if self.is_module and library == NNX else f"{wrapper}({self.name})"


def repeated_callee(ops: Sequence[Op], forward_pass: Sequence[Op]) -> Callee | None:
    """Finds the innermost function that makes most of the ops' bytes. One that runs once is not worth wrapping."""
    sizes: Counter[str] = Counter()
    for op in ops:
        sizes.update(dict.fromkeys((frame.function_name for frame in _frames(op)), _made_bytes(op)))
    total_bytes = sum(_made_bytes(op) for op in ops if _frames(op))
    name = min((name for name in sizes if sizes[name] >= _MOST_OF_IT * total_bytes), key=sizes.__getitem__, default="")
    return _callee(name) if _is_called_again(name, forward_pass) else None


def callee_of(constructs: Iterable[Op], otherwise: str) -> Callee:
    """Finds the function that the user gave to these loops or conditionals. Of several, the largest maker wins."""
    sizes: Counter[str] = Counter()
    for construct in constructs:
        outside = set(_functions(construct))
        for op in (op for block in construct.blocks for op in block.ops):
            inside = [name for name in _functions(op) if name not in outside]
            sizes.update(dict.fromkeys(inside[-1:], _made_bytes(op)))
    return _callee(max(sizes, key=sizes.__getitem__, default="")) or Callee(otherwise)


def _frames(op: Op) -> list[Any]:
    """Gives the user's frames, innermost first."""
    return [frame for frame in op.site.frames if not is_library(frame.file_name)]


def _functions(op: Op) -> list[str]:
    """Names the user's functions and a library's ready-made layers, such as a recurrent cell, innermost first."""
    return [
        frame.function_name
        for frame in op.site.frames
        if not is_library(frame.file_name) or (is_layer_call(frame.function_name) and holds_layers(frame.file_name))
    ]


def _made_bytes(op: Op) -> int:
    return sum(value.size_bytes for value in op.outputs)


def _is_called_again(name: str, ops: Sequence[Op]) -> bool:
    """A trace has no calls. But a function that is called twice has its first op and its last op twice."""
    places: list[tuple[Any, ...]] = []
    for op in ops:
        names = [frame.function_name for frame in op.site.frames]
        if name in names:  # JAX's own frames are left out, since they differ once its caches have a call
            *inner, own = op.site.frames[: names.index(name) + 1]
            frames = [*(frame for frame in inner if not is_library(frame.file_name)), own]
            shapes = [value.shape for value in op.outputs]
            places.append((op.name, shapes, *((frame.file_name, frame.line_num) for frame in frames)))
    return bool(places) and all(
        places.count(end) > 1 and not _is_in_a_loop(*end[-1]) for end in (places[0], places[-1])
    )


def _is_in_a_loop(file: str, line: int) -> bool:
    """The trips of a loop in the line's own function look just like calls in a trace, so the source must tell."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:  # the file has changed since it was run
        return False
    around = [
        n
        for n in nodes
        if isinstance(n, (ast.For, ast.While, ast.FunctionDef)) and n.lineno <= line <= (n.end_lineno or 0)
    ]
    return bool(around) and not isinstance(around[-1], ast.FunctionDef)


def _callee(qualified_name: str) -> Callee | None:
    parts = qualified_name.split(".")
    is_module = is_layer_call(qualified_name) and len(parts) > 1
    own = parts[-2] if is_module else parts[-1]
    return Callee(own, is_module) if own.isidentifier() else None
