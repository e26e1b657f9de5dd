"""One of each public result. stored/results-0.2.0.pickle.gz holds what release 0.2.0 gave for these calls."""

import json
import shutil
from pathlib import Path

import hloscope

READING = {
    "card": "NVIDIA H100 80GB HBM3",
    "total_bytes": 81559 << 20,
    "driver_bytes": 61428 << 20,
    "is_whole_card": False,
    "pool_bytes": 60810 << 20,
    "limit_bytes": 60810 << 20,
    "in_use_bytes": 0,
}
"""As hloscope.json stores it: JAX has taken three quarters of an H100."""


def with_reading(folder, **changes):
    run = {"folder": ".", "versions": {"jax": "0.10.0"}, "gpu": {".": READING | changes}}
    (folder / "hloscope.json").write_text(json.dumps({"format": 1, "runs": [run]}))
    return folder


def results(samples, scratch):
    fan_in = hloscope.load(samples / "gpu_fusion_fan_in")
    changed = hloscope.diff(fan_in, samples / "gpu_fusion_fan_in_fixed")
    healthy = hloscope.load(with_reading(shutil.copytree(samples / "gpu_healthy", scratch / "healthy")))
    (log,) = (samples / "gpu_oom_attention").glob("*.log")
    try:
        hloscope.read_log("nothing")
    except hloscope.HloscopeError as raised:
        error = raised
    return {
        "finding": fan_in.findings[0],
        "eager": fan_in.eager,
        "buffer": fan_in.live_at_peak[0],
        "diagram": healthy.diagram(),
        "change": changed.changes[0],
        "pair": changed.modules[0],
        "fit": hloscope.fit(samples / "gpu_cond_residuals", budget="1GiB"),
        "log": hloscope.read_log(Path(__file__).parent / "stored" / "tpu-padding.log"),
        "log_with_dump": hloscope.read_log(log, dump=log.parent),
        "bundle": hloscope.share(healthy, scratch / "bundle.zip"),
        "footprint": healthy.footprint,
        "analysis": healthy,
        "diff": hloscope.diff(healthy, healthy),
        "error": error,
    }
