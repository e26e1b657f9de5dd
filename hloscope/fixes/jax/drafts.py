"""Compiles candidates for the local GPU without touching it.

Autotuning runs kernels on the card, so it is slow, and it fails when the card is nearly full, which is just when
`shrink` is needed. A draft does without it. It takes no memory there, so several can be compiled side by side.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from hloscope.analysis.explanation import Explanation
from hloscope.dumps.files import ModuleFiles
from hloscope.fixes.task import Task
from hloscope.model.errors import HloscopeError
from hloscope.runtime.compiling import TRITON_GEMM
from hloscope.runtime.jax.function import JaxSubject
from hloscope.runtime.subject import Options

_OPTIONS: Mapping[str, bool | int] = {"xla_gpu_autotune_level": 0, TRITON_GEMM: False}
"""With cuBLAS for every product, the size is closest to what the autotuner's choices give."""
NOTE = "The original was compiled without autotuning, so its size may differ from a real run's."
_MOST_ERROR = 1.25
"""A draft was never seen to be larger than this many times the real program."""
_CORES_FOR_EACH = 2


@dataclass
class Draft(JaxSubject):
    lowered: Any = None

    @classmethod
    def of(cls, subject: JaxSubject) -> Draft:
        """Lowers at once, since a library's state may be traced by only one thread at a time."""
        return cls(subject.function, subject.args, subject.kwargs, lowered=subject.lower())

    def lower(self) -> Any:
        return self.lowered

    def dump(self, directory: str, options: Options) -> None:
        super().dump(directory, replace(options, xla={**options.xla, **_OPTIONS}))


def wants_drafts(task: Task) -> bool:
    return task.target is None and jax.default_backend() == "gpu"


def side_by_side() -> int:
    return max((os.cpu_count() or 1) // _CORES_FOR_EACH, 1)


def compile_original(
    task: Task, subject: JaxSubject, budget_bytes: int | None
) -> tuple[ModuleFiles, Explanation, bool]:
    """The last item says whether it is a draft. The original is compiled for real only if it might fit as it is."""
    files, draft = task.explain(Draft.of(subject))
    if budget_bytes is not None and draft.timeline.allocated_bytes <= _MOST_ERROR * budget_bytes:
        try:
            real = task.explain(subject)
            if real[1].has_timeline:
                return *real, False
        except HloscopeError:
            pass  # the card is too full for autotuning, and the draft stands
    return files, draft, True
