"""The op-by-op record of eager steps, in the form that hloscope.json stores."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from .patching import users_line

Json = Any
# The record of a long loop must not fill the memory that it measures. Past these, only the peak is followed.
MAX_OPS = 500_000
_MOST_BRANCHES = 10_000
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|ResourceExhausted|Out of memory|OOM when|MemoryError")
_TYPE_NAMES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "s"), ("complex", "c"), ("bool", "pred"))


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"))


def shape_text(dtype: str, dimensions: Any) -> str:
    """Writes a shape as XLA does, such as f32[8,128]."""
    short = next((xla + dtype[len(name) :] for name, xla in _TYPE_NAMES if dtype.startswith(name)), dtype)
    return f"{short}[{','.join(str(size) for size in dimensions)}]"


class Recorder:
    """Collects steps. A subclass watches one framework, and calls `made`, `freed` and `ran`."""

    method = ""

    def __init__(self) -> None:
        self.series: dict[tuple[str, ...], Json] = {}
        """Each set of argument shapes has its own series, since a short last batch is another program."""
        self.is_in_step = False
        self.begin([])

    def begin(self, arguments: list[Any]) -> None:
        self._ops: list[list[Any]] = []
        self._arrays: list[list[Any]] = []
        self._open: dict[object, list[Any]] = {}
        self._branches: list[str] = []
        self.resident_bytes = 0
        """This counts what the step uses that was there before it, which is known only once the step has ended."""

    def made(self, key: object, size_bytes: int, shape: str) -> None:
        if len(self._ops) < MAX_OPS:
            self._open[key] = [len(self._ops), None, size_bytes, shape]
            self._arrays.append(self._open[key])

    def freed(self, key: object) -> None:
        array = self._open.pop(key, None)
        if array:
            array[1] = max(len(self._ops) - 1, array[0])

    def ran(self, op_name: str, line: tuple[str, int] | None, live_bytes: int) -> None:
        op = [op_name, *(line or (None, None)), live_bytes]
        if len(self._ops) < MAX_OPS:
            self._ops.append(op)
        elif live_bytes > self._ops[-1][3]:
            self._ops[-1] = op

    def took(self, branch: str) -> None:
        line = users_line()
        if len(self._branches) < _MOST_BRANCHES:
            self._branches.append(f"{branch} at {line[0]}:{line[1]}" if line else branch)

    @contextlib.contextmanager
    def step(self, arguments: list[Any], shapes: list[str]) -> Iterator[None]:
        """Running out of memory is a result: the step is kept, and the error goes on."""
        self.begin(arguments)
        self.is_in_step = True
        try:
            yield
        except BaseException as error:
            if is_out_of_memory(error):
                self.end(shapes, out_of_memory=True)
            raise
        else:
            self.end(shapes)
        finally:
            self.is_in_step = False

    def end(self, shapes: list[str], out_of_memory: bool = False) -> None:
        ops = [[*op[:3], op[3] + self.resident_bytes] for op in self._ops] or [["", None, None, self.resident_bytes]]
        arrays = [[first, len(ops) - 1 if last is None else last, *rest] for first, last, *rest in self._arrays]
        run = {"ops": ops, "arrays": [array for array in arrays if array[0] < len(ops)]}
        peak_bytes = max(op[3] for op in run["ops"])
        series = self.series.setdefault(tuple(shapes), {"arguments": shapes, "method": self.method, "steps": []})
        peaks = [step["peak_bytes"] for step in series["steps"]]
        if peak_bytes < min(peaks, default=peak_bytes + 1):
            series["cheapest"] = run
        if peak_bytes > max(peaks, default=-1):
            series["dearest"] = run
        series["steps"].append({"peak_bytes": peak_bytes, "branches": self._branches, "out_of_memory": out_of_memory})
        self.begin([])

    @property
    def steps_taken(self) -> int:
        return max((len(series["steps"]) for series in self.series.values()), default=0)

    @property
    def has_ops(self) -> bool:
        return bool(self._ops)
