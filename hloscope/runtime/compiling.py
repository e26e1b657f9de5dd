"""The one way to compile: a subject, for a target, with options, into a dump."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from hloscope.analysis.opening.paths import choose_module
from hloscope.dumps.files import AFTER, ASSIGNMENT, module_number, read_file_name
from hloscope.dumps.read import read_dump
from hloscope.model.errors import HloscopeError
from hloscope.model.targets import Target
from hloscope.runtime.agent.recording import is_out_of_memory
from hloscope.runtime.subject import AS_IT_IS, Options, Subject
from hloscope.runtime.threads import outside_blocks

CANNOT_DONATE = "only a JAX function's arguments can be donated from outside"
_LONGEST_ERROR = 300  # enough for the size that was asked for; a list of buffers may follow on the same line
# Nothing can be autotuned without the card. cuBLAS for every product is then closest to what the autotuner picks.
TRITON_GEMM = "xla_gpu_enable_triton_gemm"


@dataclass(frozen=True)
class Compiled:
    directory: str
    out_of_memory: str | None = None
    """This is the compiler's error, if it ran out of memory. What it had dumped by then can still be analysed."""
    late_problem: str | None = None
    """This says what went wrong for a target after its memory was planned."""

    @property
    def notes(self) -> tuple[str, ...]:
        if self.late_problem:
            return (f"XLA planned the memory, but could not finish compiling here: {self.late_problem}",)
        return (f"Compiling ran out of memory: {self.out_of_memory}",) if self.out_of_memory else ()

    def allocated_bytes(self) -> int:
        """Reads the size that an explanation would give, without the work of one. It raises if there is no plan."""
        assignment = read_dump(choose_module(self.directory).files).assignment
        if self.out_of_memory or assignment is None:
            raise HloscopeError(self.out_of_memory or "XLA dumped no buffer assignment")
        return assignment.allocated_bytes


def compile(subject: Subject, target: Target | None = None, options: Options = AS_IT_IS, *, into: str) -> Compiled:
    """Compiles without running, and leaves a text dump in the directory `into`.

    It raises `HloscopeError` if that fails.

    A `target` of None is the local device. For a function or a Keras model:

        compile(subject_for(step, args, kwargs), None, Options(donated=frozenset({0})), into=directory)

    HLO text is compiled in a child process, which serves any number of compilations:

        with CompilerProcess("cpu") as process:
            compile(HloSubject(text, process, seconds=60), into=directory)
    """
    if options.donated and not subject.can_donate:
        raise HloscopeError(CANNOT_DONATE)
    if target and target.backend == "gpu" and TRITON_GEMM not in os.environ.get("XLA_FLAGS", ""):
        options = replace(options, xla={TRITON_GEMM: False, **options.xla})
    try:
        with outside_blocks():
            if target:
                subject.plan(into, target, options)
            else:
                subject.dump(into, options)
    except HloscopeError as error:
        if target and is_out_of_memory(error) and has_modules(into):
            return Compiled(into, str(error))
        # XLA plans memory before it generates code and looks for libraries' kernels, either of which can fail.
        roles = {file.role for _, _, names in os.walk(into) for name in names if (file := read_file_name(name))}
        if target and {AFTER, ASSIGNMENT} <= roles:
            return Compiled(into, late_problem=str(error))
        raise
    except Exception as error:
        if target:
            raise
        if not is_out_of_memory(error) or not has_modules(into):
            raise HloscopeError(f"compiling failed before anything was dumped ({error})") from error
        return Compiled(into, str(error).partition("\n")[0][:_LONGEST_ERROR] or type(error).__name__)
    return Compiled(into)


def has_modules(folder: str) -> bool:
    return any(module_number(name) is not None for _, _, names in os.walk(folder) for name in names)
