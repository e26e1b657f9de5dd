"""Judges a log's failures with the help of the dump of the same run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.oom import Failure, judge
from hloscope.analysis.opening.choose import failed_module
from hloscope.analysis.opening.paths import Choice, explain_choice
from hloscope.dumps.files import ModuleFiles
from hloscope.model.log import Incident


@dataclass(frozen=True)
class JoinedLog:
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]
    """The notes say how each module was found, or why none was."""
    last_failed: tuple[ModuleFiles, Explanation] | None


def join_log(incidents: Sequence[Incident], modules: Sequence[ModuleFiles]) -> JoinedLog:
    """A failure that belongs to none of `modules` is judged from the log alone."""
    if not modules:
        return JoinedLog(tuple(map(judge, incidents)), (), None)
    failures, notes = [], []
    last_failed: tuple[ModuleFiles, Explanation] | None = None
    for incident in incidents:
        files, note = failed_module(modules, incident)
        notes.append(note)
        if files is None:
            failures.append(judge(incident))
            continue
        if last_failed is None or last_failed[0] is not files:
            last_failed = files, explain_choice(Choice(files))
        failed = last_failed[1]
        named, limit_bytes = replace(incident, module=failed.dump.name), failed.record.pool_limit_bytes
        failures.append(judge(named, plan_bytes=failed.allocated_bytes, limit_bytes=limit_bytes, pool=failed.pool))
    return JoinedLog(tuple(failures), tuple(dict.fromkeys(notes)), last_failed)
