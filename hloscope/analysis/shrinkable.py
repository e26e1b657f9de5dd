"""Points from a diagnosis to `shrink`, where the causes' records say that it has an edit."""

from __future__ import annotations

import re

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.outlook import joint_saving_bytes
from hloscope.causes.edits import kinds_against
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.libraries import KERAS, KERAS_2, library_of

OLDEST_JAX = (0, 10)
OLDEST_TENSORFLOW_ON_CPU = (2, 17)
"""Older versions hand out a CPU's compiled program without the order of its instructions, so it has no peak."""


def pointer_to_shrink(explanation: Explanation) -> str:
    """Gives one sentence, or an empty string if `shrink` has no edits that would save much."""
    if explanation.framework.name is None or _is_too_old(explanation):
        return ""
    library = library_of(explanation.dump.optimised)
    subject = KERAS if library == KERAS else explanation.framework.name
    arguments = "model, x, y" if library in (KERAS, KERAS_2) else "step, *args"
    mended = [
        suspect
        for suspect in explanation.diagnosis.suspects
        if (kinds_against(suspect.cause, subject) or kinds_against(suspect.cause, JAX))
        and not suspect.remedy.is_beyond_shrink
    ]
    if not mended or not any(joint_saving_bytes(explanation, some) for some in (mended[:1], mended)):
        return ""
    way = f"hloscope.shrink({arguments})"
    if explanation.record.ending is not None:  # the module comes from a captured script or cell
        way = f"The option --shrink, or {way},"
    return f"{way} can apply the remedy for {mended[0].cause}, and compiles to confirm it."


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
