"""hloscope.json: one file in a dump directory, with an entry for each run. docs/formats.md describes it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Any

from hloscope.dumps.files import RECORD_NAME, ModuleFiles
from hloscope.dumps.output import write_atomically
from hloscope.dumps.text import read_text
from hloscope.model.eager import EagerOp, EagerRun, EagerSide, MeasuredStep
from hloscope.model.errors import FormatError, HloscopeError
from hloscope.model.hlo import Source
from hloscope.model.record import Ending, GpuReading, Record
from hloscope.model.resident import Holding, ProgramNeed, Residency, Resident

FORMAT = 1
Json = dict[str, Any]
_MOST_LEVELS = 3  # a module lies in DIR, DIR/run-001 or DIR/run-001/host-pid


def save_run(directory: str, entry: Json) -> None:
    """Adds the entry, or replaces that of the same folder."""
    path = os.path.join(directory, RECORD_NAME)
    with locked(directory):
        try:
            stored: Json = _read(path) if os.path.exists(path) else {"format": FORMAT, "runs": []}
        except FormatError as error:
            raise FormatError(f"{error}. It was left as it is, and this run's measurements are not stored.") from None
        stored["runs"] = [run for run in stored["runs"] if run["folder"] != entry["folder"]] + [entry]
        write_atomically(path, json.dumps(stored, separators=(",", ":")))


def save_module(module: ModuleFiles, directory: str, record: Record | None = None) -> None:
    """Copies the module's files and its run's entry. `record` is stored if the module has no entry on disk."""
    try:
        os.makedirs(directory, exist_ok=True)
        if os.listdir(directory):
            raise HloscopeError(f"{directory}: is not empty. Choose a new directory.")
    except OSError as error:
        raise HloscopeError(f"{directory}: cannot be written ({error.strerror}). Choose another place.") from None
    for file in module.files.values():
        name = re.sub(r"\.(gz|bz2|xz|zst)$", "", os.path.basename(file.path))
        write_atomically(os.path.join(directory, name), read_text(file))
    if run := find_run(module.directory):
        own = _of_process(run, "gpu", module.directory)
        entry, key = (
            {**run, "folder": ".", "gpu": {".": own} if own else {}},
            module_key(module.directory, module.number),
        )
        entry.pop("resident", None)
        if arrays := _of_process(run, "resident", module.directory):
            entry["resident"] = {".": arrays}
        if entry.pop("named_module", key) != key:
            entry.pop("argument_names", None)
        if run.get("out_of_memory_in") == key:
            entry["ending"] = Ending.OUT_OF_MEMORY_HERE.value
        save_run(directory, entry)
    elif record is not None and record != Record():
        save_run(directory, {"folder": ".", **record_json(record)})


def find_run(module_directory: str) -> Json | None:
    """Returns the entry for the folder that a module lies in: DIR, DIR/run-001 or DIR/run-001/host-pid."""
    folder = top = os.path.abspath(module_directory)
    for _ in range(_MOST_LEVELS):
        if os.path.isfile(path := os.path.join(top, RECORD_NAME)):
            own = os.path.relpath(folder, top).split(os.sep)[0]
            status = os.stat(path)
            runs = _cached(path, status.st_mtime_ns, status.st_ino)["runs"]
            return next((run for run in runs if run["folder"] == own), None)
        top = os.path.dirname(top)
    return None


def module_key(module_directory: str, number: int | None) -> str:
    """Tells a module from the others of its run."""
    return f"{os.path.basename(os.path.abspath(module_directory))}/{number}"


def read_record(module_directory: str, number: int | None = None) -> Record:
    """Reads a module's record, where `number` is the module's id.

    A damaged file costs only the measurements, with a note.
    """
    try:
        run = find_run(module_directory)
    except FormatError as error:
        return Record(notes=(f"{error}. Its measurements are left out.",))
    return record_from(run, module_directory, number) if run else Record()


def record_from(run: Json, module_directory: str, number: int | None = None) -> Record:
    """Returns what a run's entry says about the process that dumped into `module_directory`."""
    key = module_key(module_directory, number)
    try:
        reading, settings = _of_process(run, "gpu", module_directory), run.get("pool_settings")
        arrays = _of_process(run, "resident", module_directory)
        # A run that has several modules says whose arguments it names.
        names = run.get("argument_names", {}) if run.get("named_module", key) == key else {}
        ending = None
        if run.get("out_of_memory_in") == key:
            ending = Ending.OUT_OF_MEMORY_HERE
        elif "ending" in run:
            ending = Ending(run["ending"])
        elif "exit_status" in run:
            ending = Ending.FAILED if run["exit_status"] else Ending.FINISHED
        return Record(
            versions={str(name): str(version) for name, version in run.get("versions", {}).items()},
            function=run.get("function") and str(run["function"]),
            eager=eager_sides_from(run.get("eager", ())),
            graph_mode_bytes=max(map(int, run.get("graph_mode_peaks", ())), default=None),
            gpu=GpuReading(**{f.name: reading[f.name] for f in fields(GpuReading)}) if reading else None,
            limit_bytes=run.get("limit_bytes") and int(run["limit_bytes"]),
            quotes={f: {int(n): str(text) for n, text in lines.items()} for f, lines in run.get("quotes", {}).items()},
            loops={f: {int(n): int(loop) for n, loop in lines.items()} for f, lines in run.get("loops", {}).items()},
            notes=tuple(map(str, run.get("notes", ()))),
            replicas=int(run.get("replicas", 1)),
            target=str(run["target"]) if run.get("target") else None,
            pool_settings=None if settings is None else {str(name): str(value) for name, value in settings.items()},
            argument_names={int(parameter): str(name) for parameter, name in names.items()},
            ending=ending,
            resident=_residency(arrays) if arrays else None,
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        return Record(notes=(f"{RECORD_NAME} is damaged ({error!r}). Its measurements are left out.",))


def _of_process(run: Json, key: str, module_directory: str) -> Any:
    by_process = run.get(key, {})
    return by_process.get(os.path.basename(os.path.abspath(module_directory))) or by_process.get(".")


def _residency(stored: Json) -> Residency:
    steps, totals = (tuple(map(int, stored[key])) for key in ("steps", "totals"))
    holdings = tuple(map(_holding, stored["holdings"]))
    if len(totals) != len(steps) or any(len(each.history) not in (0, len(steps)) for each in holdings):
        raise ValueError("the resident arrays have not one size for each step")
    return Residency(
        device=str(stored["device"]),
        holdings=holdings,
        has_failed=bool(stored["has_failed"]),
        before_step=stored["before_step"] and int(stored["before_step"]),
        step_name=stored["step_name"] and str(stored["step_name"]),
        step_source=_source(stored["step_source"]),
        step_count=int(stored["step_count"]),
        steps=steps,
        totals=totals,
        programs=tuple(
            ProgramNeed(str(each["name"]), int(each["added_bytes"]), tuple((int(a), int(b)) for a, b in each["calls"]))
            for each in stored["programs"]
        ),
    )


def _holding(stored: Json) -> Holding:
    row = stored["row"]
    growth_bytes, function = row["growth_bytes"] and int(row["growth_bytes"]), row["function"] and str(row["function"])
    sizes = int(row["bytes"]), int(row["count"])
    return Holding(
        Resident(str(row["name"]), *sizes, _source(row["source"]), growth_bytes, function, str(row["kind"])),
        str(stored["variable"]),
        bool(stored["is_argument"]),
        {str(shape): (int(count), int(size)) for shape, (count, size) in stored["shapes"].items()},
        tuple(map(int, stored["history"])),
    )


def _source(stored: Any) -> Source | None:
    if not stored:
        return None
    file, line = stored
    return Source(str(file), int(line))


@lru_cache(maxsize=4)
def _cached(path: str, *version: int) -> Json:
    """A scan asks once for each of a run's thousands of modules."""
    return _read(path)


def _read(path: str) -> Json:
    try:
        with open(path, "rb") as stream:
            stored: Json = json.load(stream)
        if stored["format"] > FORMAT:
            raise FormatError(f"{path}: has format {stored['format']}, which needs a newer hloscope")
        if not all(isinstance(run["folder"], str) for run in stored["runs"]):
            raise ValueError("a run has no folder")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"{path}: cannot be read ({error!r})") from None
    return stored


