"""What users stored with a release opens, whole, in every later one. Never regenerate the files in stored/."""

import shutil

from samples import EXPECTED, MIB, ROOT

import hloscope

STORED = ROOT / "tests" / "stored"


def test_hloscope_json_format_1(copy_of):
    folder = copy_of("tf_cond_residuals")
    shutil.copy(STORED / "hloscope-1.json", folder / "hloscope.json")
    analysis = hloscope.load(folder)
    assert (analysis.eager.kind, analysis.eager.peak_bytes // MIB, analysis.graph_mode_bytes // MIB) == (
        "measured",
        81,
        57,
    )
    assert analysis.eager.steps[0].branches == ("false branch at /myapp/src/tf_cases.py:26",) * 4
    assert (analysis.versions["tensorflow"], analysis.notes) == ("2.22.0", [])
    assert "/myapp/src/tf_cases.py:26" in set(analysis.eager_timeline.source)


def test_bundle_format_1():
    analysis = hloscope.load(STORED / "bundle-1.zip")
    assert analysis.allocated_bytes == EXPECTED["gpu_fusion_fan_in"]["allocated_bytes"]
    assert (analysis.findings[0].cause, analysis.findings[0].sources[0].line, analysis.notes) == (
        "fusion_fan_in",
        73,
        [],
    )
