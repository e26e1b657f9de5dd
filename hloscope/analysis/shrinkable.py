"""Points from a diagnosis to `shrink`, where the causes' records say that it has an edit."""

from __future__ import annotations

import re

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.outlook import good_findings
from hloscope.causes.edits import kinds_against
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.libraries import KERAS, library_of

OLDEST_JAX = (0, 10)
OLDEST_TENSORFLOW_ON_CPU = (2, 17)
"""Older versions hand out a CPU's compiled program without the order of its instructions, so it has no peak."""


def pointer_to_shrink(explanation: Explanation) -> str:
    """Gives one sentence, or an empty string if `shrink` has no edit for a finding that saves much."""
    if explanation.framework.name is None or _is_too_old(explanation):
        return ""
    is_keras = library_of(explanation.dump.optimised) == KERAS
    subject, arguments = (KERAS, "model, x, y") if is_keras else (explanation.framework.name, "step, *args")
    mended = next((each.cause for each in good_findings(explanation) if kinds_against(each.cause, subject)), None)
    return (
        f"hloscope.shrink({arguments}) can apply the remedy for {mended}, and compiles to confirm it." if mended else ""
    )


def _is_too_old(explanation: Explanation) -> bool:
    """Tells whether the framework that made the dump is known to be one that `shrink` refuses."""
    name = explanation.framework.name or ""
    version = tuple(map(int, re.findall(r"\d+", explanation.record.versions.get(name, ""))[:2]))
    if not version:
        return False
    if name == JAX:
        return version < OLDEST_JAX
    # A plan for a target is made from a run on a CPU.
    is_on_cpu = explanation.dump.backend == "cpu" or explanation.record.target is not None
    return name == TENSORFLOW and is_on_cpu and version < OLDEST_TENSORFLOW_ON_CPU
