"""The zip file that `share` writes, and the map back to the real names, which goes beside it and never into it."""

from __future__ import annotations

import io
import json
import os
import pathlib
import tempfile
import zipfile
from dataclasses import dataclass
from importlib import resources

from hloscope import __version__
from hloscope.analysis.explanation import Explanation
from hloscope.analysis.opening.paths import explain_path
from hloscope.dumps.files import RECORD_NAME
from hloscope.dumps.output import output_format, write_atomically, write_together
from hloscope.dumps.record import FORMAT as RECORD_FORMAT
from hloscope.model.devices import find_device
from hloscope.model.dump import Dump
from hloscope.model.errors import HloscopeError
from hloscope.parse.printing import module_text, plan_text
from hloscope.sharing.allowed import VERSION
from hloscope.sharing.anonymise import Anonymiser
from hloscope.sharing.reproducer import Reproducer

FORMAT = 1


@dataclass(frozen=True)
class SharedDump:
    files: dict[str, str]
    """This holds the text of each file, by its path in the bundle."""
    explanation: Explanation
    """The explanation is read back from `files`, so whatever is made from it can reveal no more than they do."""
    real_names: str
    backend: str | None
    notes: tuple[str, ...]


def check_output(output: str) -> None:
    output_format(output, ("zip",))
    if not os.path.isdir(os.path.dirname(output) or "."):
        raise HloscopeError(f"{output}: its directory does not exist. Make it, or choose another place.")


def check_spares_input(output: str, dump: Dump) -> None:
    # The path of an unpacked file goes on from its archive's: dump.zip/module_0000.txt.
    parents = pathlib.Path(dump.path.removeprefix("file://")).parents
    if os.path.exists(output) and any(os.path.isfile(p) and os.path.samefile(p, output) for p in parents):
        raise HloscopeError(f"{output}: is the dump itself. Choose another name for the bundle.")


def anonymised(original: Explanation) -> SharedDump:
    anonymiser = Anonymiser()
    files = _dump_files(anonymiser.dump(original.dump, original.framework.name))
    if original.record.target:  # a target may be a file's path, which stays private
        run = {"folder": ".", "target": versions_of(original)["device"]}
        files[f"dump/{RECORD_NAME}"] = json.dumps({"format": RECORD_FORMAT, "runs": [run]})
    with tempfile.TemporaryDirectory(prefix="hloscope-") as folder:
        os.mkdir(os.path.join(folder, "dump"))
        for name, text in files.items():
            write_atomically(os.path.join(folder, name), text)
        shared = explain_path(folder)
    notes = (*shared.dump.notes, *_differences(original, shared))
    return SharedDump(files, shared, _real_names(anonymiser), original.dump.backend, notes)


def versions_of(original: Explanation) -> dict[str, str]:
    """Returns the versions as bare numbers, since a local version's suffix can name a company or a branch."""
    known = {}
    for name in ("jax", "tensorflow", "python"):
        if found := VERSION.match(original.record.versions.get(name, "")):
            known[name] = found[0]
    if original.framework.name:
        known.setdefault(original.framework.name, "not recorded in the dump; please fill in")
    device = find_device(original.dump.device or "")
    return known | {"device": device.name if device else original.dump.backend or "unknown", "hloscope": __version__}


def write_bundle(output: str, shared: SharedDump, reproducer: Reproducer, issue: str, versions: dict[str, str]) -> str:
    """Returns the path of the map back to the real names."""
    files = dict(shared.files)
    if reproducer.program:
        files["repro.hlo"] = "// Compiled by repro.py.\n" + reproducer.program.text()
        files["repro.py"] = (resources.files("hloscope.runtime") / "repro.py").read_text(encoding="utf-8")
    files["issue.md"] = issue
    about = {"format": FORMAT, "backend": shared.backend, "confirmed": reproducer.is_confirmed, "versions": versions}
    files["bundle.json"] = json.dumps(about, indent=1)
    names_path = f"{os.path.splitext(output)[0]}.names.json"
    write_together({output: _zipped(files), names_path: shared.real_names})
    return names_path


def _real_names(anonymiser: Anonymiser) -> str:
    names = {kind: {alias: real for real, alias in known.items()} for kind, known in anonymiser.names.items()}
    return json.dumps({"format": FORMAT, **names, "dropped_attributes": sorted(anonymiser.dropped)}, indent=1)


def _dump_files(dump: Dump) -> dict[str, str]:
    stem = f"dump/module_0000.{dump.name}{'.cl_0' if dump.backend == 'tpu' else ''}"
    optimised = f"{stem}.{dump.backend + '_' if dump.backend in ('cpu', 'gpu') else ''}after_optimizations"
    files = {}
    if dump.unoptimised:
        files[f"{stem}.before_optimizations.txt"] = module_text(dump.unoptimised)
    if dump.optimised:
        files[f"{optimised}.txt"] = module_text(dump.optimised)
    if dump.assignment:
        files[f"{optimised}-buffer-assignment.txt"] = plan_text(dump.assignment, dump.live_ranges)
    return files


def _differences(original: Explanation, shared: Explanation) -> list[str]:
    notes = []
    if original.eager and original.eager.summary.kind == "measured":
        notes.append("Eager measurements are not in the bundle, so its eager figure is an estimate.")
    if [finding.cause for finding in original.findings] != [finding.cause for finding in shared.findings]:
        notes.append(f"The original's findings were: {', '.join(f.cause for f in original.findings) or 'none'}.")
    return notes


def _zipped(files: dict[str, str]) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            member = zipfile.ZipInfo(name)  # this leaves out the date
            member.external_attr = 0o644 << 16
            archive.writestr(member, text, zipfile.ZIP_DEFLATED)
    return data.getvalue()
