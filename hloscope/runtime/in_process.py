"""Explains what this process has compiled, with what only this process knows: versions, the GPU, measurements."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import replace

from hloscope.analysis.explanation import Explanation, explain
from hloscope.analysis.opening.main_program import choose_main_program
from hloscope.analysis.opening.paths import Choice, choose_module
from hloscope.analysis.quotes import with_quotes
from hloscope.dumps.files import ModuleFiles
from hloscope.dumps.read import read_dump
from hloscope.dumps.record import Json, eager_sides_from, module_key, read_record, record_json, save_run
from hloscope.frameworks.base import JAX, TENSORFLOW
from hloscope.frameworks.identify import identify
from hloscope.frameworks.names import function_name
from hloscope.model.record import Ending, GpuReading, Record
from hloscope.model.targets import Target
from hloscope.runtime.agent import gpu
from hloscope.runtime.argument_names import RECENTLY_TRACED, Leaf, leaf_names, variable_names
from hloscope.runtime.compiling import compile
from hloscope.runtime.resident.rows import problem_notes, residency_from
from hloscope.runtime.script.environment import pool_here
from hloscope.runtime.subject import FunctionSubject
from hloscope.runtime.threads import PROCESS_MODES, outside_blocks

_NO_SCHEDULE = (
    "This TensorFlow hands out no schedule in a running process. For findings and remedies, use `hloscope run` on the "
    "script, or TensorFlow 2.17 or newer."
)


def explain_subject(
    subject: FunctionSubject, target: Target | None, directory: str, *, eager_steps: int = 0
) -> tuple[ModuleFiles, Explanation]:
    """Compiles into `directory` and explains the result. `analyze`, `fit`, `trials` and `shrink` all come this way.

    With `eager_steps` of 0, eager mode is estimated and nothing runs.
    """
    compiled = compile(subject, target, into=directory)
    record = Record(notes=(*read_record(directory).notes, *compiled.notes))
    if eager_steps:
        with outside_blocks(), PROCESS_MODES:
            measured = subject.measure(eager_steps)
        record = Record(
            eager=eager_sides_from(measured.series),
            graph_mode_bytes=max(measured.graph_mode_peaks, default=None),
            notes=(*record.notes, *measured.notes),
        )
    choice = choose_module(directory)
    if target is None:
        return choice.files, _explain(choice, record, subject.leaves())
    from hloscope.runtime.targets.planning import planned_record

    explanation = _explain(choice, planned_record(record, target, None), subject.leaves(), device_count=target.count)
    save_run(directory, {"folder": ".", **record_json(explanation.record)})
    return choice.files, explanation


def explain_block(directory: str, folder: str, counts: Json, *, has_failed: bool) -> tuple[ModuleFiles, Explanation]:
    """Explains what a capture left in `folder`, and adds its entry to the hloscope.json of `directory`."""
    choice = choose_main_program(folder, has_failed=has_failed)
    record = Record(
        ending=Ending.FAILED if has_failed else Ending.FINISHED,
        resident=residency_from(counts | {"has_failed": has_failed}, choice.files),
        notes=problem_notes(counts),
    )
    explanation = _explain(choice, record, {})
    entry = {"folder": os.path.relpath(folder, directory), **record_json(explanation.record)}
    if explanation.record.argument_names:
        entry["named_module"] = module_key(choice.files.directory, choice.files.number)
    save_run(directory, entry)
    return choice.files, explanation


def _explain(choice: Choice, record: Record, leaves: Mapping[str, Leaf], *, device_count: int = 1) -> Explanation:
    """`device_count` is how many devices the user has asked for."""
    dump = read_dump(choice.files)
    module = dump.optimised or dump.unoptimised
    framework = identify(module).name
    if framework == JAX and module and module.partitions < device_count:  # plan_dump says so for TensorFlow
        note = f"This program uses {module.partitions} of {record.target}'s {device_count} devices."
        record = replace(record, notes=(*record.notes, note))
    if framework == TENSORFLOW and dump.optimised and not dump.optimised.is_scheduled:
        record = replace(record, notes=(*record.notes, _NO_SCHEDULE))
    versions, reading = {"python": sys.version.split()[0]}, None
    if framework:
        versions[framework] = getattr(sys.modules.get(framework), "__version__", "")
        reading = gpu.reading(framework) if dump.backend == "gpu" and not record.target else None
    record = replace(
        record, versions=versions, function=function_name(dump.name), gpu=GpuReading(**reading) if reading else None
    )
    names = leaf_names(dump, leaves) if leaves else variable_names(dump, list(RECENTLY_TRACED))
    record = replace(record, argument_names=names, pool_settings=pool_here().settings)
    return with_quotes(explain(dump, record, notes=choice.notes, siblings=choice.siblings), choice.files.directory)
