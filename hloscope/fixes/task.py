"""What the user asked `shrink` to work on, and where its candidates are compiled."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hloscope.analysis.explanation import Explanation
from hloscope.dumps.files import ModuleFiles
from hloscope.model.targets import Target
from hloscope.runtime.in_process import explain_subject
from hloscope.runtime.subject import FunctionSubject


@dataclass(frozen=True)
class Task:
    function: Any
    """The function may also be a Keras model."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    target: Target | None
    directory: str

    def explain(self, subject: FunctionSubject) -> tuple[ModuleFiles, Explanation]:
        """Compiles, and runs nothing."""
        return explain_subject(subject, self.target, tempfile.mkdtemp(dir=self.directory), eager_steps=0)
