"""Reads from call stacks which library made a loop, and which layer its body applies."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile

from hloscope.frameworks.layer_names import is_layer_call
from hloscope.frameworks.libraries import library_in
from hloscope.frameworks.locator import is_library
from hloscope.frameworks.names import CHUNK_LOOP as CHUNK_LOOP
from hloscope.frameworks.names import plain_op_name
from hloscope.model.hlo import Instruction, Module

# reader/while/lstm_cell_1/MatMul
_KERAS_CELL = re.compile(r"/while(?:_\d+)?/\w+_cells?(?:_\d+)?/")
# jit(step)/hloscope_chunks/while, but not a loop of the user's in its body, which has further scopes
_ADDED_LOOP = re.compile(rf"{CHUNK_LOOP}(?:_\d+)?\)*/(?:while|scan)(?:_\d+)?$")


def is_added_by_shrink(loop_name: str) -> bool:
    return bool(_ADDED_LOOP.search(plain_op_name(loop_name)))


def runs_a_keras_cell(body: Iterable[Instruction]) -> bool:
    """Finds a Keras cell on TensorFlow, where only names show it. The step around it may be the user's own."""
    return any(_KERAS_CELL.search(op.op_name) for op in body)


def is_keras_rnn(module: Module, loop: Instruction) -> bool:
    """Finds a Keras recurrent layer on JAX. A GRU's loop may be one of its own, in which no cell appears."""
    return any(frame.function == "RNN.call" for frame in module.stack(loop.location))


def library_that_made(module: Module, loop: Instruction) -> str | None:
    """Names the library that made the loop. A loop on the user's own line has none, even inside a library's layer."""
    files = (frame.source.file for frame in reversed(module.stack(loop.location)))
    return library_in(takewhile(is_library, files))


def is_cell(class_name: str) -> bool:
    """Tells whether the class is one step of a recurrent layer, in whichever library."""
    return class_name.endswith("Cell")


def class_in_body(module: Module, loop: Instruction, body: Iterable[Instruction]) -> str | None:
    """Names the outermost layer that most of the body's ops lie in: the user's own, or a library's cell."""
    around = {frame.function for frame in module.stack(loop.location)}
    votes: Counter[str] = Counter()
    for location in {op.location for op in body}:
        for frame in module.stack(location):
            name = frame.function.rpartition(".")[0].rpartition(".")[2]
            is_layer = name and is_layer_call(frame.function) and frame.function not in around
            if is_layer and (is_cell(name) or not is_library(frame.source.file)):
                votes[name] += 1
                break
    return max(sorted(votes), key=votes.__getitem__, default=None)
