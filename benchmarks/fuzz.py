"""Coverage-guided fuzzing of the readers, through the whole analysis. Anything but HloscopeError is a fault.

usage: python benchmarks/fuzz.py before|after|assignment|ranges|log CORPUS_FOLDER [-max_total_time=60]   (needs atheris)
"""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hloscope"]):
    from hloscope.analysis.explanation import explain
    from hloscope.analysis.fit import fit_one
    from hloscope.analysis.pictures.choosing import draw_step
    from hloscope.api.logs import read_log
    from hloscope.dumps.find import find_modules
    from hloscope.dumps.read import read_dump
    from hloscope.model.errors import HloscopeError
    from hloscope.model.record import Record
    from hloscope.render.json import explanation_json

SAMPLES = Path(__file__).resolve().parent.parent / "sample_dumps"
ROLE, CORPUS = sys.argv[1], Path(sys.argv[2])
NAMES = ("gpu_cond_untaken_branch", "jax0.4_scan_residuals", "gpu_vmap_switch", "tpu_padded_table")
MODULES = [module for name in NAMES for module in find_modules(str(SAMPLES / name)) if ROLE in module.files]


def one_input(data):
    """The first byte picks the dump whose file the rest replaces."""
    with contextlib.suppress(HloscopeError):
        if ROLE == "log":
            read_log(data).to_dict()
        elif data:
            module = MODULES[data[0] % len(MODULES)]
            files = {**module.files, ROLE: module.files[ROLE]._replace(data=data[1:])}
            explanation = explain(read_dump(replace(module, files=files)), Record())
            explanation_json(explanation)
            draw_step(explanation)
            fit_one(explanation, 1 << 20, None)


CORPUS.mkdir(parents=True, exist_ok=True)
seeds = [bytes([at]) + Path(module.files[ROLE].path).read_bytes() for at, module in enumerate(MODULES)]
for at, seed in enumerate(seeds or [log.read_bytes() for log in SAMPLES.rglob("*.log")]):
    (CORPUS / f"seed-{at}").write_bytes(seed)
atheris.Setup([sys.argv[0], *sys.argv[2:]], one_input)
atheris.Fuzz()