def eager_sides_from(every_series: Iterable[Json]) -> tuple[tuple[tuple[str, ...], EagerSide], ...]:
    """Makes `Record.eager` from what the agent's recorder collects."""
    return tuple((tuple(map(str, series["arguments"])), _side(series)) for series in every_series)


def _side(series: Json) -> EagerSide:
    steps = tuple(
        MeasuredStep(int(step["peak_bytes"]), tuple(map(str, step["branches"])), bool(step["out_of_memory"]))
        for step in series["steps"]
    )
    branches_differ = len({step.branches for step in steps}) > 1
    unknowns = ("which branches run",) if branches_differ else ()
    return EagerSide(
        "measured", _run(series["cheapest"]), _run(series["dearest"]), unknowns, steps, str(series["method"])
    )


def _run(run: Json) -> EagerRun:
    ops = [EagerOp(str(name), Source(str(file), int(line)) if file else None) for name, file, line, _ in run["ops"]]
    arrays = [(int(first), int(last), int(size), str(shape)) for first, last, size, shape in run["arrays"]]
    if not ops or not all(0 <= array[0] < len(ops) for array in arrays):
        raise ValueError("an array is made by no op")
    return EagerRun(ops, [int(op[3]) for op in run["ops"]], arrays)


def record_json(record: Record) -> Json:
    """Returns the entry that reads back as `record`, less its folder."""
    return {
        "versions": dict(record.versions),
        "function": record.function,
        "eager": [_series_json(arguments, side) for arguments, side in record.eager],
        "graph_mode_peaks": [] if record.graph_mode_bytes is None else [record.graph_mode_bytes],
        "gpu": {".": asdict(record.gpu)} if record.gpu else {},
        "limit_bytes": record.limit_bytes,
        "quotes": {file: dict(lines) for file, lines in record.quotes.items()},
        "notes": list(record.notes),
        "replicas": record.replicas,
        **({"ending": record.ending.value} if record.ending else {}),
        **({"loops": {file: dict(lines) for file, lines in record.loops.items()}} if record.loops else {}),
        **({"resident": {".": asdict(record.resident)}} if record.resident else {}),
        **({"target": record.target} if record.target else {}),
        **({} if record.pool_settings is None else {"pool_settings": dict(record.pool_settings)}),
        **({"argument_names": dict(record.argument_names)} if record.argument_names else {}),
    }


def _series_json(arguments: tuple[str, ...], side: EagerSide) -> Json:
    series: Json = {"arguments": list(arguments), "method": side.method, "steps": list(map(asdict, side.steps))}
    for name, run in (("cheapest", side.cheapest), ("dearest", side.heaviest)):
        ops = zip(run.ops, run.live_bytes, strict=True)
        rows = [[op.op_name, *(op.source or (None, None)), live_bytes] for op, live_bytes in ops]
        series[name] = {"ops": rows, "arrays": list(run.arrays)}
    return series


@contextlib.contextmanager
def locked(directory: str) -> Iterator[None]:
    """Keeps two runs that end together from losing an entry, where the file system has locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            handle = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
