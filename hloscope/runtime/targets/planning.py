"""Compiles a dump's unoptimised HLO again, for a device that is not at hand."""

from __future__ import annotations

import os
import re
import tempfile
from dataclasses import replace

from hloscope.analysis.explanation import Explanation
from hloscope.analysis.opening.paths import Choice, choose_module, explain_choice
from hloscope.dumps.files import AFTER, BEFORE, ModuleFiles
from hloscope.dumps.output import write_together
from hloscope.dumps.read import backend_of
from hloscope.dumps.record import read_record, record_json, save_run
from hloscope.dumps.text import read_text
from hloscope.model.errors import HloscopeError
from hloscope.model.hlo import Module
from hloscope.model.record import Record
from hloscope.model.targets import Target
from hloscope.parse.hlo import parse_module
from hloscope.parse.respelling import in_older_spelling, with_name, with_op_types
from hloscope.runtime.compiling import compile
from hloscope.runtime.subject import AS_IT_IS, Options
from hloscope.runtime.targets.hlo_text import HloSubject, process_for
from hloscope.runtime.targets.names import as_run, target_named
from hloscope.runtime.targets.proto_text import compilable_text

# What JAX lowers linear algebra and Python callbacks to on a CPU: lapack_spotrf_ffi, xla_ffi_python_cpu_callback
_CPU_ONLY_CALL = re.compile(r"lapack_|blas_|ducc_|cpu_|__onednn|\w+_cpu_callback")
# What follows the module's name: .sm_9.0a_gpu_after_optimizations-live-range.txt
_STAGE = re.compile(r"\.(?:(?:sm_[\d.]+[a-z]?_)?\w*after_optimizations[\w-]*|gpu_target_config|target_arguments)\.\w+$")
_SHARDING_IN_BUNDLE = (
    "A bundle keeps only some of a program's sharding, so XLA may shard it differently. Plan its dump if you can."
)
_LONGEST_NAME = 150  # leaves room for the stage in a file name of 255 bytes


def plan_dump(
    choice: Choice, target: Target, into: str, *, record: Record | None = None, options: Options = AS_IT_IS
) -> tuple[ModuleFiles, Explanation]:
    """Leaves an ordinary dump in `into`, which should be empty: the target's plan beside the original HLO.

    A given `record` is used instead of the original's hloscope.json.
    """
    files = choice.files
    if BEFORE not in files.files:
        raise HloscopeError(
            f"{files.main_file}: planning for {target.name} needs the unoptimised HLO (before_optimizations.txt), "
            "which is not beside it. Give the dump's whole directory."
        )
    text = compilable_text(files.files[BEFORE])
    module = parse_module(text, str(files.files[BEFORE]))
    _check_custom_calls(module, target)
    record = record or read_record(files.directory, files.number)
    target, notes = _with_devices_for(module, as_run(target, record))
    # XLA prints the arguments' shapes in every header, and anonymising drops them.
    doubts = (_SHARDING_IN_BUNDLE,) if module.partitions > 1 and module.attributes.argument_shapes is None else ()
    subject = HloSubject(in_older_spelling(text, module), process_for(target), replicas=module.attributes.replicas)
    with tempfile.TemporaryDirectory(prefix="hloscope-") as scratch:
        try:
            compiled = compile(subject, target, options, into=scratch)
        except HloscopeError as error:
            problem = f"{module.name} cannot be planned for {target.name}: {error}"
            raise HloscopeError("\n".join([problem, *doubts])) from None
        contents = {".before_optimizations.txt": text}
        for role, file in choose_module(scratch).files.files.items():
            if stage := _STAGE.search(file.path):
                content = read_text(file)
                contents[stage[0]] = with_op_types(with_name(content, module.name), text) if role == AFTER else content
    os.makedirs(into, exist_ok=True)
    stem = f"module_{files.number or 0:04}." + re.sub(r"[^\w.-]", "_", module.name, flags=re.ASCII)[:_LONGEST_NAME]
    write_together({os.path.join(into, stem + stage): content for stage, content in contents.items()})
    record = planned_record(record, target, backend_of(files))
    record = replace(record, notes=(*record.notes, *notes, *doubts, *compiled.notes))
    save_run(into, {"folder": ".", **record_json(record)})
    planned = choose_module(into).files
    return planned, explain_choice(choice._replace(files=planned), record=record)


def planned_record(record: Record, target: Target, backend: str | None) -> Record:
    """Returns the original's record, less what held only for the device of `backend` that it ran on."""
    notes = record.notes
    if record.eager and record.target is None and backend != target.backend:
        where = f"a {backend.upper()}" if backend else "the device that ran the program"
        notes = (*notes, f"The eager side was measured on {where}, not on the target.")
    return replace(record, target=target.name, gpu=None, limit_bytes=target.pool_bytes, notes=notes)


def _check_custom_calls(module: Module, target: Target) -> None:
    instructions = (i for computation in module.computations.values() for i in computation.instructions.values())
    called = {i.attributes.custom_call_target or "" for i in instructions if i.opcode == "custom-call"}
    if cpu_only := sorted(filter(_CPU_ONLY_CALL.match, called)):
        raise HloscopeError(
            f"{module.name} calls {', '.join(cpu_only)}, which only a CPU has, so this dump cannot be planned for "
            f'{target.name}. Plan the function instead: `with hloscope.target("{target.name}"): hloscope.analyze(...)`.'
        )


def _with_devices_for(module: Module, target: Target) -> tuple[Target, tuple[str, ...]]:
    """A dump's sharding is fixed, so it decides how many devices there are."""
    needed = module.partitions * module.attributes.replicas
    if needed == target.count:
        return target, ()
    if needed == 1:
        return replace(target, count=1), (f"This program is not sharded: it uses one of {target.name}'s devices.",)
    if target.has_count:
        raise HloscopeError(
            f"{module.name} is sharded over {needed} devices, but {target.name} has {target.count}. A dump's sharding "
            "is fixed: leave the count out of the name, or dump the program again with another mesh."
        )
    note = f"This program is sharded over {needed} devices, so it is planned for {needed} of {target.name}."
    if target.backend == "tpu":  # its topology depends on the count
        return target_named(f"{target.name}-{needed}"), (note,)
    return replace(target, count=needed), (note,)
