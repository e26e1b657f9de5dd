"""Finds the modules under many paths, and has workers analyse one of each set of identical modules."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import pathlib
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from hloscope.analysis.explanation import explain
from hloscope.analysis.scanning.survey import Row, summarise
from hloscope.analysis.scanning.workers import ClusterWatch, NoWorkersError, Workers
from hloscope.dumps.files import TARGET, VALUES, DumpFile, ModuleFiles
from hloscope.dumps.find import find_modules
from hloscope.dumps.read import TOTAL_HEAD_BYTES, read_dump
from hloscope.dumps.record import read_record
from hloscope.dumps.text import read_text
from hloscope.frameworks.names import function_name
from hloscope.model.errors import HloscopeError
from hloscope.model.record import Record

if TYPE_CHECKING:
    from concurrent.futures import Executor

Job = tuple[ModuleFiles, Record | None]
"""The record travels only to a worker that may not see the files."""


@dataclass
class Survey:
    rows: list[Row] = field(default_factory=list)
    modules: dict[str, ModuleFiles] = field(default_factory=dict)
    was_interrupted: bool = False


def run_survey(
    paths: Sequence[str | os.PathLike[str]],
    workers: int | None,
    executor: Executor | None,
    progress: Callable[[int, int], None] = lambda *_: None,
    *,
    tell: Callable[[str], None] = warnings.warn,
    patience_seconds: float = math.inf,
) -> Survey:
    if workers is not None and workers < 1:
        raise HloscopeError(f"workers must be 1 or more, found {workers}.")
    survey = Survey()
    with contextlib.closing(Workers(workers, executor, ClusterWatch(executor, tell, patience_seconds))) as pool:
        try:
            _find(survey, paths)
            _analyse(survey, pool, progress)
        except KeyboardInterrupt:
            survey.was_interrupted = True
        except NoWorkersError as error:
            if all(row.error for row in survey.rows):
                raise
            tell(str(error))
            survey.was_interrupted = True
    survey.rows.sort(key=lambda row: row.path)
    return survey


def _find(survey: Survey, paths: Sequence[str | os.PathLike[str]]) -> None:
    problems: list[tuple[str, str]] = []
    seen = set()
    for path in (os.fspath(given) for given in paths):
        own: list[tuple[str, str]] = []
        try:
            for module in find_modules(path, problems=own):
                file = module.main_file
                identity = _identity(file) if len(paths) > 1 else str(file)  # several paths may overlap
                if identity not in seen:
                    seen.add(identity)
                    survey.modules[str(file)] = module
        except HloscopeError as error:
            own.append((path, str(error)))
        problems += own
    if not survey.modules:
        raise HloscopeError(problems[0][1] if problems else "there is no path to scan.")
    survey.rows += [Row(path, error=problem) for path, problem in problems]


def _identity(file: DumpFile) -> str:
    return file.shown or os.path.realpath(file.path)


def _analyse(survey: Survey, pool: Workers, progress: Callable[[int, int], None]) -> None:
    def prepare(job: Job) -> Job:
        module = job[0]
        if not pool.is_elsewhere or module.main_file.shown is None:
            return job
        files = {role: file._replace(data=pathlib.Path(file.path).read_bytes()) for role, file in module.files.items()}
        return replace(module, files=files), read_record(module.directory, module.number)

    modules = list(survey.modules.values())
    copies = _identical(modules, pool, prepare)
    progress(0, len(modules))
    jobs: list[Job] = [(group[0], None) for group in copies]
    for at, result in pool.map(_rows, jobs, prepare):
        first, *others = copies[at]
        row = result if isinstance(result, Row) else _failed(first, result)
        survey.rows.append(row)
        survey.rows += [row._replace(path=str(other.main_file), id=other.number, same_as=row.path) for other in others]
        progress(len(survey.rows), len(modules))


def _identical(modules: list[ModuleFiles], pool: Workers, prepare: Callable[[Job], Job]) -> list[list[ModuleFiles]]:
    """Only modules of one name and file size can be identical, so the others need no fingerprint."""
    outlines = list(map(_outline, modules))
    counts = Counter(outlines)
    alike: list[Job] = []
    groups: dict[object, list[ModuleFiles]] = {}
    for module, outline in zip(modules, outlines, strict=True):
        if counts[outline] > 1:
            alike.append((module, None))
        else:
            groups[outline] = [module]
    for at, fingerprint in sorted(pool.map(_fingerprints, alike, prepare)):
        groups.setdefault(fingerprint if isinstance(fingerprint, bytes) else at, []).append(alike[at][0])
    return list(groups.values())


def _outline(module: ModuleFiles) -> object:
    try:
        return module.name, os.path.getsize(module.main_file.path)
    except OSError:
        return module.main_file.path


def _fingerprints(jobs: list[Job]) -> list[bytes | str]:
    found: list[bytes | str] = []
    for module, record in jobs:
        digest = hashlib.sha256(repr((module.backend, module.note)).encode())
        record = record or read_record(module.directory, module.number)
        if record.eager and record.function == function_name(module.name):
            digest.update(repr([side.summary for _, side in record.eager]).encode())
        try:
            for role in sorted(module.files.keys() - {TARGET}):
                head_bytes = TOTAL_HEAD_BYTES if role == VALUES else None  # no more of that file is ever used
                digest.update(f"{role} {read_text(module.files[role], head_bytes=head_bytes)}".encode())
            found.append(digest.digest())
        except HloscopeError as error:
            found.append(str(error))
    return found


def _rows(jobs: list[Job]) -> list[Row]:
    rows = []
    for module, record in jobs:
        try:
            rows.append(summarise(explain(read_dump(module), record or read_record(module.directory, module.number))))
        except HloscopeError as error:
            rows.append(_failed(module, str(error)))
        except Exception as error:  # even a fault of ours must not cost the other modules
            rows.append(_failed(module, f"hloscope failed on this module ({error!r})"))
    return rows


def _failed(module: ModuleFiles, problem: str) -> Row:
    return Row(str(module.main_file), module.name, module.number, module.backend, error=problem)
