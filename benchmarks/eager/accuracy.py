"""Measures small programs op by op on the CPU, and scores the eager estimate against those measurements.

usage: accuracy.py measure FOLDER [PROGRAM ...]
       accuracy.py score FOLDER {known,second,unseen}

`measure` keeps each program's unoptimised module and its measured run in FOLDER, so that `score` runs nothing.

The programs of jax_programs.py and tensorflow_programs.py are sorted by the SHA-256 of their names, and fall in turn to
the known set and the second set. further_programs.py adds to the known set, on which the rules are made. The programs
of unseen_programs.py are newer than every rule, so whoever changes a rule must write new ones to report on.
"""

import hashlib
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import hloscope
from hloscope.eager.verdict import verdict
from hloscope.model.eager import Eager
from hloscope.model.units import MIB


def measure(folder, *names):
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    import further_programs
    import jax_programs
    import tensorflow_programs
    import unseen_programs

    from hloscope.runtime.in_process import explain_subject
    from hloscope.runtime.recognise import subject_for

    programs = jax_programs.PROGRAMS | tensorflow_programs.PROGRAMS
    by_hash = sorted(programs, key=lambda name: hashlib.sha256(name.encode()).hexdigest())
    sets = dict.fromkeys(by_hash[1::2], "second") | dict.fromkeys(unseen_programs.PROGRAMS, "unseen")
    programs |= further_programs.PROGRAMS | unseen_programs.PROGRAMS
    for name in names or programs:
        kept = Path(folder, sets.get(name, "known"), name)
        kept.mkdir(parents=True, exist_ok=True)
        function, arguments = programs[name]()
        with tempfile.TemporaryDirectory() as dump:  # this is `hloscope.compare`, with the dump in a known place
            _, explanation = explain_subject(subject_for(function, arguments, {}), None, dump, eager_steps=1)
            shutil.copy(max(Path(dump).rglob("*before_optimizations.txt"), key=os.path.getsize), kept)
        run = explanation.eager.heaviest
        measured = {
            "allocated_bytes": explanation.allocated_bytes,
            "peak_bytes": run.peak_bytes,
            "ops": [[op.op_name, op.source, live] for op, live in zip(run.ops, run.live_bytes, strict=True)],
            "arrays": run.arrays,
        }
        kept.with_suffix(".json").write_text(json.dumps(measured))
        print("measured", name, flush=True)


def score(folder, chosen):
    errors, wrong = [], 0
    for path in sorted(Path(folder, chosen).glob("*.json")):
        measured = json.loads(path.read_text())
        allocated, peak = measured["allocated_bytes"], measured["peak_bytes"]
        estimate = hloscope.load(path.with_suffix("")).eager
        # The made-up arguments take the lightest branches, so a range is scored by its lower end.
        errors.append(estimate.peak_bytes / peak - 1)
        blamed = verdict(allocated, estimate) != "not_inflated"
        is_wrong = blamed != (verdict(allocated, Eager("measured", peak, peak)) != "not_inflated")
        wrong += is_wrong
        print(
            f"{path.stem:28} compiled {allocated / MIB:6.1f}  measured {peak / MIB:6.1f}  "
            f"estimated {estimate.peak_bytes / MIB:6.1f} MiB {errors[-1]:+5.0%}{'  wrong verdict' if is_wrong else ''}"
        )
    sizes = [abs(error) for error in errors]
    print(
        f"{len(errors)} programs: median error {statistics.median(sizes):.1%}, from {min(errors):+.0%} to "
        f"{max(errors):+.0%}, {sum(size <= 0.25 for size in sizes)} within a quarter, {wrong} wrong verdicts"
    )


if __name__ == "__main__":
    {"measure": measure, "score": score}[sys.argv[1]](*sys.argv[2:])
