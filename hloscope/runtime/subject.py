"""What can be compiled, and with which options. Each kind of subject has a file of its own beside this one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.argument_names import Leaf

MADE_UP_ARGUMENTS = "Arguments given as shapes were filled with 0.01, 0 or false, which decides the branches."

# Keras prints the cause in bold: \x1b[1mDimensions must be equal\x1b[0m
_TERMINAL_STYLE = re.compile(r"\x1b\[[\d;]*m")
# File "train.py", line 7, in step  *
#     return model(x)
_AUTOGRAPH_FRAME = re.compile(r'^( *)File ".*\n(?:\1 +\S.*\n)?', re.MULTILINE)
# Arguments received by Dense.call():
_KERAS_ARGUMENTS = re.compile(r"(?:Call a|A)rguments received")
_KERAS_CONTEXT = "Exception encountered"
_LONGEST_MESSAGE = 600  # enough for an op's name and its operands' shapes


@dataclass(frozen=True)
class Measured:
    series: list[dict[str, Any]]
    """The series have the form in which hloscope.json stores them."""
    graph_mode_peaks: list[int]
    notes: list[str]


@dataclass(frozen=True)
class Options:
    """How a compilation differs from the subject's own."""

    xla: Mapping[str, bool | int | str] = field(default_factory=dict)
    """XLA's options are named as in XLA_FLAGS, but without the dashes."""
    donated: frozenset[int] = frozenset()
    """The compiled module's parameters with these numbers are donated, besides those that are donated already."""


AS_IT_IS = Options()


class Subject(Protocol):
    """A subject is what `compiling.compile` takes, which is the only caller of `dump` outside the subjects."""

    @property
    def can_donate(self) -> bool:
        """Tells whether `Options.donated` can be applied."""

    def dump(self, directory: str, options: Options) -> None:
        """Compiles without running, and leaves a text dump."""

    def plan(self, directory: str, target: Target, options: Options) -> None:
        """Does what `dump` does for a device that is not at hand, in the child process that `process_for` gives."""


class FunctionSubject(Subject, Protocol):
    """A function or a Keras step with its arguments. Unlike HLO text, it can also be run."""

    @property
    def framework(self) -> str: ...

    def measure(self, steps: int) -> Measured:
        """Runs the function op by op, `steps` times."""

    def graph_mode_bytes(self, steps: int) -> int:
        """Returns the highest peak of some runs of TensorFlow without XLA, or raises with what prevents them."""

    def leaves(self) -> Mapping[str, Leaf]:
        """Returns better names for the arrays that JAX knows only by position, under the names that it gives them."""


def cannot_trace(function: Any, error: BaseException) -> HloscopeError:
    name = getattr(function, "__name__", type(function).__name__)
    return HloscopeError(
        f"{name} cannot be compiled with these arguments ({type(error).__name__}: {_gist(error)[:_LONGEST_MESSAGE]}). "
        "Check that it runs under jax.jit or tf.function(jit_compile=True)."
    )


def _gist(error: BaseException) -> str:
    """Returns an error's cause, without AutoGraph's traceback before it or Keras's list of arguments after it."""
    text = _KERAS_ARGUMENTS.split(_TERMINAL_STYLE.sub("", str(error)))[0].strip()
    if _KERAS_CONTEXT in text:  # once for each enclosing layer, the innermost last
        text = text[text.rindex(_KERAS_CONTEXT) :]
    elif "in user code:" in text:
        text = _AUTOGRAPH_FRAME.sub("", text.rpartition("in user code:")[2]).strip()
        text = text.removeprefix(f"{type(error).__name__}: ")
    elif not text.partition("\n")[0].endswith(":"):
        text = text.partition("\n")[0]
    return " ".join(text.split())
